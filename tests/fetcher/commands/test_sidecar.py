"""`modelstage fetch --sidecar`: its routes, its end, and its restart."""

import json
import os
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from modelstage import StagedModel, stage
from modelstage.status.records import record_path
from testbed import faults
from testbed.checkpoints import checkpoint
from testbed.process import (
    MODELSTAGE,
    Process,
    free_port,
    http,
    modelstage,
    start_modelstage,
    wait_for_http,
    wait_until,
)
from tests.fetcher.outcomes import on_disk, staged_form
from tests.support import clients


@pytest.fixture
def url():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def sidecar(uri, relay, dest, url):
    def start(*flags, src=uri):
        listen = url.removeprefix("http://")
        return start_modelstage("fetch", src, dest, "--sidecar", "--listen", listen, *flags, env=relay.env)

    return start


def status(url):
    return json.loads(http(f"{url}/status")[1])


def metrics(url):
    families = text_string_to_metric_families(http(f"{url}/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_routes_answer_while_the_store_is_down_and_turn_ready_after(store, sidecar, url, uri, relay, dest):
    relay.down()
    with sidecar() as process:
        wait_for_http(f"{url}/healthz", process=process)
        wait_until(lambda: status(url)["last_error"], process=process)
        assert http(f"{url}/readyz")[0] == 503
        assert (status(url)["phase"], status(url)["last_error"]["reason"]) == ("listing", "store_unreachable")
        assert metrics(url)["modelstage_staged",] == 0
        assert metrics(url)["modelstage_retries_total", "store_unreachable"] >= 1

        relay.up()
        wait_for_http(f"{url}/readyz", process=process)
        assert status(url)["models"] == [{"source": uri, "revision": StagedModel.open(dest).revision}]
        assert metrics(url)["modelstage_staged",] == 1
        assert metrics(url)["modelstage_fetch_bytes_total",] == relay.bytes_sent(faults.reads())
        assert http(f"{url}/status", body={})[0] == 405
        assert process.stop().code == 0


def test_sigterm_gives_0_during_a_read_that_never_ends(sidecar, relay, dest):
    rule = relay.inject(faults.stall(), when=faults.reads("/config.json"))
    with sidecar("--timeout", 600) as process:
        wait_until(lambda: rule.hits, process=process)
        result = process.stop()
    assert (result.code, result.reason, rule.hits) == (0, None, 1)
    assert not (dest / "modelstage.json").exists()


def test_a_restart_adopts_the_directory_without_asking_the_store(sidecar, url, uri, bucket, relay, dest):
    first = stage(uri, dest)
    bucket.upload(checkpoint(seed=1))
    relay.requests.clear()
    with sidecar() as process:
        wait_for_http(f"{url}/readyz", process=process)
        assert process.wait_for_event("adopted")["revision"] == first.revision
    assert relay.requests == []
    assert StagedModel.open(dest) == first


@pytest.mark.parametrize("change", ["damage", "source", "selection", "store"])
def test_a_restart_adopts_nothing_else(sidecar, url, uri, files, bucket, relay, dest, change):
    earlier = {
        "selection": {"exclude": ["generation_config.json"]},
        "store": {"endpoint_url": bucket.store.env["AWS_ENDPOINT_URL"]},
    }
    stage(uri, dest, **earlier.get(change, {}))
    if change == "damage":
        (dest / "config.json").write_bytes(b"{}")
    src = bucket.upload(files, "other") if change == "source" else uri
    with sidecar(src=src) as process:
        wait_for_http(f"{url}/readyz", process=process)
    assert not process.result().named("adopted")
    assert StagedModel.open(dest).manifest.source == src
    assert StagedModel.open(dest).manifest.connection.endpoint == relay.env["AWS_ENDPOINT_URL"]
    assert on_disk(dest) == staged_form(files)


def test_a_final_failure_ends_it_with_a_termination_message(sidecar, uri, tmp_path):
    with sidecar("--termination-log", tmp_path / "note", src=f"{uri}-v2") as process:
        result = process.wait()
    assert (result.code, result.reason) == (4, "model_not_found")
    assert (tmp_path / "note").read_text() == f"model_not_found: {result.named('failed')[0]['message']}\n"


def test_a_port_in_use_is_named(dest):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = modelstage("fetch", "s3://bucket/model", dest, "--sidecar", "--listen", address)
    assert (result.code, result.reason) == (2, "bad_setting")
    assert address in result.named("failed")[0]["message"]


@pytest.mark.parametrize("file_limit", [64, 1024])
def test_no_client_can_silence_the_routes_or_write_to_the_log(file_limit, uri, relay, dest):
    port = free_port()
    command = [MODELSTAGE, "fetch", uri, dest, "--sidecar", "--listen", f"127.0.0.1:{port}"]
    with Process(clients.with_file_limit(file_limit, command), env=relay.env) as process:
        wait_for_http(f"http://127.0.0.1:{port}/readyz", process=process)
        clients.send_malformed_requests(port)
        with clients.half_sent_requests(port, 1100):
            for route in ("healthz", "readyz", "status", "metrics"):
                assert http(f"http://127.0.0.1:{port}/{route}", timeout=20)[0] == 200
            result = process.stop()
    assert (result.code, len(result.events)) == (0, len(result.stderr.splitlines())), result
    assert clients.TOKEN not in result.stderr


def test_it_starts_and_answers_beside_damaged_records(sidecar, url, tmp_path):
    (state := tmp_path / "state").mkdir()
    os.mkfifo(record_path(state, "fetcher"))
    load = {"rank": "0", "local_ranks": 1, "loaded_bytes": 10**400, "seconds": 1}
    record_path(state, "rank-0").write_text(json.dumps({"load": load}))
    with sidecar("--state-dir", state) as process:
        wait_for_http(f"{url}/readyz", process=process)
        assert (status(url)["ranks"], metrics(url)["modelstage_staged",]) == ({}, 1)
