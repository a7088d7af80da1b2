"""The supervisor acts on what its own processes tell it, and on no record."""

import asyncio
import os
import signal
import sys
import time

import pytest

from modelstage import ModelstageError, Reason
from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.status.summary import summarise
from modelstage_vllm.boot.handover import PLAIN
from modelstage_vllm.engine.channel import VARIABLE, Channel, Event, heartbeat, tell
from modelstage_vllm.serve import supervisor
from modelstage_vllm.serve.supervisor import VllmProcess
from testbed.process import Process, run, wait_until
from tests.fetcher.confinement import as_user, needs_root

CHANGED = ModelstageError(Reason.SOURCE_CHANGED, "It changed.", "Wait.", path="a.safetensors")
IMPORT = "import time; from modelstage_vllm.engine.channel import *\n"
TELLS = [sys.executable, "-c", f"{IMPORT}tell(Event.SERVING)"]


@pytest.fixture
def child(setenv):
    """It waits for its arguments, and the test speaks for vLLM's processes."""
    with VllmProcess(PLAIN, Options()) as child:
        setenv({VARIABLE: child.channel.name})
        yield child


def supervised(child, meanwhile, progress=None, served=lambda: None):
    async def main():
        options = Options.read({"timeout": 3})
        watching = asyncio.create_task(supervisor.supervise(child, options, progress or Progress(), served))
        await meanwhile(watching)
        return await asyncio.wait_for(watching, 60)

    return asyncio.run(main())


def test_without_a_state_directory_it_hears_that_vllm_serves_and_that_a_rank_failed(child):
    progress, served = Progress(), asyncio.Event()

    async def meanwhile(_):
        tell(Event.SERVING)
        await asyncio.wait_for(served.wait(), 60)
        assert summarise(progress.all_records()).phase == "serving"
        tell(Event.FAILED, error=CHANGED)
        tell(Event.FAILED, error=ModelstageError(Reason.VLLM_FAILED, "A rank went away.", "See its log."))

    ending = supervised(child, meanwhile, progress, served.set)
    assert (ending.served, str(ending.error), ending.error.facts) == (True, str(CHANGED), CHANGED.facts)
    assert summarise(progress.all_records()).errors == {"source_changed": 1}


def test_a_failure_that_the_rank_has_recorded_is_counted_once(child, tmp_path):
    async def meanwhile(_):
        Progress(tmp_path, "rank-0", background=False).failed(CHANGED)
        tell(Event.FAILED, error=CHANGED)

    supervised(child, meanwhile, progress := Progress(tmp_path, "server", background=False))
    assert summarise(progress.all_records()).errors == {"source_changed": 1}


def test_no_record_ends_a_start_or_makes_it_serve(child, tmp_path):
    async def meanwhile(watching):
        other = Progress(tmp_path, "rank-0", background=False)
        other.enter("serving")
        await asyncio.sleep(0.5)
        other.failed(CHANGED)
        await asyncio.sleep(1.5)
        assert not watching.done()
        await child.stop(0)

    ending = supervised(child, meanwhile, Progress(tmp_path, "server", background=False))
    assert (ending.served, ending.error) == (False, None)


@pytest.mark.parametrize(
    ("ages", "cause"), [({"survived": 100, "memory": 9, "shutdown": 1}, "memory"), ({"survived": 3600}, None)]
)
def test_the_cause_is_the_first_error_that_vllm_did_not_survive(ages, cause, child, monkeypatch):
    now = time.monotonic()
    for text, age in ages.items():
        with monkeypatch.context() as earlier:
            tell(Event.VLLM_ERROR, text)
            earlier.setattr(time, "monotonic", lambda age=age: now - age)
            assert child.channel.receive()
    assert supervised(child, lambda _: child.stop(0)).cause == cause


def test_the_watchdog_ends_a_frozen_rank_and_no_other(child, monkeypatch):
    monkeypatch.setattr(supervisor, "_MIN_SILENCE", 0)
    with heartbeat("0"):  # This one has loaded, and may be silent.
        wait_until(child.channel.receive)

    async def meanwhile(watching):
        while "1" not in child.channel.silences:
            await asyncio.sleep(0.05)
        await asyncio.sleep(3.5)
        os.kill(rank.pid, signal.SIGSTOP)
        time.sleep(3.5)  # Both processes stand still, as in a paused container.
        os.kill(rank.pid, signal.SIGCONT)
        await asyncio.sleep(0.5)
        assert not watching.done()
        os.kill(rank.pid, signal.SIGSTOP)

    script = f"{IMPORT}with heartbeat('1'): time.sleep(600)"
    with Process([sys.executable, "-c", script], env={VARIABLE: child.channel.name}) as rank:
        assert "Rank 1 has been frozen" in supervised(child, meanwhile).error.problem


@needs_root
@pytest.mark.parametrize(("prefix", "heard"), [([], {Event.SERVING}), (as_user(54321), set())])
def test_another_user_is_not_heard(prefix, heard):
    channel = Channel()
    with channel.socket:
        assert run([*prefix, *TELLS], env={VARIABLE: channel.name}).code == 0
        assert (channel.receive(), channel.events) == (True, heard)


@needs_root
def test_the_same_user_in_another_container_is_not_heard():
    script = f"""{IMPORT}import select
channel = Channel()
print(channel.name, flush=True)
select.select([channel.socket], [], [])
print(channel.receive(), len(channel.events))"""
    with Process(["unshare", "--pid", "--kill-child", sys.executable, "-c", script]) as listener:
        name = wait_until(lambda: listener.result().stdout.partition("\n")[0], process=listener)
        assert run(TELLS, env={VARIABLE: name}).code == 0
        assert listener.wait(60).stdout.split()[1:] == ["True", "0"]
