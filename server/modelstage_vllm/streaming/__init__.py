"""A manifest goes in; tensors and progress come out. Needs torch and the streamer, but not vLLM."""
