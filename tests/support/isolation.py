"""A network that has only loopback, for Ray and `--nnodes`, which listen on every interface."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable

from testbed.process import ROOT, run
from testbed.stores import MissingProgramError, program

_INSIDE = "TEST_IS_ISOLATED"


def isolated(test: Callable[..., None]) -> Callable[..., None]:
    """Run the test in a pytest of its own. The end of its PID namespace ends whatever it leaves behind."""

    @functools.wraps(test)
    def wrapper(**fixtures: object) -> None:
        if _INSIDE in os.environ:
            return test(**fixtures)
        for name in ("ip", "minio"):
            program(name)
        unshare = [program("unshare"), "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
        if (probe := run([*unshare, "true"])).code:
            raise MissingProgramError(f"unshare cannot make namespaces here: {probe.stderr}")
        node = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        with tempfile.TemporaryDirectory() as scratch:
            command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable]
            command += ["-m", "pytest", "--tb=short", f"--basetemp={scratch}", node]
            # The outer session's cache, which other engines have filled.
            env = {_INSIDE: "1", "TEST_VLLM_CACHE": fixtures.get("engine_env", {}).get("VLLM_CACHE_ROOT")}
            result = run(command, env=env, cwd=ROOT, timeout=900)
        print(result.stdout, result.stderr)
        assert result.code == 0
        assert "1 passed" in result.stdout
        return None

    return wrapper
