"""Pieces of shards on the node: the window that head start fills and ranks share, and the node cache."""
