"""Whether a model may be handed tensors in GPU memory, which come from vLLM's own allocator."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms import current_platform

from modelstage.status.logs import log

if TYPE_CHECKING:
    from modelstage.streaming.tensors import Destination

_SEGMENT_MB = 20  # In which torch puts tensors of 1 to 10 MiB.


def why_on_the_host(model: Any, model_config: Any) -> str | None:
    """Where our tensors could cost vLLM memory that it needs."""
    from vllm.v1.worker import gpu_worker

    if getattr(gpu_worker, "_MAX_SPLIT_SIZE_MB", 0) <= _SEGMENT_MB:
        return "this vLLM does not reuse freed GPU memory while it loads"
    if model_config.enable_cumem_allocator:
        return "sleep mode's allocator does not recover from a failed allocation"
    if any(parameter.is_meta for parameter in model.parameters()):
        return "vLLM keeps whole tensors until it has built their layer, as for online quantization"
    return None


def destination_for(model: Any, model_config: Any) -> "Destination | None":
    """For a first load. In a reload, the KV cache has the memory."""
    from modelstage.streaming.tensors import Destination  # Late: only workers stream.

    if not current_platform.is_cuda():
        return None
    if why := why_on_the_host(model, model_config):
        log.info("device_ring_off", why=why)
        return None
    if not any(parameter.is_cuda for parameter in model.parameters()):  # vLLM was told to load on the host.
        return None
    device = torch.device("cuda", torch.cuda.current_device())
    # The other half is for what the model makes of them, even if it keeps every tensor.
    return Destination(device, most_bytes=torch.cuda.mem_get_info(device)[0] // 2)
