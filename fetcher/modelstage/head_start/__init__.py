"""Weights fetched ahead into memory while vLLM boots."""
