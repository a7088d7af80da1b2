"""Moved to modelstage.status.records."""

from modelstage.status.records import FAILED, PHASES

__all__ = ["FAILED", "PHASES"]
