"""Keeps adapters out of the base model's answers on vLLM's CPU build before 0.36.

A token without an adapter has the slot -1. The GPU kernels skip it, but those for the CPU take it for the
last slot, and so add that adapter. An input of zeros makes them add nothing.
"""

from typing import Any

from vllm import __version_tuple__ as vllm_version
from vllm.platforms import current_platform


def shield_base_requests(model: Any) -> None:
    """vLLM adds its LoRA layers after the load, so they get their wrapper just before the first step."""

    def before_first_step(*_: object) -> None:
        hook.remove()
        for layer in model.lora_manager.modules.values() if hasattr(model, "lora_manager") else ():
            layer.set_mapping(_Shield(layer.punica_wrapper))

    if current_platform.is_cpu() and vllm_version[:2] < (0, 36):
        hook = model.register_forward_pre_hook(before_first_step)


class _Shield:
    """A punica wrapper, which is what a LoRA layer calls for its products, around vLLM's own."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._wrapper, name)
        if name == "add_lora_logits":
            slots = self._wrapper.sampler_indices
        elif name in ("add_lora_linear", "add_lora_embedding", "add_shrink") and not self._wrapper.no_lora:
            slots = self._wrapper.token_lora_indices
        else:
            return member
        is_base = slots[:, None] < 0
        return lambda y, x, *rest, **named: member(
            y, x.flatten(0, -2).masked_fill(is_base, 0), *rest, **named
        )
