"""Moved."""

from modelstage.integrity.checks import FileTally as FileTally
from modelstage.integrity.checks import first_failed as first_failed
