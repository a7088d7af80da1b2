"""Moved to modelstage.staging.destination."""

from modelstage.staging.destination import cache_directory, default_destination

__all__ = ["cache_directory", "default_destination"]
