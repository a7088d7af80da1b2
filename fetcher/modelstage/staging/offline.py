"""Moved to modelstage.staging.stage."""

from modelstage.staging.stage import keep_in_cache, open_cache

__all__ = ["keep_in_cache", "open_cache"]
