"""Moved."""

from modelstage_vllm.streaming.spans import store_checks as store_checks
