"""The fast boot, which runs inside vLLM's processes: import once, then fork. docs/boot.md describes it."""
