"""Moved to modelstage.status.logs."""

from modelstage.status.logs import is_dumb, is_terminal, screen

__all__ = ["is_dumb", "is_terminal", "screen"]
