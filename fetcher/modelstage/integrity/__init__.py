"""Digests, signatures and the stores' checksums, as "these bytes must hash to this". It asks no store."""
