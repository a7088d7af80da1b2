"""The warm cache: vLLM's inspection, compile and kernel caches, shared between replicas."""
