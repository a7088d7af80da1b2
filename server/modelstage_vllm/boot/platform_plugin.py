"""The `vllm.platform_plugins` entry point. Every vLLM beside modelstage calls it, so it imports little."""

import importlib.metadata

from modelstage_vllm.boot.method import method
from modelstage_vllm.engine.names import PLUGIN


def forking_cpu_platform() -> str | None:
    """Only in a fast boot, and only where vLLM would have taken its plain CPU platform."""
    if method.asked in (None, "spawn"):
        return None
    from vllm import envs
    from vllm.platforms import cpu_platform_plugin

    others = importlib.metadata.entry_points(group="vllm.platform_plugins").names - {PLUGIN}
    if any(envs.VLLM_PLUGINS is None or name in envs.VLLM_PLUGINS for name in others):
        return None  # vLLM refuses to start with two.
    plain = cpu_platform_plugin() == "vllm.platforms.cpu.CpuPlatform"
    return "modelstage_vllm.boot.cpu.ForkingCpuPlatform" if plain else None
