"""Pieces of shards in the memory of the node, which head start fetches while vLLM boots."""
