"""Faults that must end in a correct load, without reading a delivered tensor again."""

import os
import signal
import time

import pytest

from modelstage import stage
from modelstage.status.progress import Progress
from modelstage.system.sizes import GIB
from testbed import faults
from testbed.checkpoints import hash_tensors, shard_names, tensor_hashes
from testbed.link import Link
from tests.server.streaming.load import stream_model
from tests.server.streaming.test_failure import reads_weights
from tests.server.streaming.test_process import started
from tests.support import accounts
from tests.support.sts import CredentialService


def load_through(fault, model, relay, timeout, staged=None, **options):
    """Load, calling `fault` once the first shard is delivered. Returns the retries that were counted."""
    progress = Progress()

    def tensors():
        for number, item in enumerate(
            stream_model(staged or model.staged, progress, timeout=timeout, **options)
        ):
            yield item
            if number == 3:
                relay.requests.clear()
                fault()

    assert hash_tensors(tensors()) == tensor_hashes(model.files)
    first = shard_names(model.files)[0]
    assert not [r for r in relay.requests if reads_weights(r) and first in r.path]
    assert progress.snapshot().load.loaded_bytes == model.size
    return progress.snapshot().retries


@pytest.mark.parametrize("seconds", [6, pytest.param(30, marks=pytest.mark.slow)])
def test_a_store_that_answers_503_is_waited_for(seconds, model, relay):
    retries = load_through(lambda: relay.inject(faults.error(503), seconds=seconds), model, relay, 120)
    assert any(request.status == 503 for request in relay.requests)
    assert seconds < 30 or retries["store_unavailable"]


@pytest.mark.parametrize("seconds", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_a_store_that_is_down_is_waited_for(seconds, model, relay):
    began = time.monotonic()
    retries = load_through(lambda: relay.down(seconds), model, relay, 120)
    assert time.monotonic() - began > seconds
    assert seconds < 60 or retries["store_unreachable"]


@pytest.mark.parametrize(
    "fault",
    [
        faults.reset(),
        faults.reset(after=100_000),
        faults.cut(after=100_000),
        faults.stall(after=100_000),
        faults.trickle(500),
    ],
    ids=["reset", "reset-in-body", "cut", "stall", "trickle"],
)
def test_a_broken_body_is_read_again(fault, model, relay):
    load_through(lambda: relay.inject(fault, when=faults.streams_over(100_000), times=2), model, relay, 8)
    assert sum(request.faulted for request in relay.requests) == 2


def test_an_attempt_that_the_streamer_gives_up_is_resumed(model, relay):
    def refuse():
        relay.inject(faults.error(403, "AccessDenied"), when=faults.from_streamer, times=1)

    assert load_through(refuse, model, relay, 20) == {"stream_failed": 1}


@pytest.mark.parametrize("kind", ["web_identity", "container"])
def test_credentials_that_expire_in_the_load_are_replaced(
    kind, minio, model, relay, setenv, monkeypatch, tmp_path
):
    with CredentialService(minio, tmp_path) as sts:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        setenv(getattr(sts, f"{kind}_env"))
        load_through(sts.rotate, model, relay, 20, staged=stage(model.uri, tmp_path / "again"))
    statuses = [request.status for request in relay.requests if faults.from_streamer(request)]
    assert 403 in statuses


def test_a_rewritten_credentials_file_is_picked_up(minio, model, relay, setenv, monkeypatch, tmp_path):
    def render(user):
        lines = f"aws_access_key_id={user.access_key}\naws_secret_access_key={user.secret_key}\n"
        (tmp_path / "credentials").write_text(f"[default]\n{lines}")

    def rotate():
        render(second)
        accounts.revoke(minio, first)

    first, second = accounts.create_user(minio), accounts.create_user(minio)
    render(first)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    setenv({"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials"})
    load_through(rotate, model, relay, 20)
    assert second.access_key in {r.access_key for r in relay.requests if faults.from_streamer(r)}


def test_a_slow_healthy_link_is_no_stall(model, relay):
    def slow_down():
        # The next tensors take longer than the timeout, and the link then recovers.
        relay.link = Link(2e6)
        relay.inject(faults.call(lambda: setattr(relay, "link", Link())), when=faults.reads("00003-of"))

    assert load_through(slow_down, model, relay, 2) == {}


def test_a_slow_consumer_is_no_stall(model, relay):
    assert load_through(lambda: time.sleep(6), model, relay, 2) == {}


@pytest.fixture
def cache(tmp_path):
    """Without a digest list, what goes into it is read by our own client."""
    return {"node_cache": tmp_path / "cache", "node_cache_size": GIB}


@pytest.mark.parametrize(
    ("how", "reason"),
    [(signal.SIGKILL, "stream_failed"), (signal.SIGSTOP, "store_stalled")],
    ids=["killed", "frozen"],
)
@pytest.mark.parametrize(
    "program", ["streamer_process", pytest.param("client_process", marks=pytest.mark.slow)]
)
def test_a_process_that_downloads_is_replaced(program, how, reason, model, relay, cache):
    def strike():
        (pid,) = started(program)
        os.kill(pid, how)

    # While it waits for an answer, so that a piece is under way.
    relay.inject(
        faults.first(strike), when=lambda request: "00003-of" in request.path and reads_weights(request)
    )
    options = cache if program == "client_process" else {}
    assert load_through(lambda: None, model, relay, 3, **options) == {reason: 1}


@pytest.mark.parametrize(
    "fault",
    [
        faults.error(503),
        faults.cut(after=100_000),
        pytest.param(faults.stall(after=100_000), marks=pytest.mark.slow),
    ],
    ids=["503", "cut", "stall"],
)
def test_a_read_for_the_node_cache_is_repeated_under_if_match(fault, model, relay, cache):
    retries = load_through(lambda: relay.inject(fault, when=reads_weights, times=2), model, relay, 8, **cache)
    reads = list(filter(reads_weights, relay.requests))
    assert sum(request.faulted for request in reads) == sum(retries.values()) == 2
    assert all("If-Match" in request.headers for request in reads)
    relay.requests.clear()
    assert hash_tensors(stream_model(model.staged, **cache)) == tensor_hashes(model.files)
    assert not any(map(reads_weights, relay.requests))


@pytest.mark.slow
def test_reads_for_the_node_cache_wait_for_a_store_that_is_down(model, relay, cache):
    assert load_through(lambda: relay.down(30), model, relay, 120, **cache)["store_unreachable"]
