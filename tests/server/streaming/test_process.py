"""A stream keeps to its threads and its open files, and leaves nothing behind."""

import contextlib
import json
import multiprocessing
import os
import sys
import threading
from pathlib import Path

import pytest

from modelstage import ModelstageError, stage
from modelstage.system.sizes import GIB
from modelstage.system.tasks import in_background
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, tensor_hashes, write_files
from testbed.pieces import sampling
from testbed.process import ROOT, Process, wait_until
from testbed.procfs import descendants, numbers_in, open_files, running
from testbed.tls import Authority
from tests.server.streaming.load import stream_model
from tests.support import accounts
from tests.support.pod import with_processors

ON_MANY_CORES = """
import resource, runpy
from modelstage.streaming import tuning
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
tuning.usable_cores = lambda: 32
runpy.run_module("tests.server.streaming.load", run_name="__main__")
"""

READER = "-m modelstage.streaming "


def started(program):
    return running(program, os.getpid())


def test_the_reader_is_not_bound_to_the_core_of_the_thread_that_starts_it(tmp_path):
    def load_as_a_thread_of_openmp():
        os.sched_setaffinity(0, {min(cores)})
        with contextlib.closing(stream_model(staged)) as stream:
            next(stream)
            return [os.sched_getaffinity(pid) for pid in started(READER)]

    cores, staged = os.sched_getaffinity(0), stage(write_files(checkpoint(), tmp_path))
    assert {*map(frozenset, in_background(load_as_a_thread_of_openmp).result())} == {frozenset(cores)}


def descriptors():
    """Of this process, but for the relay's connections."""
    local, files = Path("/proc/net/unix").read_text().split(), open_files(os.getpid())
    return {(n, name) for n, name in files.items() if not name.startswith("socket:") or name[8:-1] in local}


@pytest.mark.slow
def test_many_cores_load_under_a_low_file_limit(bucket, setenv, tmp_path):
    setenv(bucket.store.env)
    staged = stage(bucket.upload(checkpoint(shards=40)), tmp_path)
    command = [sys.executable, "-c", ON_MANY_CORES, staged.path, 10]
    with Process(command, env=bucket.store.env, cwd=ROOT) as process:
        result = process.wait(120)
    assert result.code == 0, result
    assert len(result.stdout.split()) == 160


def test_the_rest_of_the_process_keeps_its_environment_during_a_stream(model, monkeypatch):
    monkeypatch.delenv("RUNAI_STREAMER_MEMORY_LIMIT")
    before = dict(os.environ)
    for _ in stream_model(model.staged):
        assert dict(os.environ) == before


def test_a_credential_helper_that_runs_during_a_read_can_use_the_certificates(
    minio, model, relay, home, setenv, monkeypatch, tmp_path
):
    def hand_out(user):
        answer = {"Version": 1, "AccessKeyId": user.access_key, "SecretAccessKey": user.secret_key}
        (home / "answer").write_text(json.dumps(answer))

    def rotate_during_the_read():
        hand_out(second)
        accounts.revoke(minio, first)
        wait_until(lambda: any(request.access_key == second.access_key for request in relay.requests), 30)

    first, second = accounts.create_user(minio), accounts.create_user(minio)
    helper = f'grep -q CERTIFICATE "$AWS_CA_BUNDLE" && cat {home}/answer'
    config = f"[default]\ncredential_process = sh {home}/helper.sh\n"
    write_files({"helper.sh": helper.encode(), ".aws/config": config.encode()}, home)
    hand_out(first)
    relay.use_tls(Authority(tmp_path).issue())
    setenv(relay.env)
    staged = stage(model.uri, tmp_path / "tls")
    for name in minio.credentials.env:
        monkeypatch.delenv(name, raising=False)
    setenv({"RUNAI_STREAMER_S3_REQUEST_TIMEOUT_MS": 60_000})  # So that the streamer outlasts the helper.
    relay.inject(faults.call(rotate_during_the_read), when=faults.from_streamer, times=1)
    assert hash_tensors(stream_model(staged, timeout=8)) == tensor_hashes(model.files)


@pytest.mark.parametrize(
    ("end", "program"),
    [
        *((end, "streamer_process") for end in ("ends", "fails", "is closed", "is dropped")),
        ("is closed", "client_process"),
    ],
)
def test_nothing_is_left_of_a_stream_that(end, program, model, bucket, tmp_path):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("modelstage")}

    cache = {"node_cache": tmp_path / "cache", "node_cache_size": GIB} if program == "client_process" else {}
    descriptors_before, threads_before = descriptors(), threads()
    stream = stream_model(model.staged, **cache)
    next(stream)
    ours = {*started(READER), *started(program)}
    assert len(ours) == 2
    if end == "ends":
        assert sum(1 for _ in stream) == 11
    elif end == "fails":
        bucket.delete("model/model-00003-of-00003.safetensors")
        with pytest.raises(ModelstageError, match="source_changed"):
            sum(1 for _ in stream)
    elif end == "is closed":
        stream.close()
    else:
        del stream
    assert wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in ours), 10)
    assert wait_until(lambda: descriptors() <= descriptors_before and threads() <= threads_before, 10)
    assert not started(READER)


@pytest.mark.parametrize("moment", ["during", "after"])
def test_a_fork_can_stream_and_does_not_disturb_its_parent(moment, model):
    def stream_all():
        assert hash_tensors(stream_model(model.staged)) == tensor_hashes(model.files)

    stream = stream_model(model.staged)
    taken = list(stream) if moment == "after" else [next(stream)]
    child = multiprocessing.get_context("fork").Process(target=stream_all, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert hash_tensors([*taken, *stream]) == tensor_hashes(model.files)


@pytest.mark.slow
def test_192_processors_get_few_threads(model, tmp_path):
    def threads():
        return sum(len(numbers_in(f"/proc/{pid}/task")) for pid in descendants(process.pid))

    command = with_processors(192, tmp_path, [sys.executable, "-c", ON_MANY_CORES, model.staged.path, 30])
    with Process(command, env=model.env, cwd=ROOT) as process, sampling(threads, 0.05) as samples:
        result = process.wait(120)
    assert (result.code, len(result.stdout.split())) == (0, 12), result
    assert 192 < max(samples) < 550
