"""Files, tasks, sizes and limits. Nothing here knows about models."""
