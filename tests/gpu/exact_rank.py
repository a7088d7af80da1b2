"""The rank runner, with ranks that report every bit of every tensor, and what is left on the GPU."""

import gc
import hashlib

import torch

from benchmarks import rank_runner


def describe(tensor):
    data = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy() if tensor.numel() else b""
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(data).hexdigest()]


def gpu_memory(device):
    """Torch's figures are this rank's. The driver's is the whole GPU's."""
    if device.type == "cpu":
        return {"allocated": 0, "reserved": 0, "used": 0}
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()  # As vLLM does before it sizes its KV cache.
    free, total = torch.cuda.mem_get_info()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    return {"allocated": allocated, "reserved": reserved, "used": total - free}


def exact(job, rank, device, wait_for_all):
    describe(torch.ones(1024).to(device).zero_())  # The driver loads kernels when they are first used.
    wait_for_all()
    before = gpu_memory(device)

    def consume(tensors):
        handed, kept, devices = [], {}, set()
        for name, tensor in tensors:
            handed.append([name, describe(tensor)])
            devices.add(str(tensor.device))
            if "kept" in name:
                kept[name] = tensor
            elif "changed" in name:
                tensor.zero_()  # No other rank may see this.
        wait_for_all()
        found = {"handed": handed, "kept": {name: describe(each) for name, each in kept.items()}}
        del tensor, kept
        gpu_memory(device)
        wait_for_all()  # Ranks may share a GPU.
        left = {name: size - before[name] for name, size in gpu_memory(device).items()}
        return found | {"device": str(device), "devices": sorted(devices), "left": left}

    return consume


if __name__ == "__main__":
    rank_runner.main(exact)
