"""Moved to modelstage.staging.resolve."""

from modelstage.staging.resolve import check_without_staging

__all__ = ["check_without_staging"]
