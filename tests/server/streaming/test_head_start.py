"""A real sidecar fills the buffer, and the real stream takes it."""

import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from modelstage import StagedModel, stage
from modelstage.pieces.filler import REQUESTS
from modelstage.pieces.folder import TRAILER_BYTES
from modelstage.status.progress import Progress
from modelstage.status.records import Stages, loads_of, read_records
from modelstage.system.sizes import MIB
from modelstage_vllm import stream_weights
from testbed import faults
from testbed.checkpoints import checkpoint, hash_tensors, small_files, tensor_hashes
from testbed.link import Link
from testbed.pieces import fill_head_start, pieces_of
from testbed.process import MODELSTAGE, ROOT, Process, free_port, run, wait_until
from testbed.ranks import Job, crcs_of, start_rank, start_ranks
from tests.fetcher.caching import reads_weights
from tests.fetcher.confinement import needs_root
from tests.server.conftest import TENSOR as PIECE
from tests.support.pod import MemoryLimit, memory_volume, scrape


@pytest.fixture
def state():
    with memory_volume() as folder:
        yield folder


@contextlib.contextmanager
def sidecar(uri, dest, env, state, *flags, until="head_start_filled", wrap=list):
    port = free_port()
    command = [
        MODELSTAGE,
        "fetch",
        uri,
        dest,
        "--sidecar",
        "--listen",
        f"127.0.0.1:{port}",
        "--state-dir",
        state,
    ]
    with Process(wrap([*command, *flags]), env=env) as process:
        process.port = port
        process.wait_for_event(until)
        yield process


def start(model, state, *flags, **options):
    return sidecar(model.uri, model.staged.path, model.env, state, *flags, **options)


def stream(model, state, **options):
    return stream_weights(model.staged.path, state_dir=state, **options)


def buffered(state):
    total = 0
    for path in pieces(state):
        with contextlib.suppress(FileNotFoundError):
            total += size - TRAILER_BYTES if (size := path.stat().st_size) % MIB == TRAILER_BYTES else 0
    return total


def pieces(state):
    """Claims too."""
    return list(state.glob("head-start/*.piece"))


@pytest.mark.parametrize("size", [4 * MIB, 18 * MIB, 100 * MIB])
def test_any_buffer_gives_the_right_tensors_with_nothing_fetched_twice(size, model, relay, state):
    with start(model, state, "--head-start", size) as process:
        held = buffered(state)
        assert min(size - PIECE, model.size) <= held <= size
        assert hash_tensors(stream(model, state)) == tensor_hashes(model.files)
        assert model.size <= relay.bytes_sent(faults.reads(".safetensors")) < model.size + 10_000
        wait_until(lambda: not buffered(state), process=process, what="the buffer to be freed")
        wait_until(lambda: not scrape(process.port)["head_start_bytes"], process=process)
        metrics = scrape(process.port)
    assert metrics["load_head_start_bytes_total/0"] == pytest.approx(held, abs=10_000)
    assert metrics["load_bytes_total/0"] == model.size


def test_a_piece_is_freed_once_the_load_has_taken_it(model, state):
    with start(model, state):
        full, tensors = buffered(state), stream(model, state)
        first = hash_tensors(next(tensors) for _ in range(4))
        assert 0 < buffered(state) <= full - 4 * PIECE
        assert first | hash_tensors(tensors) == tensor_hashes(model.files)
        wait_until(lambda: not pieces(state))


def test_one_head_start_serves_all_local_ranks(model, relay, state):
    options = ({"state_dir": state, "local_rank": rank, "local_ranks": 2} for rank in range(2))
    with start(model, state), start_ranks([Job(model.staged.path, model.env, o) for o in options]) as ranks:
        assert [rank.wait()["crcs"] for rank in ranks] == [crcs_of(model.files)] * 2
        wait_until(lambda: not pieces(state))
    assert not any(map(faults.from_streamer, relay.requests))


def test_a_load_takes_over_from_head_start_with_nothing_fetched_twice(bucket, relay, setenv, state, tmp_path):
    def until_the_load_has_begun():
        wait_until(lambda: loads_of(read_records(state)))
        time.sleep(1)

    setenv(relay.env)
    files = checkpoint(shards=REQUESTS + 2, tensors_per_shard=2, tensor_bytes=MIB)
    relay.inject(faults.first(until_the_load_has_begun), when=reads_weights)
    with sidecar(bucket.upload(files), tmp_path, relay.env, state, until="head_start"):
        wait_until(lambda: len(pieces(state)) == 2 * REQUESTS)
        assert hash_tensors(stream_weights(tmp_path, state_dir=state)) == tensor_hashes(files)
    assert relay.bytes_sent(faults.from_streamer) == 4 * MIB
    assert relay.bytes_sent(reads_weights) == (REQUESTS + 2) * 2 * MIB


def test_a_load_reads_for_itself_what_the_prefetcher_is_stuck_on(model, relay, state):
    path = model.staged.main_shards[1]
    rule = relay.inject(
        faults.stall(after=1000),
        when=lambda r: reads_weights(r) and path in r.path and not faults.from_streamer(r),
    )
    with start(model, state, until="head_start") as process:
        assert scrape(process.port)["staged"] == 1  # Readiness has not waited for it.
        wait_until(lambda: rule.hits and buffered(state) >= 2 * PIECE)
        assert hash_tensors(stream(model, state, timeout=4)) == tensor_hashes(model.files)
        wait_until(lambda: not pieces(state))
    assert 0 < relay.bytes_sent(faults.from_streamer) < model.size - PIECE


def test_a_killed_prefetcher_is_not_waited_for(model, relay, state):
    relay.link = Link(20e6)
    with start(model, state, until="head_start") as process:
        wait_until(lambda: buffered(state))
        process.stop(signal.SIGKILL)
    relay.link = Link()
    assert hash_tensors(stream(model, state)) == tensor_hashes(model.files)
    assert not pieces(state)


@needs_root
def test_a_half_written_piece_and_a_directory_that_cannot_be_removed_are_passed_over(model, relay):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        staged = stage(model.uri, folder / "model")
        first, second, *_ = sorted(fill_head_start(folder / "head-start", staged, model.files).iterdir())
        first.write_bytes(first.read_bytes()[:1000])
        second.unlink()
        second.mkdir()
        with start_rank(Job(staged.path, model.env, {"head_start_dir": folder}, uid=1000)) as rank:
            assert rank.wait(30)["crcs"] == crcs_of(model.files)
        assert (first.is_file(), second.is_dir()) == (True, True)
    assert relay.bytes_sent(faults.from_streamer) == 2 * PIECE


def test_a_killed_prefetchers_buffer_is_freed_by_a_start_that_wants_none(model, state):
    with start(model, state) as first:
        with start(model, state, "--head-start", "0", until="adopted") as second:
            wait_until(lambda: second.result().stdout, process=second)
        assert buffered(state) >= model.size
        first.stop(signal.SIGKILL)
    with start(model, state, "--head-start", "0", until="adopted") as process:
        wait_until(lambda: not buffered(state), 10, process=process, what="the buffer to be freed")


def test_pieces_that_vanish_in_the_load_are_streamed(model, state):
    with start(model, state) as process:
        tensors = stream(model, state)
        first = next(tensors)
        for path in pieces(state):
            path.unlink(missing_ok=True)
        assert process.stop().code == 0
    assert hash_tensors([first, *tensors]) == tensor_hashes(model.files)


def test_pieces_of_another_revision_are_never_used(model, state, bucket, other_files, tmp_path):
    with start(model, state):
        model.staged = stage(bucket.upload(other_files), tmp_path / "newer")
        assert hash_tensors(stream(model, state)) == tensor_hashes(other_files)
        wait_until(lambda: not buffered(state))


def test_zero_turns_it_off_and_so_does_a_disk(model, relay, state):
    with start(model, state, "--head-start", "0", until="adopted"):
        assert hash_tensors(stream(model, state)) == tensor_hashes(model.files)
    disk = ROOT / ".tools" / f"absent-{state.name}"
    with start(model, state, "--head-start", "1Gi", "--head-start-dir", disk, until="head_start_off"):
        assert not disk.exists()
    assert relay.bytes_sent(faults.reads(".safetensors")) < model.size + 10_000


def test_it_stays_inside_a_small_volume(model, state):
    def wrap(command):
        script = 'mount -t tmpfs -o size=30m none "$0" && exec "$@"'
        return ["unshare", "--mount", "--map-root-user", "sh", "-c", script, state, *command]

    with start(model, state, "--head-start", "1Gi", wrap=wrap) as process:
        assert PIECE <= process.wait_for_event("head_start_filled")["bytes"] <= 14 * MIB


@pytest.fixture
def large(bucket):
    return bucket.upload(checkpoint(shards=4, tensors_per_shard=8, tensor_bytes=12 * MIB), "large")


@pytest.mark.parametrize("size", ["auto", "10Gi"])
def test_it_stays_inside_the_writers_memory_limit(size, large, bucket, state, tmp_path):
    with (
        MemoryLimit(300 * MIB) as limit,
        sidecar(large, tmp_path, bucket.store.env, state, "--head-start", size, wrap=limit.around) as process,
    ):
        assert 50 * MIB < buffered(state) < 220 * MIB
        assert process.stop().code == 0


def test_the_stream_stays_inside_a_memory_limit_smaller_than_the_model(large, bucket, tmp_path):
    assert run([MODELSTAGE, "fetch", large, tmp_path], env=bucket.store.env).code == 0
    with MemoryLimit(380 * MIB) as limit:
        command = limit.around([sys.executable, "-m", "tests.server.streaming.load", tmp_path, 60])
        result = run(command, env=bucket.store.env, cwd=ROOT, timeout=180)
    assert (result.code, len(result.stdout.split())) == (0, 32), result
    assert result.named("streaming")[0]["window"] < 100 * MIB


def test_a_store_that_refuses_head_start_costs_only_the_head_start(model, relay, state):
    relay.inject(
        faults.error(403, "AccessDenied"),
        when=lambda request: (
            not faults.from_streamer(request) and request.headers.get("Range") != "bytes=0-0"
        ),
    )
    with start(model, state, until="head_start_stopped") as process:
        assert hash_tensors(stream(model, state)) == tensor_hashes(model.files)
        assert process.stop().code == 0


def test_a_buffer_that_cannot_be_made_costs_only_the_head_start(model, state):
    (state / "head-start").touch()
    with start(model, state, until="head_start_off") as process:
        assert "head-start" in process.wait_for_event("head_start_off")["why"]
        assert scrape(process.port)["staged"] == 1


def test_a_second_prefetcher_takes_over_from_one_that_dies(model, state):
    with start(model, state) as first, start(model, state, until="adopted") as second:
        time.sleep(0.5)
        assert not second.result().named("head_start")
        first.stop(signal.SIGKILL)
        assert second.wait_for_event("head_start_filled")["bytes"] == buffered(state) >= model.size


def test_pieces_are_given_back_when_memory_gets_short(large, bucket, state, tmp_path):
    with (
        MemoryLimit(400 * MIB) as limit,
        sidecar(
            large, tmp_path, bucket.store.env, state, "--head-start", "10Gi", wrap=limit.around
        ) as process,
    ):
        held = buffered(state)
        limit.leave_free(16 * MIB)
        process.wait_for_event("head_start_shrinking")
        wait_until(lambda: buffered(state) <= held - 64 * MIB, process=process)
        assert process.stop().code == 0


@pytest.mark.parametrize("told_by", ["flag", "server"])
def test_a_pipeline_stage_gets_its_own_layers(told_by, model_files, bucket, relay, state, tmp_path):
    uri = bucket.upload(model_files | {"config.json": small_files(num_hidden_layers=12)["config.json"]})
    flags = ["--pipeline-stage", "2/3" if told_by == "flag" else "0/3"]
    with sidecar(uri, tmp_path, relay.env, state, *flags) as process:
        if told_by == "server":
            with contextlib.closing(Progress(state, "server")) as server:
                server.has_stages(Stages(3, (2,)))
            wait_until(lambda: len(process.result().named("head_start_filled")) == 2, process=process)
        staged = StagedModel.open(tmp_path)
        last = {piece.name for piece in pieces_of(staged, staged.main_shards[-1])}
        assert {path.name for path in pieces(state)} == last


def test_a_drafts_layers_are_left_to_the_draft(model_files, bucket, state, tmp_path):
    config = small_files(num_hidden_layers=8, num_nextn_predict_layers=4)["config.json"]
    with sidecar(bucket.upload(model_files | {"config.json": config}), tmp_path, bucket.store.env, state):
        staged = StagedModel.open(tmp_path)
        models_own = {piece.name for path in staged.main_shards[:-1] for piece in pieces_of(staged, path)}
        assert {path.name for path in pieces(state)} == models_own
