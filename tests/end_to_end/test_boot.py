"""However vLLM's processes start, the server answers as stock vLLM does on a local copy."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import pytest

from testbed import models
from testbed.checkpoints import read_files, to_json, write_hub_cache
from testbed.engine import START_TIMEOUT, ask, engine_environment, engine_flags, on_gpu, pipeline_flags
from testbed.process import free_port, start_modelstage, wait_for_http
from testbed.procfs import descendants, numbers_in, open_files, read, running
from tests.end_to_end import variants
from tests.support.plugins import model_plugin, plugin
from tests.support.pod import scrape

pytestmark = pytest.mark.engine
slow = pytest.mark.slow


@pytest.fixture
def start(bucket, engine_env, tmp_path):
    """start(*flags, files=…, **variables) gives a server with a `port`, and with nothing cached."""

    def start(*flags, files=None, model=None, usual=engine_flags, **env):
        port, uri = free_port(), model or bucket.upload(files or models.llama())
        env = bucket.store.env | engine_env | {"VLLM_CACHE_ROOT": tmp_path / "vllm"} | env
        server = start_modelstage("serve", uri, "--dtype", "float32", *usual(port), *flags, env=env)
        server.port = port
        return stack.enter_context(server)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def answers(one_rank):
    """Asserts the stock answer. Returns the boot's method and its count of fallbacks."""

    def answers(server):
        wait_for_http(f"http://127.0.0.1:{server.port}/health", START_TIMEOUT, process=server)
        assert one_rank.asked_of(server.port) == one_rank.tokens
        series = scrape(server.port)
        (method,) = (name.partition("/")[2] for name in series if "boot_method" in name and series[name])
        return method, series["boot_fallbacks_total"]

    return answers


def with_config(**changes):
    files = read_files(models.llama())
    return files | {"config.json": to_json(json.loads(files["config.json"]) | changes)}


def test_a_forked_server_shows_its_steps_and_its_children_keep_nothing_of_the_api_server(start, answers):
    server = start("--boot", "fork")
    assert answers(server) == ("fork", 0)
    steps = server.wait_for_event("serving")["boot"]["step_seconds"]
    assert {"import", "wait", "plugins", "configure", "engine", "model"} <= steps.keys()
    assert scrape(server.port)["boot_step_duration_seconds/import"] == steps["import"] > 0
    assert server.result().named("model_class_inspected")

    sockets = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    (listener,) = (row[9] for row in sockets if row[1].endswith(f":{server.port:04X}") and row[3] == "0A")
    api = server.wait_for_event("vllm_started")["pid"]
    assert f"socket:[{listener}]" in open_files(api).values()
    for pid in descendants(api):
        assert f"socket:[{listener}]" not in open_files(pid).values()

    os.kill(running("EngineCore", server.pid)[0], signal.SIGKILL)
    result = server.wait()
    assert (result.code, result.reason, result.named("boot_fallback")) == (1, "vllm_failed", [])


@pytest.mark.parametrize(
    ("flags", "env", "why"),
    [
        pytest.param(["--boot", "spawn"], {}, "--boot is spawn", marks=slow),
        (
            ["--boot", "fork"],
            {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
            "VLLM_WORKER_MULTIPROC_METHOD is spawn",
        ),
    ],
    ids=["flag", "variable"],
)
def test_it_spawns_when_told_to(flags, env, why, start, answers):
    server = start(*flags, **env)
    assert answers(server) == ("spawn", 0)
    assert [event["why"] for event in server.result().named("boot")] == [why]


@pytest.mark.parametrize(
    ("flags", "usual"),
    [
        (["-dp", 2, "--api-server-count", 2], engine_flags),
        (["-pp", 2], pipeline_flags),
        (["--model-impl", "transformers"], engine_flags),
    ],
    ids=["data parallel, two API servers", "pipeline", "transformers"],
)
@slow
def test_other_engines_fork_too(flags, usual, start, answers):
    assert answers(start(*flags, usual=usual, **engine_environment(ranks=2))) == ("fork", 0)


def test_a_plugins_model_with_remote_code_a_draft_and_an_adapter(start, answers, bucket, tmp_path):
    files = with_config(
        architectures=["TheirLlama"],
        model_type="remote_llama",
        auto_map={"AutoConfig": "remote.RemoteConfig"},
    )
    files["remote.py"] = b"import transformers\nclass RemoteConfig(transformers.LlamaConfig):\n"
    files["remote.py"] += b"    model_type = 'remote_llama'\n"
    draft = {"method": "draft_model", "model": bucket.upload(models.llama(seed=1), "draft")}
    flags = ["--trust-remote-code", "--speculative-config", json.dumps(draft | {"num_speculative_tokens": 2})]
    flags += ["--enable-lora", "--lora-modules", f"tuned={bucket.upload(variants.adapter(), 'lora')}"]
    env = model_plugin(tmp_path / "plugin", "TheirLlama") | engine_environment(ranks=2)
    server = start(*flags, files=files, **env)
    assert answers(server) == ("fork", 0)
    inspected = [event["name"].rpartition(".")[2] for event in server.result().named("model_class_inspected")]
    assert inspected == ["TheirLlama", "LlamaForCausalLM"]


@slow
def test_a_boot_that_fails_only_after_a_fork_is_tried_again_without(start, answers, tmp_path):
    hostile = """
        import multiprocessing.util, os
        multiprocessing.util.register_after_fork(os, lambda _: os._exit(3) if os.getpid() != pid else None)
        pid = os.getpid()
    """
    server = start(**plugin(tmp_path / "plugin", hostile))
    assert answers(server) == ("spawn", 1)
    assert "after it had forked" in server.wait_for_event("boot_fallback")["why"]
    assert scrape(server.port)["errors_total/vllm_failed"] == 0


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        (["--max-modle-len", 5], 2, "unrecognized arguments"),
        (["-tp", 7], 1, "divisible"),
        (["--num-gpu-blocks-override", 1], 1, "KV cache"),
    ],
    ids=["mistyped", "refused at once", "refused by the engine"],
)
def test_what_vllm_refuses_is_not_tried_twice(flags, code, text, start):
    result = start(*flags).wait(START_TIMEOUT)
    assert (result.code, result.reason, len(result.named("vllm_started"))) == (code, "vllm_failed", 1), result
    assert text in result.stdout + result.stderr


if not on_gpu():

    @pytest.mark.parametrize(("count", "method"), [(1, "fork"), (2, "mixed")])
    def test_a_cpu_worker_keeps_its_binding(count, method, start, answers):
        cores = sorted(os.sched_getaffinity(0))[-count:]
        server = start(VLLM_CPU_OMP_THREADS_BIND=",".join(map(str, cores)))
        assert answers(server) == (method, 0)
        worker = running("Worker", server.pid)[0]
        threads = "".join(read(worker, f"task/{n}/status") for n in numbers_in(f"/proc/{worker}/task"))
        assert set(re.findall(r"Cpus_allowed_list:\s*(\S+)", threads)) == set(map(str, cores))


def test_a_hub_cache_is_served_in_place_with_the_fast_boot(start, answers, tmp_path):
    server = start(model=write_hub_cache(read_files(models.llama()), tmp_path / "models--org--tiny"))
    assert answers(server) in [("fork", 0), ("mixed", 0)]
    assert scrape(server.port)["load_bytes_total/0"] == models.weight_bytes(models.llama())
    assert ask(server.port, "/v1/models")["data"][0]["id"] == "org/tiny"
