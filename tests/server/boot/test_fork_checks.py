"""The checks before a fork. They need only torch, and also run on the real driver where there is a GPU."""

import sys

from testbed.devices import gpus
from testbed.nvidia import StandInDriver
from testbed.process import run

START = """
import ctypes, os, sys
from modelstage_vllm.boot.process import cuda_is_initialised, end_openmp_threads, is_loaded

def works_in_a_child(function):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        import signal
        signal.alarm(int(sys.argv[1]))
        function()
        os._exit(0)
    finally:
        os._exit(1)
"""


def check(script, env=None, patience=60):
    result = run([sys.executable, "-c", START + script, patience], env=env, timeout=300)
    assert result.code == 0, result


def test_anybodys_cuinit_is_seen_and_asking_causes_none(tmp_path):
    script = """
assert not cuda_is_initialised() and not is_loaded("libcuda.so.1")
driver = ctypes.CDLL("libcuda.so.1")
assert not cuda_is_initialised() and not cuda_is_initialised()
assert not os.path.exists(os.environ["STAND_IN_CUINIT_LOG"])
driver.cuInit(0)
assert cuda_is_initialised()
"""
    check(script, StandInDriver(tmp_path).env)


def test_a_child_can_compute_although_its_parent_has_used_openmp():
    script = """
import torch
torch.set_num_threads(2)
work = lambda: torch.ones(10**7).sum()
work()
end_openmp_threads()
assert works_in_a_child(work)
assert torch.get_num_threads() == 2 and work() == 10**7
"""
    check(script)


if gpus():

    def test_the_real_driver_can_be_used_after_a_fork_exactly_when_the_check_says_so():
        script = """
import torch
use = lambda: torch.ones(1, device="cuda").item()
driver = ctypes.CDLL("libcuda.so.1")
assert not cuda_is_initialised()
assert works_in_a_child(use)
assert not cuda_is_initialised()
assert driver.cuInit(0) == 0
assert cuda_is_initialised() and not torch.cuda.is_initialized()
assert not works_in_a_child(use)
"""
        check(script)
