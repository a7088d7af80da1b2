"""What `serve` does before vLLM has booted. tests/end_to_end has the rest."""

import json
import os
import signal
from pathlib import Path

import pytest

from modelstage import StagedModel
from testbed import faults
from testbed.checkpoints import checkpoint, inside, shard, shard_names, small_files
from testbed.engine import engine_environment
from testbed.process import MODELSTAGE, Process, free_port, modelstage, wait_until
from testbed.procfs import is_gone
from tests.server.serve.launching import launched, loader_options, refused
from tests.support import accounts
from tests.support.pod import scrape, with_read_only

ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["lora_A"])}


@pytest.fixture
def env(bucket):
    return bucket.store.env | engine_environment()


@pytest.fixture
def dest(bucket, env, tmp_path):
    assert modelstage("fetch", bucket.upload(checkpoint(), "org/tiny"), tmp_path / "model", env=env).code == 0
    return tmp_path / "model"


def test_vllm_gets_the_models_name_our_plugin_and_every_other_flag(dest, env):
    theirs = ["--revision", "x", "-tp", "1", "--time", "--log-level=DEBUG", "-cc.mode=0"]
    env |= {"VLLM_PLUGINS": "other", "VLLM_PORT": "tcp://10.0.0.1:80", "MODELSTAGE_PORT": "tcp://10.0.0.1:80"}
    with launched([MODELSTAGE, "serve", dest, "--timeout", 7, *theirs], env) as (
        process,
        arguments,
        variables,
    ):
        assert arguments[:3] == [str(dest), "--load-format=modelstage", "--served-model-name=tiny"]
        assert arguments[6:] == [*theirs, "--shutdown-timeout=5"]
        assert (variables["VLLM_PLUGINS"], loader_options(arguments)["timeout"]) == (
            "other,modelstage",
            "7.0",
        )
        assert "VLLM_PORT" not in variables
        assert process.stop().code == 0
    assert not os.path.exists(variables["MODELSTAGE_STATE_DIR"])


@pytest.mark.parametrize("sig", [signal.SIGTERM, signal.SIGKILL])
def test_vllm_does_not_outlive_the_supervisor(sig, dest, env, tmp_path):
    with launched([MODELSTAGE, "serve", dest, "--state-dir", tmp_path / "state"], env) as (process, _, _):
        pid = process.wait_for_event("vllm_started")["pid"]
        process.stop(sig)
        assert wait_until(lambda: is_gone(pid))


def test_a_killed_vllm_is_reported_and_counted_across_restarts(dest, env, tmp_path):
    port = free_port()
    command = [MODELSTAGE, "serve", dest, "--state-dir", tmp_path / "state", "--listen", f"127.0.0.1:{port}"]
    for earlier in (0, 1):
        with launched([*command, "--termination-log", tmp_path / "why"], env) as (process, _, _):
            metrics = scrape(port)
            assert (metrics["phase/booting"], metrics["errors_total/vllm_failed"]) == (1, earlier)
            os.kill(process.wait_for_event("vllm_started")["pid"], signal.SIGKILL)
            assert process.wait().code == 137
    assert (tmp_path / "why").read_text().startswith("vllm_failed: vLLM exited with code 137 while booting.")


@pytest.mark.parametrize("sig", [signal.SIGTERM, signal.SIGKILL])
def test_a_sidecar_sees_that_its_server_has_ended_and_times_the_restart_alone(sig, bucket, env, tmp_path):
    port, shared = free_port(), ["--state-dir", tmp_path / "state"]
    fetch = ["fetch", bucket.upload(checkpoint()), tmp_path / "model", "--listen", f"127.0.0.1:{port}"]
    serve = [MODELSTAGE, "serve", tmp_path / "model", *shared]
    with Process([MODELSTAGE, *fetch, "--sidecar", *shared], env=env) as sidecar:
        wait_until(lambda: scrape(port).get("phase/staged"), process=sidecar)
        with launched(serve, env) as (server, _, _):
            first = scrape(port)
            server.stop(sig)
        ended = scrape(port)
        assert (first["phase/booting"], ended["phase/booting"], ended["phase/stopped"]) == (1, 0, 1)
        assert scrape(port) == ended  # No clock runs on.
        with launched(serve, env):
            again = scrape(port)
    assert first["phase_duration_seconds/staged"] > 0
    assert (again["phase/booting"], again["phase_duration_seconds/staged"]) == (1, 0)


def test_waiting_for_the_store_is_not_booting(bucket, relay, tmp_path):
    port, env = free_port(), relay.env | engine_environment()
    assert modelstage("fetch", bucket.upload(checkpoint()), tmp_path / "model", env=env).code == 0
    rule = relay.inject(faults.stall())
    with Process(
        [MODELSTAGE, "serve", tmp_path / "model", "--listen", f"127.0.0.1:{port}"], env=env
    ) as server:
        wait_until(lambda: rule.hits, process=server)
        series = scrape(port)
    assert (series["phase/checking"], series["phase_duration_seconds/booting"]) == (1, 0)


@pytest.mark.parametrize("form", ["--port 1 --model {}", "--model={} --port 1", "{0} --port 1 --model {0}"])
def test_the_model_may_be_given_as_a_flag(form, dest, env):
    with launched([MODELSTAGE, "serve", *form.format(dest).split()], env) as (_, arguments, _):
        assert (arguments[0], arguments[6:-1]) == (str(dest), ["--port", "1"])


def test_the_model_may_be_in_the_config_file_but_there_must_be_exactly_one(dest, env, tmp_path):
    (config := tmp_path / "vllm.yaml").write_text(f"model: {dest}\n")
    with launched([MODELSTAGE, "serve", "--config", config], env) as (_, arguments, _):
        assert arguments[0] == str(dest)
    for wrong in ([dest, "--model", "other"], ["--model"], ["--model", "--port", 1], []):
        assert refused(modelstage("serve", *wrong, env=env)) == (2, "bad_setting")


def test_a_default_name_that_is_a_version_is_warned_of(bucket, env):
    command = [MODELSTAGE, "serve", bucket.upload(checkpoint(), "llama/v2")]
    for flags, warnings in (([], 1), (["--served-model-name", "llama"], 0)):
        with launched([*command, *flags], env) as (server, _, _):
            assert len(server.result().named("name_is_a_version")) == warnings


def test_a_mistyped_flag_is_in_the_termination_message_without_its_value(dest, env, tmp_path):
    flags = ["--api-kye", "sk-the-secret", "--max-modle-len=5", "--termination-log", tmp_path / "why"]
    assert modelstage("serve", dest, *flags, env=env, timeout=300).code == 2
    assert (tmp_path / "why").read_text() == (
        "vllm_failed: vLLM exited with code 2 while booting. Its error was: unrecognized arguments: "
        "--api-kye --max-modle-len. Correct the flag. `modelstage serve --help` leads to those of vLLM.\n"
    )


def test_it_waits_for_the_manifest_but_not_forever(bucket, env, tmp_path):
    assert refused(modelstage("serve", tmp_path / "late", "--timeout", 1, env=env)) == (4, "not_staged")
    with Process([MODELSTAGE, "serve", tmp_path / "late"], env=env) as process:
        process.wait_for_event("waiting_for_manifest")
        modelstage("fetch", bucket.upload(checkpoint()), tmp_path / "late", env=env)
        assert process.wait_for_event("vllm_started")


def test_vllm_imports_while_the_model_is_awaited_and_ends_with_a_killed_supervisor(env, tmp_path):
    port = free_port()
    with Process(
        [MODELSTAGE, "serve", tmp_path / "late", "--listen", f"127.0.0.1:{port}"], env=env
    ) as process:
        wait_until(lambda: scrape(port).get("boot_step_duration_seconds/wait"), 120, process=process)
        pid = process.wait_for_event("vllm_importing")["pid"]
        assert "libtorch" in Path(f"/proc/{pid}/maps").read_text()
        assert not process.result().named("vllm_started")
        process.stop(signal.SIGKILL)
        assert wait_until(lambda: is_gone(pid))


def test_weights_are_fetched_ahead_after_the_warm_cache_and_during_the_imports(bucket, env):
    command = [MODELSTAGE, "serve", bucket.upload(checkpoint()), "--warm-cache", bucket.uri("warm")]
    with Process(command, env=env) as process:
        process.wait_for_event("head_start_filled")
        order = ["vllm_importing", "staged", "warm_cache_miss", "head_start"]
        assert [event["event"] for event in process.result().events if event["event"] in order] == order


def test_a_fast_boot_that_crashes_is_followed_by_vllms_own_command_once(dest, env):
    env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    port = free_port()
    with launched([MODELSTAGE, "serve", dest, "--listen", f"127.0.0.1:{port}"], env) as (
        process,
        arguments,
        _,
    ):
        os.kill(process.wait_for_event("vllm_started")["pid"], signal.SIGSEGV)
        pid = wait_until(lambda: process.result().named("vllm_started")[1:], process=process)[0]["pid"]
        command = "\0".join(["-m", "vllm.entrypoints.cli.main", "serve", *arguments, ""])
        wait_until(lambda: Path(f"/proc/{pid}/cmdline").read_text().endswith(command), process=process)
        environ = wait_until(Path(f"/proc/{pid}/environ").read_text, process=process)
        assert "VLLM_WORKER_MULTIPROC_METHOD=spawn" in environ.split("\0")
        assert scrape(port)["boot_fallbacks_total"] == 1
        os.kill(pid, signal.SIGSEGV)
        assert (process.wait().code, len(process.result().named("vllm_started"))) == (139, 2)


@pytest.mark.parametrize("read_only", [False, True])
def test_a_restart_follows_its_model_to_other_objects(read_only, dest, bucket, env, tmp_path):
    def upload_snapshot(commit):
        bucket.clear()
        files = inside(f"snapshots/{commit}", checkpoint()) | {"refs/main": commit.encode()}
        return bucket.upload(files, "org/tiny")

    assert modelstage("fetch", upload_snapshot("aaa"), dest, env=env).code == 0
    old = StagedModel.open(dest).revision
    upload_snapshot("bbb")
    command = [MODELSTAGE, "serve", dest, "--state-dir", tmp_path / "state"]
    with launched(with_read_only(dest, command) if read_only else command, env) as (_, arguments, _):
        assert arguments[0] == str(tmp_path / "state" / "model" if read_only else dest)
        assert loader_options(arguments)["expect_revision"] == old
        assert all("/bbb/" in shard.key for shard in StagedModel.open(arguments[0]).manifest.shards.values())


def test_a_restart_never_takes_another_model(dest, bucket, env):
    old = StagedModel.open(dest).revision
    bucket.upload(checkpoint(seed=1), "org/tiny")
    assert refused(modelstage("serve", dest, "--expect-revision", old, env=env)) == (4, "revision_mismatch")
    assert refused(modelstage("serve", dest, env=env)) == (4, "source_changed")
    assert StagedModel.open(dest).revision == old


def test_a_server_that_may_only_read_objects_starts(minio, dest, bucket, env):
    statement = {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": [f"arn:aws:s3:::{bucket.name}/*"]}
    env |= accounts.create_user(minio, {"Version": "2012-10-17", "Statement": [statement]}).env
    with launched([MODELSTAGE, "serve", dest], env) as (_, arguments, _):
        assert arguments[0] == str(dest)
    bucket.upload(checkpoint(seed=1), "org/tiny")
    assert refused(modelstage("serve", dest, env=env)) == (4, "source_changed")


def test_what_cannot_work_is_refused_before_vllm_boots(minio, dest, bucket, env):
    def serve(*arguments, **variables):
        return refused(modelstage("serve", *arguments, env=env | variables))

    adapter = bucket.upload(ADAPTER, "adapter")
    parts = {f"model-rank-{rank}-part-0.safetensors": shard(["w"]) for rank in (0, 1)}
    assert serve(dest, AWS_SECRET_ACCESS_KEY="not-the-secret") == (3, "credentials_rejected")
    assert serve(dest, "--load-format", "runai_streamer") == (2, "bad_setting")
    assert serve(dest, "--boot", "forkserver") == (2, "bad_setting")
    assert serve(dest, VLLM_WORKER_MULTIPROC_METHOD="forkserver") == (2, "bad_setting")
    assert serve("--port", 1, dest) == (2, "bad_setting")
    assert serve(dest, RUNAI_STREAMER_MEMORY_LIMIT="1Gi") == (2, "bad_setting")
    assert serve(dest, "--model-loader-extra-config", "{concurrency: 4}") == (2, "bad_setting")
    assert serve(adapter) == (4, "wrong_kind")
    assert serve(bucket.upload(small_files() | parts, "parts"), "-tp", 4) == (4, "rank_mismatch")
    (dest / "config.json").write_text("{}")
    assert serve(dest) == (4, "stage_damaged")


def test_companions_are_staged_and_checked_before_vllm_boots(dest, bucket, env):
    adapter, draft = bucket.upload(ADAPTER, "adapter"), checkpoint(seed=2)
    flags = ["--lora-modules", f"a={adapter}", "--tokenizer", bucket.upload(draft, "draft")]
    flags += ["--speculative-config", json.dumps({"model": bucket.uri("draft")})]
    with launched([MODELSTAGE, "serve", dest, *flags], env) as (_, arguments, _):
        given = dict(zip(arguments[4:-1:2], arguments[5:-1:2], strict=True))
    paths = [
        given["--tokenizer"],
        json.loads(given["--lora-modules"])["path"],
        json.loads(given["--speculative-config"])["model"],
    ]
    assert [StagedModel.open(path).manifest.kind for path in paths] == ["tokenizer", "adapter", "model"]

    wrong = modelstage("serve", dest, "--lora-modules", f"a={bucket.uri('draft')}", env=env)
    assert refused(wrong) == (4, "wrong_kind")
    bucket.delete(f"draft/{shard_names(draft)[0]}")
    assert refused(modelstage("serve", dest, *flags, env=env)) == (4, "shard_missing")


def test_a_state_directory_that_cannot_be_written_is_replaced(dest, env):
    with launched([MODELSTAGE, "serve", dest, "--state-dir", "/dev/null/state"], env) as (
        process,
        _,
        variables,
    ):
        assert process.result().named("state_dir_unwritable")
        assert os.path.exists(f"{variables['MODELSTAGE_STATE_DIR']}/server.progress.json")


def test_distributed_keeps_its_setting_and_head_start(dest, env):
    setting = "--model-loader-extra-config.distributed=true"
    with launched([MODELSTAGE, "serve", dest, setting], env) as (process, arguments, _):
        assert process.wait_for_event("head_start")["budget_bytes"]
    assert {"--model-loader-extra-config.modelstage", setting} < {*arguments}
