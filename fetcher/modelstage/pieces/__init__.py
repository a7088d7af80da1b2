"""Pieces of shards on the node: the folder that a sidecar's head start fills, and the node cache."""
