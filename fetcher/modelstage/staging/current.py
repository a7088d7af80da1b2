"""Moved to modelstage.staging.resolve."""

from modelstage.staging.resolve import Change, find_change

__all__ = ["Change", "find_change"]
