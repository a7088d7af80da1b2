"""What must hold before any engine starts, whether from `serve` or from Python. It imports no vLLM."""
