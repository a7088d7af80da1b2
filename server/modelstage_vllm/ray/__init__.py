"""Ray Serve LLM and Ray Data LLM, with models that each node stages for itself. See docs/ray.md."""

from modelstage_vllm.ray.plan import build_openai_app, build_processor, llm_config

__all__ = ["build_openai_app", "build_processor", "llm_config"]
