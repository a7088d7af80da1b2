"""Faults that cannot be survived end the process with their cause."""

import sys
import time

import pytest

from modelstage import ModelstageError, Reason, stage
from modelstage.system.sizes import GIB
from testbed import faults
from testbed.checkpoints import hash_tensors, shard_names, tensor_hashes
from testbed.process import ROOT, Process, wait_until
from testbed.tls import Authority
from tests.server.streaming.load import stream_model
from tests.support import accounts


def start_load(path, env, timeout=3):
    return Process([sys.executable, "-m", "tests.server.streaming.load", path, timeout], env=env, cwd=ROOT)


def load(path, env):
    with start_load(path, env) as process:
        return process.wait(120)


def reads_weights(request):
    """By either client. A probe asks for far less."""
    return bool(request.range) and request.range[1] - request.range[0] > 100_000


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
    assert "00002-of" in result.named("failed")[0]["message"]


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


@pytest.mark.parametrize("change", ["replaced", pytest.param("deleted", marks=pytest.mark.slow)])
def test_a_shard_that_changes_on_its_way_into_the_node_cache_is_named_and_not_kept(
    change, model, bucket, relay, other_files, tmp_path
):
    name = shard_names(model.files)[2]
    key, cache = f"model/{name}", {"node_cache": tmp_path / "cache", "node_cache_size": GIB}
    act = (lambda: bucket.delete(key)) if change == "deleted" else lambda: bucket.put(key, other_files[name])
    relay.inject(faults.first(act), when=lambda request: name in request.path and reads_weights(request))
    with pytest.raises(ModelstageError, match=rf"^source_changed: .*{name}"):
        list(stream_model(model.staged, **cache))
    bucket.put(key, model.files[name])
    assert hash_tensors(stream_model(model.staged, **cache)) == tensor_hashes(model.files)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (faults.error(503), "store_unavailable"),
        pytest.param(faults.stall(), "store_stalled", marks=pytest.mark.slow),
        pytest.param(faults.trickle(5000), "store_stalled", marks=pytest.mark.slow),
        (faults.error(403, "AccessDenied"), "access_denied"),
    ],
    ids=["503", "stalled", "trickle", "denied"],
)
def test_reads_for_the_node_cache_that_keep_failing_are_named(fault, reason, model, relay, tmp_path):
    rule = relay.inject(fault, when=lambda request: "00002-of" in request.path and reads_weights(request))
    with pytest.raises(ModelstageError, match=rf"^{reason}: .*00002-of"):
        list(stream_model(model.staged, timeout=2, node_cache=tmp_path / "cache", node_cache_size=GIB))
    assert time.monotonic() - rule.first_hit < 10 * 2
