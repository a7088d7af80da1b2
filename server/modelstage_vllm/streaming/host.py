"""Moved."""

from modelstage_vllm.streaming.tuning import Host as Host
