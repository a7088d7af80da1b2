"""`push hf://`, from a Hub on loopback and once from the real one."""

import os
import time

import pytest

from testbed.hub import TOKEN, Hub
from testbed.process import free_port, modelstage
from tests.fetcher.publishing.models import (
    DOCUMENTS,
    FIRST,
    LARGE,
    LIST,
    UNNEEDED,
    assert_published,
    digest_for,
    flipped,
    in_bucket,
    large_model,
    printed_digest,
    small_model,
    unfinished_uploads,
    written,
)

slow = pytest.mark.slow


@pytest.fixture
def hub():
    with Hub() as hub:
        yield hub


def is_last_part(request, path):
    """The read of its end. Those that the planner makes stop short of it, for the files used here."""
    return path in request.path and request.range and request.range[1] == len(large_model()[path]) - 1


def test_one_commit_is_copied_without_the_disk_and_only_the_hub_sees_the_token(hub, bucket, push, home):
    files = large_model() | {"1_Pooling/config.json": b"{}"}
    commit = hub.commit("org/name", files | DOCUMENTS | UNNEEDED, gated=True)

    def move_main(_, answer):
        hub.commit("org/name", small_model(seed=1))
        return answer

    hub.edit = move_main
    result = push("hf://org/name", env=hub.env | {"HF_TOKEN": TOKEN, "TMPDIR": home})
    assert printed_digest(result) == digest_for(files)
    assert result.named("pinned")[0]["source"] == f"hf://org/name@{commit}"
    assert_published(bucket, files, DOCUMENTS)
    assert {request.headers["Authorization"] for request in hub.cdn_requests} == {None}
    assert not any(path in request.path for path in UNNEEDED for request in hub.requests)
    assert sum(LARGE in request.path for request in hub.requests) == 1
    assert sum(path.stat().st_size for path in home.rglob("*") if path.is_file()) < 10_000


@slow
def test_a_rerun_downloads_only_the_weights_that_are_missing(hub, bucket, relay, push):
    hub.commit("org/name", small_model(seed=1))
    hub.commit("org/name", large_model(), "refs/pr/1")
    bucket.upload({LARGE: large_model()[LARGE]})
    assert printed_digest(push("hf://org/name@refs/pr/1", env=hub.env)) == digest_for(large_model())
    assert LARGE not in written(relay)
    assert [request.range[0] for request in hub.cdn_requests if LARGE in request.path] == [0]

    bucket.put(f"model/{LARGE}", flipped(large_model()[LARGE]))
    assert push("hf://org/name@refs%2Fpr%2F1", env=hub.env).reason == "destination_conflict"


@pytest.mark.parametrize(
    "path", [LARGE, pytest.param(FIRST, marks=slow), pytest.param("LICENSE", marks=slow)]
)
def test_bytes_that_fail_the_hubs_digest_never_become_an_object(path, hub, bucket, push):
    hub.commit("org/name", large_model())
    hub.edit = lambda r, answer: (
        (*answer[:2], flipped(answer[2])) if answer[2] and is_last_part(r, path) else answer
    )
    result = push("hf://org/name", env=hub.env)
    [failure] = result.named("failed")
    assert (result.code, failure["reason"], failure["uri"]) == (
        4,
        "content_mismatch",
        f"hf://org/name/{path}",
    )
    assert not in_bucket(bucket).keys() & {path, LIST, "config.json"}
    assert unfinished_uploads(bucket) == []


@slow
def test_a_cut_body_an_expired_address_throttling_silence_and_one_flip_are_survived(hub, bucket, push):
    hub.commit("org/name", large_model())
    mishaps = [
        lambda status, headers, body: (403, {}, b"expired"),
        lambda status, headers, body: (429, {}, b""),
        lambda *answer: time.sleep(4) or answer,
        lambda status, headers, body: (status, headers | {"Content-Length": str(len(body))}, body[:100_000]),
        lambda status, headers, body: (status, headers, flipped(body)),
    ]
    hub.edit = lambda r, answer: mishaps.pop(0)(*answer) if mishaps and is_last_part(r, LARGE) else answer
    result = push("hf://org/name", "--timeout", "12", env=hub.env)
    assert (result.code, mishaps, len(result.named("reading_again"))) == (0, [], 1), result
    assert "for-an-hour" not in result.stderr
    assert_published(bucket, large_model())


@pytest.mark.parametrize(
    ("source", "env", "expected"),
    [
        ("org/gated", {}, (3, "repository_gated")),
        ("org/missing", {}, (4, "model_not_found")),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("org/gated", {"HF_TOKEN": "hf_anotherToken"}, (3, "repository_gated")),
                ("org/gated@v9", {}, (4, "model_not_found")),
                ("org/pickled", {}, (4, "safetensors_required")),
                ("org/empty", {}, (4, "model_not_found")),
                ("org/a--b", {}, (2, "bad_source")),
                ("datasets/org/name", {}, (2, "bad_source")),
                ("org/gated", {"HF_HUB_OFFLINE": "1"}, (2, "bad_setting")),
            ]
        ),
    ],
)
def test_a_repository_that_cannot_be_read_is_named(source, env, expected, hub, relay, push):
    hub.commit("org/gated", small_model(), gated=True)
    hub.commit("org/pickled", {"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    hub.commit("org/empty", {})
    result = push(f"hf://{source}", env=hub.env | env)
    assert (result.code, result.reason, written(relay)) == (*expected, []), result


@slow
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((200, {}, b"<html>Log in</html>"), (3, "store_refused")),
        ((200, {}, b"{}"), (3, "store_refused")),
        (
            (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""),
            (3, "credentials_rejected"),
        ),
        ((403, {"X-Error-Message": f"{TOKEN} may not"}, b""), (3, "access_denied")),
        ((503, {}, b""), (5, "store_unavailable")),
        (None, (5, "store_unreachable")),
    ],
)
def test_a_hub_that_does_not_work_is_named(answer, expected, hub, push):
    hub.edit = lambda *_: answer
    env = (
        hub.env | {"HF_TOKEN": TOKEN} | ({} if answer else {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    )
    result = push("hf://org/name", "--timeout", "2", env=env)
    assert (result.code, result.reason, TOKEN in result.stderr) == (*expected, False), result


@slow
def test_without_the_extra_the_user_is_told_to_install_it(hub, push, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['huggingface_hub'] = None")
    env = hub.env | {"PYTHONPATH": tmp_path}
    result = push("hf://org/name", env=env)
    assert (result.code, "modelstage[hub]" in result.stderr) == (2, True), result
    assert push(small_model(), env=env).code == 0


@slow
def test_a_real_repository_is_published_and_can_be_staged(bucket, dest):
    uri, env = bucket.uri("model"), bucket.store.env
    online = env | {"no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))}
    result = modelstage("push", "hf://sentence-transformers/all-MiniLM-L6-v2", uri, env=online, timeout=600)
    assert modelstage("fetch", uri, dest, "--expect-digest", printed_digest(result), env=env).code == 0
    assert {"model/README.md", "model/1_Pooling/config.json", "model/model.safetensors"} <= {*bucket.keys()}
