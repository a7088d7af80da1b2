"""Moved to headers."""

from modelstage.model.headers import Header, parse_index  # noqa: F401
