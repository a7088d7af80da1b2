"""What the fast boot assumes about vLLM. With the official wheel, this is its CUDA platform."""

import inspect
import json
import re
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import pytest

from modelstage_vllm.warm_cache.cache import _FOLDERS, _SWITCHES
from testbed.engine import engine_environment, on_gpu
from testbed.nvidia import StandInDriver
from testbed.process import ROOT, run
from tests.support.pod import with_own_folders

pytestmark = [pytest.mark.contract, pytest.mark.engine]

SPAWNS = [
    "--numa-bind",
    "--numa_bind_nodes 0 1",
    "--otlp-traces-endpoint=127.0.0.1:1",
    "--kv-transfer-config.kv_connector NixlConnector",
    "--distributed-executor-backend ray",
    "-dpb ray",
    "-dpm",
    "--mm-tensor-ipc torch_shm",
]
FORKS = ["--no-numa-bind", "--no-numa-bind -tp 8 --distributed-executor-backend mp --nnodes 2"]


def probe(lines, env, wrap=list):
    command = [sys.executable, "-m", "tests.contract.boot_probe", *lines]
    result = run(wrap(command), env=engine_environment() | env, cwd=ROOT, timeout=300)
    assert result.code == 0, result
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return probe([*SPAWNS, *FORKS], StandInDriver(tmp_path_factory.mktemp("driver")).env)


def test_the_imports_start_no_thread_and_leave_cuda_alone(found):
    assert (found["threads"], found["cuda"]) == ([], False)
    assert found["platform"] == ("NvmlCudaPlatform" if on_gpu() else "ForkingCpuPlatform")


def test_the_warm_caches_variables_can_be_set_after_the_imports(found, monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    assert "VLLM_LOGGING_LEVEL" in found["read"]
    assert {*_FOLDERS, *_SWITCHES} & set(found["read"]) == {"TORCHINDUCTOR_CACHE_DIR"}
    cache_dir()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # That one is read again at each use.
    assert cache_dir() == str(tmp_path)


def test_no_variable_that_vllm_sets_for_its_children_was_read_too_early_unnoticed(found):
    package = Path(sysconfig.get_path("purelib"), "vllm")
    places = (
        "config",
        "engine",
        "transformers_utils",
        "v1/engine",
        "v1/executor",
        "platforms/cuda.py",
        "platforms/cpu.py",
    )
    sources = [path for place in places for path in (package / place, *(package / place).rglob("*.py"))]
    text = "".join(path.read_text() for path in sources if path.is_file())
    written = set(re.findall(r'os\.environ(?:\[|\.setdefault\(\s*)"(\w+)"(?:\] = |,)', text))
    assert {"VLLM_USE_DEEP_GEMM_E8M0", "NCCL_GRAPH_REGISTER"} <= written
    handled = {
        "VLLM_USE_BREAKABLE_CUDAGRAPH",  # forks.py
        "LD_PRELOAD",  # cpu.py, as is the next.
        "TORCHINDUCTOR_CPP_DYNAMIC_THREADS",
        "TORCHINDUCTOR_COMPILE_THREADS",  # `import vllm` has set the same value.
        "OMP_NUM_THREADS",  # vLLM also sets torch's own count, for forked workers.
    }
    assert written & set(found["read with plugins"]) <= handled


def test_nothing_is_forked_where_attention_was_imported_without_its_graph_breaks():
    script = """if True:
        import os, vllm
        from vllm.compilation.breakable_cudagraph import eager_break_during_capture
        from modelstage_vllm.boot import forks
        from modelstage_vllm.boot.method import method

        decided_at_import = eager_break_during_capture(len) is len
        assert decided_at_import or vllm.__version_tuple__ > (0, 33)
        method.ask_for("fork")
        method.choose("fork", "for the test")
        forks.inspect_models_in_a_fork()
        vllm.ModelRegistry.models["Qwen3ForCausalLM"].inspect_model_cls()
        assert method.forks and not forks.forbids_fork()
        vllm.ModelRegistry.models["KimiLinearForCausalLM"].inspect_model_cls()
        assert method.forks != decided_at_import
        os.environ[forks.GRAPH_BREAKS] = "1"
        assert bool(forks.forbids_fork()) == decided_at_import
    """
    result = run([sys.executable, "-c", script], timeout=300)
    assert result.code == 0, result


def test_auto_spawns_for_what_a_fork_would_break(found):
    assert [line for line, why in found["flags"].items() if why is None] == FORKS
    assert "VLLM_ENABLE_CUDA_COMPATIBILITY" in found["compatibility"]
    assert "the thread theirs" in found["thread"]


def test_vllm_starts_its_processes_where_and_as_we_expect():
    from vllm.v1 import utils
    from vllm.v1.engine import core
    from vllm.v1.engine import utils as engines
    from vllm.v1.executor import multiproc_executor as workers

    from modelstage_vllm.boot import forks, steps

    for module, name in ((engines, steps.ENGINE_PROCESS), (workers, steps.WORKER_PROCESS)):
        assert module.__name__.startswith(forks.LAUNCHING_PACKAGES)
        assert f'name=f"{name}' in inspect.getsource(module)
    assert 'name=f"ApiServer' in inspect.getsource(utils)
    assert (core.logger.name, workers.logger.name) == steps.FAILURE_LOGGERS
    # Nothing else starts a process by the method that we choose.
    package = Path(core.__file__).parents[2]
    callers = subprocess.run(
        ["grep", "-rlE", r"= get_mp_context\(\)$", "--include=*.py", "."],
        cwd=package,
        capture_output=True,
        text=True,
    ).stdout.split()
    assert sorted(callers) == [
        "./v1/engine/coordinator.py",
        "./v1/engine/utils.py",
        "./v1/executor/multiproc_executor.py",
    ]


def test_a_class_is_inspected_as_vllm_would_without_an_import_here_and_lands_in_its_cache(tmp_path):
    script = """if True:
        import dataclasses, json, sys
        from vllm.model_executor.models import registry
        from modelstage.status.logs import log_to_stderr
        from modelstage_vllm.boot.forks import inspect_models_in_a_fork

        log_to_stderr()
        theirs = registry.ModelRegistry.models[sys.argv[1]]
        inspect_models_in_a_fork()
        info = registry.ModelRegistry.models[sys.argv[1]].inspect_model_cls()
        assert theirs.module_name not in sys.modules
        registry._SUBPROCESS_COMMAND[:] = ["false"]  # So that only the cache can answer.
        cached = theirs.inspect_model_cls()
        assert json.dumps(dataclasses.astuple(cached)) == json.dumps(dataclasses.astuple(info))
        assert info == registry._ModelInfo.from_model_cls(theirs.load_model_cls())
    """
    env = {"VLLM_CACHE_ROOT": tmp_path}
    result = run([sys.executable, "-c", script, "Qwen3MoeForCausalLM"], env=env, timeout=300)
    assert (result.code, len(result.named("model_class_inspected"))) == (0, 1), result


def test_a_cpu_worker_is_spawned_for_a_library_or_a_binding_that_a_fork_would_lose(setenv):
    from vllm.config import ParallelConfig
    from vllm.utils.ompmultiprocessing import OMPProcessManager

    from modelstage_vllm.boot.cpu import BINDING_VARIABLES, _lost_by_a_fork

    config = types.SimpleNamespace(
        parallel_config=ParallelConfig(distributed_executor_backend="mp"), kv_transfer_config=None
    )

    def lost(bind, preload="libc.so.6"):
        setenv({"VLLM_CPU_OMP_THREADS_BIND": bind, "LD_PRELOAD": preload})
        return _lost_by_a_fork(config)

    assert lost("0") is lost("nobind") is None
    assert "pins" in lost("0-15")
    assert "libtcmalloc" in lost("0", "/vllm/libs/libtcmalloc_minimal.so.4:libc.so.6")
    assert all(name in inspect.getsource(OMPProcessManager) for name in BINDING_VARIABLES)


def test_the_startup_plan_lives_in_vllms_cache(setenv):
    from vllm import envs
    from vllm.v1.worker import startup_plan

    setenv({"VLLM_ENABLE_STARTUP_PLAN": "1"})
    assert envs.VLLM_ENABLE_STARTUP_PLAN
    assert startup_plan._plan_path("key").startswith(envs.VLLM_CACHE_ROOT)


if on_gpu():

    def test_auto_spawns_where_vllm_would_bind_its_workers_unasked(driver, tmp_path):
        def with_two_nodes(command):
            nodes = Path("/sys/devices/system/node")
            return with_own_folders(
                [nodes], ["sh", "-c", 'mkdir "$0" && exec "$@"', nodes / "node1", *command]
            )

        (tmp_path / "numactl").symlink_to("/bin/true")
        env = driver.env | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        reasons = probe(["-tp 8", "-tp 8 --no-numa-bind"], env, with_two_nodes)["flags"]
        assert "NUMA" in reasons["-tp 8"]
        assert reasons["-tp 8 --no-numa-bind"] is None

    @pytest.mark.parametrize(
        ("name", "package"),
        [
            ("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "vllm/vllm_flash_attn"),
            ("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "vllm/vllm_flash_attn"),
            ("MINFER_FMHA_CACHE_DIR", "vllm/third_party/fmha_sm100"),
            ("TILELANG_CACHE_DIR", "tilelang"),
            ("CUTE_DSL_CACHE_DIR", "flashinfer"),
            ("QUACK_CACHE_DIR", "quack"),
            ("HUMMING_CACHE_DIR", "humming"),
            ("TVM_FFI_CACHE_DIR", "tvm_ffi"),
        ],
    )
    def test_each_kernel_library_knows_its_cache_variable(name, package):
        assert name in {*_FOLDERS, *_SWITCHES}
        sources = Path(sysconfig.get_path("purelib"), package).rglob("*.py")
        assert any(f'"{name}"'.encode() in path.read_bytes() for path in sources)
