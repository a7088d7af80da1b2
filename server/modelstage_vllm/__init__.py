"""Stream a staged model into vLLM."""

from modelstage_vllm.api import engine_args, lora_request, stream_weights

__all__ = ["engine_args", "lora_request", "stream_weights"]
