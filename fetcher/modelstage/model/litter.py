"""Moved to skip_rules."""

from modelstage.model.layout import UNPACK, is_archive  # noqa: F401
from modelstage.model.skip_rules import tool_folder  # noqa: F401
