"""The `modelstage` load format: from a stream of tensors to a filled vLLM model."""
