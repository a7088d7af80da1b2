"""The wall time and peak memory of a short command."""

import json
import sys
from collections.abc import Sequence

from benchmarks.checks import succeeded
from benchmarks.lab import Sample
from testbed.process import Env, run

# A child's peak memory starts at its parent's, so the parent has to be small.
LAUNCHER = """
import json, os, sys, time
began = time.monotonic()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\n" + json.dumps({"seconds": time.monotonic() - began, "memory_bytes": usage.ru_maxrss * 1024}))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def timed(command: Sequence[object], env: Env) -> Sample:
    """Where the command forks, the memory is that of its largest process, not their sum."""
    result = succeeded(run([sys.executable, "-S", "-c", LAUNCHER, *command], env=env, timeout=900))
    return json.loads(result.stdout.splitlines()[-1])
