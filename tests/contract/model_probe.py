"""python -m tests.contract.model_probe CASES.json RESULTS_DIR: loads checkpoints into vLLM's model classes.

It starts no engine and runs no kernel. vLLM is imported once, and the ranks of each layout are forked.
"""

import hashlib
import itertools
import json
import sys
import traceback
from pathlib import Path

import torch
from vllm import EngineArgs, ModelRegistry, distributed
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins

from modelstage import ModelstageError


def configure(**settings):
    small = {"enforce_eager": True, "max_model_len": 64, "skip_tokenizer_init": True}
    return EngineArgs(**small, **settings).create_engine_config()


def fill(config, device):
    """The names that the model is handed, and a digest of each parameter, or None on the meta device."""
    loader, speculative = get_model_loader(config.load_config), config.speculative_config
    model_config = speculative.draft_model_config if speculative else config.model_config
    filled, received = {}, []

    def noting(weights):
        for name, tensor in weights:
            received.append(name)
            yield name, tensor

    class Filled(Exception):
        """What follows a load repacks the weights, with kernels."""

    class Loader(type(loader)):
        def load_weights(self, model, model_config):
            for parameter in model.parameters():
                parameter.data.view(-1).view(torch.uint8).zero_()  # They start as whatever memory held.
            load = model.load_weights
            model.load_weights = lambda weights: load(noting(weights))
            super().load_weights(model, model_config)
            filled.update((name, digest(parameter)) for name, parameter in model.named_parameters())
            raise Filled

    config.device_config.device = torch.device(device)
    try:
        with set_current_vllm_config(config):
            Loader(config.load_config).load_model(vllm_config=config, model_config=model_config)
    except Filled:
        return {"parameters": filled, "received": sorted(received)}


def reload(config):
    """The draft's parameters after its load, and after a reload through vLLM's own function."""
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    config.device_config.device, draft = torch.device("cpu"), config.speculative_config.draft_model_config
    with set_current_vllm_config(config):
        model = get_model_loader(config.load_config).load_model(vllm_config=config, model_config=draft)
        loaded = {name: digest(parameter) for name, parameter in model.named_parameters()}
        for parameter in model.parameters():
            parameter.data.zero_()
        reload_weights(config, model, None, None, True, model_config=draft)
        names = [name for name, _ in get_model_loader(config.load_config).get_all_weights(draft, model)]
    return {
        "loaded": loaded,
        "reloaded": {n: digest(p) for n, p in model.named_parameters()},
        "listed": names,
    }


def placement(parallel):
    """The ranks of its replica that this node starts."""
    first = parallel.local_world_size * parallel.node_rank_within_dp
    return {"ranks": list(range(first, first + parallel.local_world_size))}


def digest(tensor):
    if tensor.is_meta:
        return None
    return hashlib.sha256(tensor.data.reshape(-1).view(torch.uint8).numpy()).hexdigest()


def outcome(case):
    try:
        config = configure(**case["layout"], **case["arguments"])
        if case.get("reload"):
            return reload(config)
        return fill(config, case["device"]) if case["device"] else placement(config.parallel_config)
    except ModelstageError as error:
        return {"reason": error.reason.slug, "message": error.message}
    except Exception:
        return {"crash": traceback.format_exc()}


def run_rank(rank, size, cases, meeting, folder):
    parallel = ParallelConfig(**next(iter(cases.values()))["layout"], distributed_executor_backend="mp")
    with set_current_vllm_config(VllmConfig(parallel_config=parallel)):
        distributed.set_custom_all_reduce(False)
        distributed.init_distributed_environment(size, rank, meeting.as_uri(), rank, "gloo")
        distributed.ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
    between_cases = torch.distributed.new_group(backend="gloo")
    for name, case in cases.items():
        (folder / f"{name}.{rank}").write_text(json.dumps(outcome(case)))
        torch.distributed.barrier(between_cases)
    distributed.destroy_model_parallel()


def main(cases, folder):
    load_general_plugins()
    for name in {name for case in cases.values() for name in case["classes"]}:
        # Else vLLM inspects each class in a fresh process, which takes ten seconds.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    ordered = sorted(cases.items(), key=lambda item: sorted(item[1]["layout"].items()))
    by_layout = itertools.groupby(ordered, lambda item: item[1]["layout"])
    for number, (layout, group) in enumerate(by_layout):
        size = layout.get("pipeline_parallel_size", 1) * layout.get("tensor_parallel_size", 1)
        torch.multiprocessing.start_processes(
            run_rank, (size, dict(group), folder / f"meeting-{number}", folder), size, start_method="fork"
        )


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
