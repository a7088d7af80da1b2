"""Moved to layout."""

from modelstage.model.layout import other_format  # noqa: F401
