"""Moved to modelstage.status.records."""

from modelstage.status.records import head_start_declined, loads_of, stages_of

__all__ = ["head_start_declined", "loads_of", "stages_of"]
