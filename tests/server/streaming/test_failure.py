"""Faults that cannot be survived end the process with their cause."""

import sys
import time

import pytest

from modelstage import ModelstageError, Reason, stage
from modelstage_vllm.streaming.stream import stream_model
from testbed import faults
from testbed.checkpoints import shard_names
from testbed.process import ROOT, Process, wait_until
from testbed.tls import Authority
from tests.support import accounts


def start_load(path, env, timeout=3):
    return Process([sys.executable, "-m", "tests.server.streaming.load", path, timeout], env=env, cwd=ROOT)


def load(path, env):
    with start_load(path, env) as process:
        return process.wait(120)


def in_the_second_shard(request):
    return faults.from_streamer(request) and "00002-of" in request.path


def from_then_on(relay, action):
    relay.inject(faults.first(action), when=in_the_second_shard)


@pytest.mark.parametrize(
    ("fault", "reason", "code"),
    [
        (faults.error(503), "store_unavailable", 5),
        (faults.stall(), "store_stalled", 5),
        (faults.error(403, "RequestTimeTooSkewed"), "clock_skewed", 3),
        (None, "store_unreachable", 5),
    ],
    ids=["503", "stalled", "skewed", "down"],
)
def test_a_store_that_stays_bad_is_named(fault, reason, code, model, relay):
    from_then_on(relay, (lambda: relay.inject(fault)) if fault else relay.down)
    result = load(model.staged.path, model.env)
    assert (result.code, result.reason) == (code, reason), result
    message = result.named("failed")[0]["message"]
    assert relay.endpoint in message
    assert ".safetensors" in message


def test_a_store_that_fails_only_the_streamer_is_named(model, relay):
    relay.inject(faults.error(400, "InvalidRequest"), when=in_the_second_shard)
    result = load(model.staged.path, model.env)
    assert (result.code, result.reason) == (5, "stream_failed"), result


def test_a_read_that_hangs_while_the_store_looks_well_has_a_deadline(model, relay):
    relay.inject(
        faults.trickle(5000), when=in_the_second_shard
    )  # Above what the streamer itself gives up on.
    result = load(model.staged.path, model.env)
    assert (result.code, result.reason) == (5, "store_stalled"), result
    assert "6.0 MiB outstanding" in result.named("failed")[0]["message"]


def test_revoked_credentials_are_named(minio, model, relay):
    user = accounts.create_user(minio)
    from_then_on(relay, lambda: accounts.revoke(minio, user))
    result = load(model.staged.path, model.env | user.env)
    assert (result.code, result.reason) == (3, "credentials_rejected"), result
    assert user.secret_key not in result.stderr


@pytest.mark.parametrize("moment", ["before", "during"])
def test_an_untrusted_certificate_is_named_instead_of_hanging(moment, model, relay, setenv, tmp_path):
    relay.use_tls(Authority(tmp_path).issue())
    setenv(relay.env)
    staged = stage(model.uri, tmp_path / "tls")
    stranger = Authority(tmp_path, "Stranger CA").issue()
    if moment == "before":
        relay.use_tls(stranger)
    else:
        from_then_on(relay, lambda: relay.use_tls(stranger))
    result = load(staged.path, model.env)  # The server has no CA setting of its own.
    assert (result.code, result.reason) == (3, "tls_untrusted"), result
    assert "Stranger CA" in result.stderr
    assert bool(result.stdout) == (moment == "during")


def test_sigterm_is_handled_during_a_blocked_read(model, relay):
    rule = relay.inject(faults.stall(), when=in_the_second_shard)
    with start_load(model.staged.path, model.env, timeout=600) as process:
        wait_until(lambda: rule.hits, 60, process=process)
        assert process.stop(timeout=20).code == 42


@pytest.mark.parametrize("change", ["replaced", "deleted", "replaced and put back"])
@pytest.mark.parametrize("number", [0, 2])
def test_a_shard_that_changes_during_the_load_fails_it(change, number, model, bucket, other_files):
    name = shard_names(model.files)[number]
    stream = stream_model(model.staged)
    next(stream)
    if change == "deleted":
        bucket.delete(f"model/{name}")
    else:
        bucket.put(f"model/{name}", other_files[name])
    if change == "replaced and put back":
        for _ in range(10):
            next(stream)
        time.sleep(1.1)  # Last-Modified counts whole seconds.
        bucket.put(f"model/{name}", model.files[name])
    with pytest.raises(ModelstageError) as caught:
        list(stream)
    assert caught.value.reason is Reason.SOURCE_CHANGED
    assert name in caught.value.message


def test_a_shard_replaced_before_the_load_yields_no_tensor(store, model, bucket, other_files):
    name = shard_names(model.files)[2]
    bucket.put(f"model/{name}", other_files[name])
    with pytest.raises(ModelstageError) as caught:
        next(stream_model(model.staged))
    assert caught.value.reason is Reason.SOURCE_CHANGED


def test_a_ring_smaller_than_a_tensor_is_refused_before_the_load(model, relay, setenv):
    setenv({"RUNAI_STREAMER_MEMORY_LIMIT": 1000})
    with pytest.raises(ModelstageError) as caught:
        next(stream_model(model.staged))
    assert caught.value.reason is Reason.MEMORY_TOO_SMALL
    assert not any(map(faults.from_streamer, relay.requests))
