"""Moved to modelstage.staging.stage."""

from modelstage.staging.stage import accept, obtain

__all__ = ["accept", "obtain"]
