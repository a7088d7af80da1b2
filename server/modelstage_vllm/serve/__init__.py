"""`modelstage serve`: prepares the model, then runs and supervises vLLM's own server."""
