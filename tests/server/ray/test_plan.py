"""What the builders decide and what a node makes of it. Ray is not started."""

import asyncio
import hashlib
import json
import pickle
import shutil
import sys

import msgspec
import pytest

from modelstage import ModelstageError, StagedModel, stage
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage_vllm.ray.nodes import PinnedModel
from modelstage_vllm.ray.plan import make_plan
from testbed.checkpoints import checkpoint, read_files, shard_names, small_files, write_files
from testbed.evidence import digest, sealed
from testbed.process import run
from testbed.signatures import authority, key_pair, reference_sign


@pytest.fixture
def uri(bucket, relay, setenv):
    setenv(relay.env)
    return bucket.upload(checkpoint())


@pytest.fixture
def keys(tmp_path):
    return key_pair(tmp_path / "keys")


@pytest.fixture
def signed(uri, bucket, keys):
    return bucket.upload(sealed(checkpoint(), keys[0]))


def demands_for_the_loader(plan):
    ours = plan.engine_kwargs["model_loader_extra_config"]["modelstage"]
    return msgspec.json.decode(ours.get("policy", "{}"), type=Policy).demands


def on_a_new_node(plan):
    """Stage from the pins alone, as they arrive through Ray."""
    for pin in pickle.loads(pickle.dumps(plan.pins)):
        shutil.rmtree(pin.path)
        asyncio.run(pin.stage())


def refusal(function, *args):
    with pytest.raises(ModelstageError) as caught:
        function(*args)
    return str(caught.value)


def test_importing_the_package_does_not_import_ray():
    code = "import sys, modelstage_vllm; print('ray' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout == "False\n"


def test_a_staging_task_imports_no_ml_stack():
    code = "import sys, modelstage_vllm.ray.nodes; print({'torch', 'vllm', 'ray.serve'} & set(sys.modules))"
    assert run([sys.executable, "-c", code]).stdout == "set()\n"


def test_a_node_stages_the_same_model_draft_and_tokenizer(uri, bucket, monkeypatch, home):
    bucket.put("model/notes.json", b"{}")
    given = {
        "tokenizer": bucket.upload(small_files(), "tokenizer"),
        "speculative_config": {"model": bucket.upload(checkpoint(shards=1), "draft")},
        "exclude": "notes.json",
        "cache_dir": home / "elsewhere",
    }
    plan = make_plan(uri, given, None)
    before = read_files(home / "elsewhere")
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.store.endpoint)  # Not the relay, which the builder used.

    on_a_new_node(plan)

    arguments = plan.engine_kwargs
    paths = {plan.model_source, arguments["tokenizer"], arguments["speculative_config"]["model"]}
    assert {str(pin.path) for pin in plan.pins} == paths
    assert len(paths) == 3
    assert read_files(home / "elsewhere") == before
    assert not {"exclude", "cache_dir", "model", "served_model_name"} & arguments.keys()


def test_a_plan_holds_no_credentials(uri, bucket):
    travels = pickle.dumps(make_plan(uri, {}, None))
    assert bucket.name.encode() in travels
    for secret in bucket.store.credentials.env.values():
        assert secret.encode() not in travels


def test_a_plan_and_a_staged_model_pickle_beside_a_module_that_imports_lazily(uri, monkeypatch):
    """Pickle asks every loaded module for a bare name, and transformers' modules import when asked."""
    from ray import cloudpickle

    def lazily(name):
        raise ModuleNotFoundError("No module named 'torchvision'")

    plan = make_plan(uri, {}, None)
    travels = (plan, StagedModel.open(plan.model_source))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "__getattr__", lazily, raising=False)  # Loaded before msgspec, so asked first.
        pickles = [pickle.dumps(travels), cloudpickle.dumps(travels)]
    assert [pickle.loads(data) for data in pickles] == [travels, travels]


def test_a_node_that_has_the_revision_does_not_ask_the_store(uri, relay):
    (pin,) = make_plan(uri, {}, None).pins
    asked = len(relay.requests)
    asyncio.run(pin.stage())
    assert len(relay.requests) == asked


def test_an_earlier_jobs_connection_is_replaced(uri, bucket):
    (pin,) = make_plan(uri, {}, None).pins
    stage(uri, pin.path, endpoint_url=bucket.store.endpoint)
    assert StagedModel.open(pin.path).manifest.connection != pin.request.connection
    asyncio.run(pin.stage())
    assert StagedModel.open(pin.path).manifest.connection == pin.request.connection


def test_a_late_node_refuses_a_model_that_has_changed(uri, bucket):
    plan = make_plan(uri, {}, None)
    bucket.upload(checkpoint(seed=1))
    message = refusal(on_a_new_node, plan)
    assert message.startswith("revision_mismatch")
    assert "since this application or job began" in message


def test_a_fetchers_directory_is_checked_and_never_written(uri, bucket, tmp_path):
    stage(uri, tmp_path)
    (pin,) = make_plan(str(tmp_path), {}, None).pins
    asyncio.run(pin.stage())

    bucket.upload(checkpoint(seed=1))
    newer = stage(uri, tmp_path)
    bucket.upload(checkpoint())
    assert refusal(asyncio.run, pin.stage()).startswith("revision_mismatch")
    assert StagedModel.open(tmp_path).revision == newer.revision
    assert refusal(on_a_new_node, make_plan(str(tmp_path), {}, None)).startswith("not_staged")


def test_a_broken_model_is_refused_by_the_builder(uri, bucket):
    bucket.delete(f"model/{shard_names(checkpoint())[1]}")
    assert refusal(make_plan, uri, {}, None).startswith("shard_missing")


@pytest.mark.parametrize(
    ("source", "arguments", "reason"),
    [
        ("org/on-the-hub", {}, "bad_source"),
        (None, {}, "bad_source"),
        ("URI", {"model": "other"}, "bad_setting"),
        ("URI", {"served_model_name": "other"}, "bad_setting"),
        ("URI", {"lora_modules": {"a": "s3://models/a"}}, "bad_setting"),
        ("URI", {"load_format": "runai_streamer"}, "bad_setting"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(uri, relay, source, arguments, reason):
    assert refusal(make_plan, uri if source == "URI" else source, arguments, None).startswith(reason)
    assert not relay.requests


def test_a_key_in_the_runtime_env_is_refused_and_not_repeated(uri):
    message = refusal(make_plan, uri, {}, {"env_vars": {"AWS_SECRET_ACCESS_KEY": "not-for-logs"}})
    assert "runtime_env has AWS_SECRET_ACCESS_KEY" in message
    assert "not-for-logs" not in message


def test_our_plugin_joins_a_list_of_allowed_plugins(uri, monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    assert make_plan(uri, {}, None).runtime_env is None
    given = {"pip": ["x"], "env_vars": {"A": "1", "VLLM_PLUGINS": "theirs"}}
    expected = {"pip": ["x"], "env_vars": {"A": "1", "VLLM_PLUGINS": "theirs,modelstage"}}
    assert make_plan(uri, {}, given).runtime_env == expected
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert make_plan(uri, {}, None).runtime_env == {"env_vars": {"VLLM_PLUGINS": "modelstage"}}


def test_a_folder_that_every_node_has_is_staged_on_each_and_pinned(tmp_path):
    source = write_files(checkpoint(), tmp_path / "tiny")
    plan = make_plan(str(source), {}, None)
    on_a_new_node(plan)
    assert StagedModel.open(plan.model_source).manifest.source == source.as_uri()
    write_files(checkpoint(shards=2), source)
    assert refusal(on_a_new_node, plan).startswith("revision_mismatch")


def test_a_node_without_the_key_file_holds_the_model_and_its_companions_to_the_demand(signed, bucket, keys):
    private, public = keys
    given = {
        "tokenizer": bucket.upload(sealed(small_files(), private), "tokenizer"),
        "speculative_config": {"model": bucket.upload(sealed(checkpoint(shards=1), private), "draft")},
        "verify": "require",
        "expect_digest": digest(checkpoint()),
        "signed_by": public,
    }
    plan, key = make_plan(signed, given, None), public.read_text()
    public.unlink()

    on_a_new_node(plan)

    assert len(plan.pins) == 3
    for pin in plan.pins:
        manifest = StagedModel.open(pin.path).manifest
        assert manifest.signer
        expected = given["expect_digest"] if str(pin.path) == plan.model_source else None
        assert [(each.trusted, each.digest) for each in manifest.demands] == [(key, expected)]
    (demand,) = demands_for_the_loader(plan)
    assert (demand.trusted, demand.digest) == (key, given["expect_digest"])
    assert not {"verify", "expect_digest", "signed_by"} & plan.engine_kwargs.keys()


def test_a_signers_name_travels_with_the_ca(tmp_path):
    root, source = authority(tmp_path / "ca"), write_files(checkpoint(), tmp_path / "tiny")
    reference_sign(source, root.leaf("Example, Inc."))
    given = {"signed_by": root.certificate, "signer": "Example, Inc."}
    assert refusal(make_plan, str(source), given | {"signer": "Example"}, None).startswith("signer_untrusted")
    plan = make_plan(str(source), given, None)
    root.certificate.unlink()
    on_a_new_node(plan)
    assert StagedModel.open(plan.model_source).manifest.signer == "Example, Inc."
    assert [each.signers for each in demands_for_the_loader(plan)] == [("Example, Inc.",)]


def test_an_unsigned_companion_is_refused_by_the_builder(signed, bucket, keys):
    given = {"tokenizer": bucket.upload(sealed(small_files()), "tokenizer"), "signed_by": keys[1]}
    assert refusal(make_plan, signed, given, None).startswith("signature_missing")


def test_what_an_earlier_job_staged_without_the_demand_is_staged_again(signed, keys):
    (pin,) = make_plan(signed, {"signed_by": keys[1]}, None).pins
    assert not stage(signed, pin.path).manifest.signer
    asyncio.run(pin.stage())
    assert StagedModel.open(pin.path).manifest.signer


def test_a_pin_keeps_the_demand_if_another_job_stages_while_it_is_made(signed, keys, tmp_path):
    stranger = key_pair(tmp_path, "stranger")[1]
    policy = Policy.of(Options.read({"signed_by": stranger}))
    pin = PinnedModel.of(stage(signed, tmp_path / "cache"), Options(), policy, fetched=False)
    assert refusal(asyncio.run, pin.stage()).startswith("signer_untrusted")


def edit_config(folder):
    """With the manifest made to agree, and cleared of its demands."""
    config = (folder / "config.json").read_bytes().replace(b"llama", b"other")
    manifest = json.loads((folder / "modelstage.json").read_text()) | {"demands": []}
    manifest["files"]["config.json"]["sha256"] = hashlib.sha256(config).hexdigest()
    write_files({"config.json": config, "modelstage.json": json.dumps(manifest).encode()}, folder)
    StagedModel.open(folder)


def test_a_node_mends_its_edited_cache_and_refuses_a_file_that_was_added(signed, keys):
    (pin,) = make_plan(signed, {"signed_by": keys[1]}, None).pins
    edit_config(pin.path)
    asyncio.run(pin.stage())
    assert (pin.path / "config.json").read_bytes() == checkpoint()["config.json"]
    (pin.path / "chat_template.jinja").write_text("added")
    assert refusal(asyncio.run, pin.stage()).startswith("file_unsigned")


@pytest.mark.parametrize("whose", ["application", "fetcher"])
def test_a_fetchers_directory_is_held_to_the_builders_demand_on_a_node_that_has_none(
    signed, keys, tmp_path, whose
):
    demand, folder = {"signed_by": keys[1]}, tmp_path / "staged"
    stage(signed, folder, **(demand if whose == "fetcher" else {}))
    plan = make_plan(str(folder), demand if whose == "application" else {}, None)
    assert [each.trusted for each in demands_for_the_loader(plan)] == [keys[1].read_text()]
    (pin,) = plan.pins
    stage(signed, folder)
    asyncio.run(pin.stage())
    edit_config(folder)
    assert refusal(asyncio.run, pin.stage()).startswith("content_mismatch")


def test_a_fetched_companion_is_held_to_the_applications_demand(signed, bucket, keys, tmp_path):
    draft = stage(bucket.upload(sealed(checkpoint(shards=1), keys[0]), "draft"), tmp_path / "draft").path
    plan = make_plan(signed, {"speculative_config": {"model": str(draft)}, "signed_by": keys[1]}, None)
    (pin,) = (pin for pin in plan.pins if pin.path == draft)
    edit_config(draft)
    assert refusal(asyncio.run, pin.stage()).startswith("content_mismatch")


def test_verification_that_is_off_is_off_on_every_node(uri):
    plan = make_plan(uri, {"verify": "off"}, None)
    assert [pin.request.policy.verify for pin in plan.pins] == [False]
    assert plan.engine_kwargs["model_loader_extra_config"]["modelstage"]["verify"] == "off"
