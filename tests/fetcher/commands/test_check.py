"""`modelstage check`: the same verdicts as `fetch`, as a report, with nothing written."""

import asyncio
import json

import pytest

from modelstage import stage
from modelstage.commands.check import STEPS, check
from testbed import faults
from testbed.checkpoints import INDEX, read_files, shard, shard_names, small_files
from testbed.process import modelstage
from testbed.tls import Authority

SHARD = "model-00002-of-00003.safetensors"


def report_of(uri, **options):
    return asyncio.run(check(uri, options))


def results(report):
    return {step["step"]: step["result"] for step in json.loads(report)["steps"]}


def ignore_range_of_one_shard(bucket, relay):
    """Of several shards that fail together, the message names whichever is answered first."""
    relay.inject(faults.ignore_range(bucket.store), when=faults.reads(SHARD))


def test_a_sound_model_is_read_by_both_clients_and_described(uri, files, bucket, relay, home, tmp_path):
    relay.use_tls(Authority(tmp_path).issue())
    bucket.put("model/logo.png", b"x")
    (empty := tmp_path / "empty").mkdir()

    result = modelstage("check", uri, "--json", env=relay.env | {"TMPDIR": empty}, cwd=empty, timeout=120)

    assert result.code == 0, result
    assert results(result.stdout) == dict.fromkeys(STEPS, "ok")
    assert any(map(faults.from_streamer, relay.requests))
    assert {request.method for request in relay.requests} <= {"GET", "HEAD"}
    assert read_files(empty) == read_files(home) == {}
    staged = stage(uri, tmp_path / "dest", endpoint_url=bucket.store.endpoint)
    assert json.loads(result.stdout)["model"] == {
        "kind": "model",
        "revision": staged.revision,
        "digest": None,
        "weight_bytes": 12 * 1024,
        "tensors": 12,
        "bytes_by_dtype": {"F32": 12 * 1024},
        "largest_tensor": {"name": "model.layers.0.mlp.up_proj.weight", "bytes": 1024},
        "streamed": {path: len(files[path]) for path in shard_names(files)},
        "staged": {path: len(files[path]) for path in (*small_files(), INDEX)},
        "skipped": {"logo.png": "picture"},
    }


def test_the_text_report_shows_what_passed_the_model_and_the_remedy(uri, bucket, relay):
    bucket.upload({"tokenizer.json": b"", "logo.png": b"x"})
    result = modelstage("check", uri, env=relay.env)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.code == 4
    assert {
        "skipped tls plain HTTP",
        "ok credentials from env",
        "ok headers 3 shards, 12 tensors",
        "failed files json_invalid",
        "not run streamer",
        "Weights 12.0 KiB in 12 tensors (F32 12.0 KiB)",
        "logo.png (picture)",
    } <= set(lines)
    assert lines[-1].startswith("To fix: Save it as valid JSON")


@pytest.mark.parametrize(
    ("step", "slug", "spoil"),
    [
        ("connection", "store_unreachable", lambda bucket, relay: relay.down()),
        ("credentials", "credentials_rejected", lambda _, relay: relay.inject(faults.answer(401))),
        ("listing", "access_denied", lambda _, relay: relay.inject(faults.error(403, "AccessDenied"))),
        ("layout", "model_not_found", lambda bucket, _: bucket.clear()),
        ("headers", "shard_missing", lambda bucket, _: bucket.delete(f"model/{SHARD}")),
        ("headers", "range_ignored", ignore_range_of_one_shard),
        ("files", "json_invalid", lambda bucket, _: bucket.put("model/config.json", b"{")),
        ("files", "shard_corrupt", lambda bucket, _: bucket.put("model/d/m.safetensors", shard("a")[:-1])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_first_failure_is_fetchs_and_sits_at_its_step(uri, bucket, relay, refused, step, slug, spoil):
    spoil(bucket, relay)
    timeout = 0.01 if step == "connection" else 60
    report = report_of(uri, timeout=timeout)
    found, at = list(results(report.as_json()).values()), STEPS.index(step)
    assert set(found[:at]) <= {"ok", "skipped"}
    assert found[at:] == ["failed"] + ["not run"] * (len(STEPS) - at - 1)
    assert report.error.reason.slug == slug
    assert refused(slug, uri, timeout=timeout).startswith(report.error.problem.partition(" Gave up")[0])


def test_failures_before_the_first_answer_sit_at_their_steps(uri, relay, tmp_path, setenv):
    assert results(report_of(uri, region="no such").as_json())["settings"] == "failed"
    relay.use_tls(Authority(tmp_path).issue())
    assert results(report_of(uri, endpoint_url=relay.endpoint).as_json())["tls"] == "failed"
    setenv({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""})
    found = results(report_of(uri).as_json())
    assert (found["connection"], found["credentials"]) == ("not run", "failed")


def test_a_store_that_only_the_streamer_cannot_read_fails_under_a_deadline(uri, relay):
    relay.inject(faults.stall(), when=faults.from_streamer)
    result = modelstage("check", uri, "--json", "--timeout", 3, env=relay.env, timeout=120)
    found = results(result.stdout)
    assert (result.code, found["ranged read"], found["streamer"]) == (5, "ok", "failed"), result


def test_other_bytes_for_the_streamer_are_noticed(uri, relay):
    relay.inject(faults.response_body(lambda body: bytes(len(body))), when=faults.from_streamer)
    assert "read other bytes" in report_of(uri).error.problem


def test_an_adapter_passes_with_nothing_to_stream(uri, bucket):
    report = report_of(
        bucket.upload({"adapter_config.json": b"{}", "adapter_model.safetensors": shard("a")}, "a")
    )
    assert (report.error, report.model.kind) == (None, "adapter")
    assert results(report.as_json())["streamer"] == "skipped"
