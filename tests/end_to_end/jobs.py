"""python -m tests.end_to_end.jobs JOBS.json RESULTS_DIR: runs engines from Python, each in its own process.

vLLM is imported once and each job is forked from there, which saves ten seconds a job.
"""

import asyncio
import json
import os
import sys
import traceback
from pathlib import Path

from vllm import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.lora.request import LoRARequest

from modelstage import ModelstageError
from modelstage_vllm import engine_args, lora_request

PROMPT = "The capital of France is"
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
SMALL = {"enforce_eager": True, "max_model_len": 128}


def arguments(model, extra):
    """A URI goes through modelstage. A directory is the complete local copy, for stock vLLM."""
    return engine_args(model, **SMALL | extra) if "://" in model else {"model": model, **SMALL, **extra}


def tokens(llm, **options):
    return list(llm.generate(PROMPT, GREEDY, use_tqdm=False, **options)[0].outputs[0].token_ids)


def generate(model, **extra):
    return tokens(LLM(**arguments(model, extra)))


def generate_async(model, **extra):
    async def main():
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**arguments(model, extra)))
        outputs = [output async for output in engine.generate(PROMPT, GREEDY, "request")]
        engine.shutdown()
        return list(outputs[-1].outputs[0].token_ids)

    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]  # This engine always has a process of its own.
    return asyncio.run(main())


def reread(model, **extra):
    """The reading half of a reload: vLLM makes a new loader, and tells it nothing of the ranks."""

    def read(worker):
        from vllm.model_executor.model_loader import get_model_loader

        weights = get_model_loader(worker.load_config).get_all_weights(
            worker.model_config, worker.get_model()
        )
        return sum(tensor.nbytes for _, tensor in weights)

    return LLM(**arguments(model, extra)).collective_rpc(read)


def reloads(model, steps, **extra):
    """The tokens at first, and then each reload's error with the tokens or the error that follow it."""

    def attempt(action):
        try:
            return action()
        except Exception as error:
            return str(error)

    def reload(path):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": path})

    llm = LLM(**arguments(model, extra | {"enable_prefix_caching": False}))
    after = ([attempt(lambda path=path: reload(path)), attempt(lambda: tokens(llm))] for path in steps)
    return [tokens(llm), *after]


def with_adapter(model, adapter, **extra):
    llm = LLM(**arguments(model, extra))
    request = lora_request("a", adapter) if "://" in adapter else LoRARequest("a", 1, adapter)
    return [tokens(llm), tokens(llm, lora_request=request)]


def embed(model, task="embed", **extra):
    llm = LLM(**arguments(model, extra))
    return llm.encode(PROMPT, pooling_task=task, use_tqdm=False)[0].outputs.data.flatten().tolist()


def save_sharded(model, to, **extra):
    def unpack(worker):
        """On some CPUs vLLM packs a layer's weight and drops the original, and would save nothing of it."""
        import torch

        for layer in worker.get_model().modules():
            if hasattr(layer, "cpu_linear") and not layer.weight.numel():
                identity = torch.eye(layer.input_size_per_partition, dtype=layer.weight.dtype)
                layer.weight.data = layer.cpu_linear(identity, layer.weight, None).T.contiguous()

    llm = LLM(**arguments(model, extra))
    llm.collective_rpc(unpack)
    llm.llm_engine.engine_core.save_sharded_state(to)
    return tokens(llm)


def run_job(job, result_file):
    try:
        result = {"value": globals()[job.pop("do")](**job)}
    except ModelstageError as error:
        result = {"reason": error.reason.slug, "message": error.message}
    except Exception:
        result = {"crash": traceback.format_exc()}
    result_file.write_text(json.dumps(result))


if __name__ == "__main__":
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            run_job(job, Path(sys.argv[2], name))
            os._exit(0)
