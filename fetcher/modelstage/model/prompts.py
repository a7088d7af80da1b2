"""Moved to small_files."""

from modelstage.model.small_files import prompt_faults, template_fault  # noqa: F401
