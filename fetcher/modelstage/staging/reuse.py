"""Moved to modelstage.staging.request."""

from modelstage.staging.request import find_staged_model

__all__ = ["find_staged_model"]
