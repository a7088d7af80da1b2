"""The only code that knows vLLM's classes."""
