"""What is settled about adapters before vLLM boots."""

import json
import os

import pytest

from modelstage import ModelstageError, Reason, stage
from modelstage.options import Options
from modelstage_vllm import engine_args
from modelstage_vllm.adapters.settings import MIDDLEWARE, WORKER_EXTENSION, AdapterSettings
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.serve.adapters import check_adapter_flags
from testbed import faults, models
from testbed.checkpoints import read_files, write_files
from testbed.engine import engine_environment
from testbed.evidence import digest, sealed
from testbed.process import MODELSTAGE, modelstage
from testbed.signatures import key_pair
from tests.fetcher.outcomes import logged
from tests.server.serve.launching import launched, refused

OTHER_MODELS = models.lora({"model.layers.0.self_attn.o_proj": (64, 64)})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return stage(models.llama_weights(models.TINY), tmp_path_factory.mktemp("base")).path


@pytest.fixture
def env(relay, tmp_path):
    return relay.env | engine_environment() | {"MODELSTAGE_CACHE_DIR": tmp_path / "cache"}


@pytest.mark.parametrize(
    ("line", "variable", "said"),
    [
        ("--no-enable-lora", None, "--no-enable-lora"),
        ("--grpc", None, "gRPC"),
        ("", "VLLM_USE_RUST_FRONTEND", "Rust"),
        ("-asc 2", None, "several API servers"),
        ("-dp 2 -dpn 0", None, "servers of their own"),
        ("-dp 2 -dpm", None, "servers of their own"),
        ("-tp 2 --nnodes 2", None, "other nodes"),
        ("--headless", None, "other nodes"),
        ("-dp 2 -dpl 1", None, "other nodes"),
        ("--distributed-executor-backend ray", None, "other nodes"),
        ("", "VLLM_SKIP_MODEL_NAME_VALIDATION", "every name the base model"),
    ],
)
def test_what_cannot_work_is_refused_but_only_with_adapters(line, variable, said, setenv):
    setenv({variable: "1"} if variable else {})
    check_adapter_flags(Flags(line.split()), Options())
    with pytest.raises(ModelstageError, match=f"^bad_setting: --adapters cannot work .*{said}"):
        check_adapter_flags(Flags(line.split()), Options(adapters="s3://models/adapters"))


def test_a_source_that_cannot_work_fails_the_start(base, bucket, env, tmp_path):
    def serve(model, source, *flags):
        return refused(modelstage("serve", model, "--adapters", source, *flags, env=env))

    # These two do not wait for a model.
    assert serve(tmp_path / "later", "gs://models/adapters") == (2, "bad_source")
    assert serve(tmp_path / "later", tmp_path, "--headless") == (2, "bad_setting")
    assert serve(base, tmp_path / "unmounted") == (2, "bad_source")
    assert serve(base, bucket.upload(models.lora(), "adapters/sql")) == (2, "bad_source")
    assert serve(base, "s3://no-such-bucket/adapters") == (3, "bucket_not_found")
    assert serve(base, tmp_path) == (2, "destination_conflict")


def test_vllm_is_set_up_with_the_models_signers_but_not_its_pins(bucket, env, setenv, tmp_path):
    key, public = key_pair(tmp_path)
    files = read_files(models.llama_weights(models.TINY))
    ours = ["--signed-by", public, "--expect-digest", digest(files), "--exclude", "*.md"]
    theirs = ["-dp", "2", "--max-lora-r", "64", "--middleware", "their.Own", "--worker-ext", "their.Worker"]
    theirs += ["--dtype", "half", "--enable-tower-connector-lora"]
    env |= {"MODELSTAGE_ADAPTERS": bucket.uri("adapters/"), "MODELSTAGE_ADAPTERS_SIZE": "1Gi"}
    command = [MODELSTAGE, "serve", bucket.upload(sealed(files, key)), *ours, *theirs]
    with launched(command, env) as (process, arguments, variables):
        setenv(variables)
        settings, flags = AdapterSettings.received(), Flags(arguments[1:])
        assert process.result().named("adapters_empty")
        assert process.stop().code == 0
    assert (str(settings.source), settings.size, settings.max_rank) == (bucket.uri("adapters"), 1 << 30, 64)
    assert [demand.digest for demand in settings.policy.demands] == [None]
    assert public.read_text().strip() in settings.policy.demands[0].trusted
    assert (flags.has("enable-lora"), flags.count("api-server-count", 0)) == (True, 1)
    assert (flags.value("worker-extension-cls"), settings.worker_extension) == (
        WORKER_EXTENSION,
        "their.Worker",
    )
    assert next(argument for argument in arguments if "--middleware" in argument).endswith(MIDDLEWARE)
    assert "their.Own" in arguments
    given = {name: value for name, value in settings.arguments.items() if value}
    assert given == {"dtype": "half", "enable_tower_connector_lora": True}
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" not in variables
    assert settings.folder.startswith(str(tmp_path / "cache"))
    assert not os.path.exists(settings.folder)


def test_an_outage_does_not_keep_the_model_from_starting_and_a_killed_servers_files_go(
    base, bucket, relay, env, tmp_path
):
    left = write_files(models.lora(), tmp_path / "cache/adapters/server-killed/1-sql")
    relay.inject(faults.error(503))
    command = [MODELSTAGE, "serve", base, "--adapters", bucket.uri("adapters"), "--timeout", 1]
    with launched(command, env) as (process, _, _):
        assert process.result().named("adapters_unlisted")[0]["reason"] == "store_unavailable"
        assert not left.parent.exists()


def test_a_named_adapter_that_cannot_fit_fails_the_start_by_its_name(base, bucket, env, tmp_path):
    other, wide = bucket.upload(OTHER_MODELS, "other"), write_files(models.lora(rank=32), tmp_path / "wide")
    for flags in (
        ["--lora-modules", f"good={bucket.upload(models.lora(), 'good')}", f"image={other}"],
        ["--lora-modules", json.dumps({"name": "image", "path": str(wide)})],
        ["--default-mm-loras", json.dumps({"image": other})],
    ):
        result = modelstage("serve", base, "--enable-lora", *flags, env=env)
        assert refused(result) == (4, "adapter_incompatible")
        assert "The adapter 'image'" in result.named("failed")[0]["message"]
    with launched([MODELSTAGE, "serve", base, "--lora-modules", f"a={wide}", "--max-lora-rank=32"], env):
        pass


def test_engine_args_refuses_the_same_but_not_a_rank_that_the_caller_may_yet_allow(base, tmp_path, caplog):
    other, wide = write_files(OTHER_MODELS, tmp_path / "a"), write_files(models.lora(rank=32), tmp_path / "b")
    for wrong in (
        {"lora_modules": {"image": other}},
        {"default_mm_loras": {"image": other.as_uri()}},
        {"lora_modules": {"image": wide}, "max_lora_rank": 16},
    ):
        with pytest.raises(ModelstageError, match="The adapter 'image'") as caught:
            engine_args(base, **wrong)
        assert caught.value.reason is Reason.ADAPTER_INCOMPATIBLE
    assert not logged(caplog, "adapter_rank_high")
    assert engine_args(base, lora_modules={"a": wide, "b": "org/on-the-hub"})["enable_lora"]
    assert len(logged(caplog, "adapter_rank_high")) == 1
