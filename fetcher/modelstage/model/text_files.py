"""Moved to vllm_files."""

from modelstage.model.vllm_files import is_standard_vocabulary, is_template  # noqa: F401
