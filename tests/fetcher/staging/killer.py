"""Run as a script: `killer.py URI BEFORE OUT` kills an update of BEFORE at each of its steps in turn.

OUT/N is what SIGKILL left just before the Nth change to the file system. The last one ran to its end.
"""

import contextlib
import itertools
import os
import shutil
import signal
import sys

import modelstage
import modelstage.staging.stage
import modelstage.stores.s3.store  # Once, rather than in each child.

CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def update(uri, dest, steps_left):
    def count(event, arguments):
        nonlocal steps_left
        if event in CHANGES and str(arguments[0]).startswith(dest):
            if not steps_left:
                os.kill(os.getpid(), signal.SIGKILL)
            steps_left -= 1

    sys.addaudithook(count)
    modelstage.stage(uri, dest)
    os._exit(0)


def main(uri, before, out):
    for step in itertools.count():
        dest = f"{out}/{step}"
        with contextlib.suppress(FileNotFoundError):
            shutil.copytree(before, dest)
        if not (child := os.fork()):
            update(uri, dest, step)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
