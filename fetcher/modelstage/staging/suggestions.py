"""Moved to modelstage.staging.causes."""

from modelstage.staging.causes import no_model

__all__ = ["no_model"]
