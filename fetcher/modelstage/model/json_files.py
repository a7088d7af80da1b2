"""Moved to contents."""

from modelstage.model.contents import read_members, read_modules  # noqa: F401
