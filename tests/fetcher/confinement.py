"""Running the command as a pod would: under another UID, with its own mounts, or with capped memory."""

import os

import pytest

from modelstage.system.sizes import MIB
from testbed.process import MODELSTAGE, Process, run

CHART_MEMORY = 512 * MIB

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changing UID and mounting need root")


def as_user(uid, gid=0):
    """A command prefix. The user may read anything, since Python itself may be in root's home."""
    capability = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", *capability]


def with_mounts(script, *arguments, env):
    """Run a shell script in a mount namespace of its own, where "$@" is `modelstage ARGUMENTS`."""
    return run(
        ["unshare", "--mount", "sh", "-ec", script, "sh", MODELSTAGE, *arguments], env=env, timeout=180
    )


def with_hosts(names, folder, *arguments, env):
    """Run modelstage where these names mean loopback, and no other name is ever looked up."""
    (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(names)}\n")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    mounts = "".join(f"mount --bind {folder / name} /etc/{name}; " for name in ("hosts", "nsswitch.conf"))
    return with_mounts(mounts + 'exec "$@"', *arguments, env=env)


def start_with_memory(limit, *arguments, env):
    """Start modelstage where an allocation that takes its private memory past `limit` bytes fails."""
    return Process(["prlimit", f"--data={limit}", MODELSTAGE, *arguments], env=env)


def with_memory(limit, *arguments, env):
    with start_with_memory(limit, *arguments, env=env) as process:
        return process.wait(300)
