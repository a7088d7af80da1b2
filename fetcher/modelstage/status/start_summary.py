"""Moved to modelstage.status.monitor."""

from modelstage.status.monitor import report_start

__all__ = ["report_start"]
