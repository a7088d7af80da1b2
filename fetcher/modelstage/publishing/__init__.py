"""Putting a model into a bucket with its digest list and signature: what `push` and `seal` do."""
