"""A real engine turns healthy only on the right bytes, with one rank and with two."""

import contextlib
import json

import pytest

from modelstage.system.sizes import MIB
from testbed import faults, models
from testbed.checkpoints import header_of, read_files, shard_names
from testbed.engine import START_TIMEOUT, ask, engine_environment, engine_flags
from testbed.evidence import digest, flip_in_transit, flipped, reads_byte, sealed, upload_with_crc
from testbed.process import BIN, Process, free_port, http, modelstage, start_modelstage, wait_for_http
from testbed.signatures import key_pair
from tests.support.pod import memory_volume, scrape

pytestmark = pytest.mark.engine
RANKS = [1, pytest.param(2, marks=pytest.mark.slow)]


def env_for(relay, engine_env, ranks):
    alone = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} if ranks == 1 else engine_environment(ranks=ranks)
    return relay.env | engine_env | alone


@pytest.mark.parametrize("ranks", RANKS)
def test_a_bit_that_is_flipped_in_the_bucket_ends_the_start(ranks, bucket, relay, engine_env, tmp_path):
    files = sealed(read_files(models.llama()))
    last = shard_names(files)[-1]
    uri = bucket.upload(files | {last: flipped(files[last], -1)})
    flags = ["-tp", ranks, "--termination-log", tmp_path / "why", *engine_flags(free_port())]
    with start_modelstage("serve", uri, *flags, env=env_for(relay, engine_env, ranks)) as server:
        result = server.wait(START_TIMEOUT)
    assert (result.code, result.reason) == (4, "content_mismatch"), result
    assert (len(result.named("vllm_started")), result.named("serving")) == (1, [])
    assert f"-{len(files[last]) - 1} of {uri}/{last}" in (tmp_path / "why").read_text()


@pytest.mark.slow
def test_a_crc_that_fails_after_vllm_has_had_tensors_ends_the_start(minio, bucket, relay, engine_env):
    files = read_files(models.llama())
    uri, first = upload_with_crc(bucket, files, "crc64nvme"), shard_names(files)[0]
    at = len(header_of(files[first]))
    chosen = reads_byte(first, at)
    rule = relay.inject(flip_in_transit(at), when=lambda r: faults.from_streamer(r) and chosen(r), times=1)
    # The window holds one piece, so the first is handed over before the shard's last is read.
    env = env_for(relay, engine_env, 1) | {"RUNAI_STREAMER_MEMORY_LIMIT": "1"}
    with start_modelstage("serve", uri, "--head-start", 0, *engine_flags(free_port()), env=env) as server:
        result = server.wait(START_TIMEOUT)
    assert (result.code, result.reason, rule.hits) == (4, "content_mismatch", 1), result
    assert ("too late to read them again" in result.stderr, result.named("serving")) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_damage_in_the_buffer_and_in_transit_is_mended(ranks, bucket, relay, engine_env, one_rank, tmp_path):
    private, public = key_pair(tmp_path)
    uri, env, size = (
        bucket.uri("model"),
        env_for(relay, engine_env, ranks),
        models.weight_bytes(models.llama()),
    )
    pushed = modelstage("push", models.llama(), uri, "--sign-key", private, env=bucket.store.env)
    files = read_files(models.llama())
    assert digest(files) in pushed.stdout, pushed
    last, side, port = shard_names(files)[-1], free_port(), free_port()
    with memory_volume() as state:
        both = ["--state-dir", state, "--signed-by", public, "--expect-digest", digest(files)]
        fetch = ["fetch", uri, tmp_path / "model", "--sidecar", "--listen", f"127.0.0.1:{side}", *both]
        with start_modelstage(*fetch, "--head-start", 13 * MIB, env=relay.env) as sidecar:
            sidecar.wait_for_event("head_start_filled")
            piece = max(state.rglob("*.piece"), key=lambda path: path.stat().st_size)
            piece.write_bytes(flipped(piece.read_bytes(), 0))
            in_buffer = reads_byte(shard_names(files)[0], int(piece.name.split("-")[1]))
            at = len(files[last]) - 1
            chosen = reads_byte(last, at)
            relay.requests.clear()
            relay.inject(flip_in_transit(at), when=lambda r: faults.from_streamer(r) and chosen(r), times=1)
            flags = [*both, "--head-start", 0, "-tp", ranks, "--dtype", "float32", *engine_flags(port)]
            with start_modelstage("serve", tmp_path / "model", *flags, env=env) as server:
                wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
                assert one_rank.asked_of(port) == one_rank.tokens
                (found,) = json.loads(http(f"http://127.0.0.1:{side}/status")[1])["integrity"]
                series, events = scrape(port), server.result().named("loaded")
    assert (found["digest"], found["check"], found["verified_bytes"]) == (
        digest(files),
        "digest_list",
        ranks * size,
    )
    assert [(event["signer"], event["unverified_bytes"]) for event in events] == [
        (found["signer"], 0)
    ] * ranks
    # Once for the pod: a sidecar's piece is left to the streamer, and the streamer's to our own client.
    assert [sum(map(damaged, relay.requests)) for damaged in (in_buffer, chosen)] == [1, 2]
    assert series["retries_total/content_mismatch"] == 2
    assert series[f"verified_bytes/weights/{uri}"] == ranks * size


@pytest.mark.slow
def test_a_reload_that_fails_a_check_stops_the_server(bucket, relay, engine_env):
    files, port = sealed(read_files(models.llama())), free_port()
    env = env_for(relay, engine_env, 1) | {"VLLM_SERVER_DEV_MODE": "1"}
    with start_modelstage("serve", bucket.upload(files), *engine_flags(port), env=env) as server:
        server.wait_for_event("serving", START_TIMEOUT)
        wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
        path = shard_names(files)[0]
        at = len(header_of(files[path]))
        relay.inject(flip_in_transit(at), when=reads_byte(path, at))
        with contextlib.suppress(Exception):  # It answers with an error, or not at all.
            ask(port, "/collective_rpc", {"method": "reload_weights"})
        result = server.wait(60)
    assert (result.code, result.reason) == (4, "content_mismatch"), result


@pytest.mark.slow
def test_plain_vllm_serve_keeps_a_demand_in_its_variables(bucket, engine_env, tmp_path):
    files = sealed(read_files(models.llama()))
    assert modelstage("fetch", bucket.upload(files), tmp_path, env=bucket.store.env).code == 0
    env = bucket.store.env | engine_env | {"MODELSTAGE_EXPECT_DIGEST": f"sha256:{'0' * 64}"}
    command = [BIN / "vllm", "serve", tmp_path, "--load-format", "modelstage", *engine_flags(free_port())]
    with Process(command, env=env) as server:
        result = server.wait(START_TIMEOUT)
    assert result.code
    assert "digest_mismatch" in result.stdout + result.stderr
