"""A demand never fails open: not in the bucket, not in the staged directory, not through a companion."""

import asyncio
import hashlib
import json
import shutil

import pytest

from modelstage import ModelstageError, StagedModel, stage
from modelstage.integrity.digest_list import ListedFile, encode_list
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.proof import prove
from modelstage.status.progress import Progress
from modelstage_vllm import engine_args
from modelstage_vllm.engine.header_cache import open_cached
from modelstage_vllm.engine.prepare import confirm_source
from testbed.checkpoints import INDEX, checkpoint, read_files, shard, shard_name, small_files, write_files
from testbed.evidence import digest, flipped, listed, sealed
from testbed.process import MODELSTAGE, free_port, modelstage
from testbed.signatures import authority, key_pair, reference_sign
from tests.server.serve.launching import launched, loader_options, refused

SHARD = shard_name(2, 3)
FILES = checkpoint() | {"modeling.py": b"print('ours')", "chat_template.jinja": b"{{ messages }}"}
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": shard(["lora_A"])}


@pytest.fixture(autouse=True)
def _store(bucket, setenv):
    setenv(bucket.store.env)


@pytest.fixture
def keys(tmp_path):
    return key_pair(tmp_path / "keys")


@pytest.fixture(params=["digest", "signed list", "signature"])
def case(request, keys, tmp_path):
    """The files with their evidence, and the options that demand it."""
    if request.param == "digest":
        return sealed(FILES), {"expect_digest": digest(FILES)}
    if request.param == "signed list":
        return sealed(FILES, keys[0]), {"signed_by": keys[1]}
    reference_sign(write_files(FILES, tmp_path / "signed"), keys[0])
    return read_files(tmp_path / "signed"), {"signed_by": keys[1]}


def reason(function, *arguments, **options):
    with pytest.raises(ModelstageError) as caught:
        function(*arguments, **options)
    return caught.value.reason.slug


def edit(folder, changes=(), manifest=lambda _: None):
    """As one who can write to the volume would: with a manifest that agrees."""
    record = json.loads((folder / "modelstage.json").read_text())
    for path, data in dict(changes).items():
        if data is None:
            (folder / path).unlink(missing_ok=True)
            record["files"].pop(path, None)
        else:
            write_files({path: data}, folder)
            record["files"][path] = {
                "size": len(data),
                "sha256": hashlib.sha256(data).hexdigest(),
                "etag": "",
            }
    record["format"], record["demands"] = 1, []
    manifest(record)
    (folder / "modelstage.json").write_text(json.dumps(record))


def test_no_change_to_the_bucket_gets_past_the_fetcher(case, bucket, keys, tmp_path):
    files, demand = case
    evil = FILES | {"modeling.py": b"print('evil')"}
    by_digest, with_list = "expect_digest" in demand, DIGEST_LIST in files
    changes = [
        ({SIGNATURE: None, DIGEST_LIST: None}, "evidence_missing" if by_digest else "signature_missing"),
        ({"modeling.py": evil["modeling.py"]}, "content_mismatch"),
        ({"more.py": b"print()"}, "digest_list_stale" if by_digest else "file_unsigned"),
        ({"chat_template.jinja": None}, "digest_list_stale" if with_list else "file_missing"),
        (sealed(evil), "digest_mismatch" if by_digest else "content_mismatch"),
        (sealed(evil, key_pair(tmp_path)[0]), "digest_mismatch" if by_digest else "signer_untrusted"),
        *([({DIGEST_LIST: None}, "evidence_missing")] if with_list else []),
    ]
    for number, (change, expected) in enumerate(changes):
        uri = bucket.upload({path: data for path, data in (files | change).items() if data}, f"v{number}")
        assert reason(stage, uri, tmp_path / "dest", **demand) == expected, change.keys()
        assert read_files(tmp_path / "dest") == {}
    manifest = stage(bucket.upload(files), tmp_path / "dest", **demand).manifest
    assert (manifest.format, manifest.digest) == (3, digest(FILES) if with_list else None)


def test_a_digest_covers_the_digests_of_the_parts(bucket, tmp_path):
    other = listed(FILES | {SHARD: flipped(FILES[SHARD], -1)})[SHARD]
    honest = listed(FILES)
    forged = ListedFile(other.size, honest[SHARD].sha256, other.part_sizes, other.part_digests)
    uri = bucket.upload(
        FILES | {SHARD: flipped(FILES[SHARD], -1), DIGEST_LIST: encode_list(honest | {SHARD: forged})}
    )
    assert reason(stage, uri, tmp_path, expect_digest=digest(FILES)) == "digest_mismatch"


def test_no_code_is_read_before_the_signature_holds(bucket, relay, keys, tmp_path, setenv):
    setenv(relay.env)
    uri = bucket.upload(sealed(FILES, key_pair(tmp_path)[0]))
    assert reason(stage, uri, tmp_path / "dest", signed_by=keys[1]) == "signer_untrusted"
    assert {request.path.rpartition("/")[2] for request in relay.requests} == {
        bucket.name,
        DIGEST_LIST,
        SIGNATURE,
    }


def test_no_edit_of_the_staged_directory_gets_past_the_server(case, bucket, tmp_path):
    files, demand = case
    by_digest, with_list = "expect_digest" in demand, DIGEST_LIST in files
    original = stage(bucket.upload(files), tmp_path / "original").path  # By a fetcher without the demand.
    assert engine_args(original, **demand)["model"] == str(original)
    evil = {"modeling.py": b"print('evil')"}

    def shards(**fields):
        return lambda folder: edit(folder, manifest=lambda record: record["shards"][SHARD].update(fields))

    def excluding(record):
        record["selection"]["exclude"] = ["chat_template.jinja"]

    def linked(folder):
        (folder / "additional_chat_templates").symlink_to(tmp_path)

    edits = [
        (lambda f: edit(f, evil), "content_mismatch"),
        (
            lambda f: edit(f, {SIGNATURE: None, DIGEST_LIST: None}),
            "evidence_missing" if by_digest else "signature_missing",
        ),
        (
            lambda f: edit(f, evil | {DIGEST_LIST: sealed(FILES | evil)[DIGEST_LIST]}),
            "digest_mismatch" if by_digest else "content_mismatch",
        ),
        (lambda f: edit(f, {"more.py": b"1"}), "digest_list_stale" if by_digest else "file_unsigned"),
        (lambda f: write_files({"sub/more.py": b"1"}, f), "file_unsigned"),
        (linked, "file_unsigned"),
        (
            lambda f: edit(f, {"chat_template.jinja": None}, excluding),
            "digest_list_stale" if with_list else "file_missing",
        ),
        (shards(skip=["model.layers.4.mlp.up_proj.weight"]), "stage_damaged"),
        (shards(side=True), "stage_damaged"),
        (shards(key=f"model/{shard_name(1, 3)}"), "stage_damaged"),
        (lambda f: edit(f, {INDEX: FILES[INDEX].replace(b"total_size", b"total_sise")}), "content_mismatch"),
    ]
    if with_list:  # Under a signature alone, the stream finds this.
        edits.append(
            (lambda f: edit(f, {SHARD: (f / SHARD).read_bytes().replace(b"F32", b"I32")}), "content_mismatch")
        )
    for number, (change, expected) in enumerate(edits):
        change(folder := shutil.copytree(original, tmp_path / str(number)))
        assert reason(engine_args, folder, **demand) == expected, number


def test_a_third_partys_pooling_step_cannot_be_dropped(bucket, keys, tmp_path):
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    files = FILES | {"modules.json": json.dumps(modules).encode(), "1_Pooling/config.json": b"{}"}
    reference_sign(write_files(files, tmp_path / "signed"), keys[0])
    folder = stage(bucket.upload(tmp_path / "signed"), tmp_path / "model", signed_by=keys[1]).path
    edit(folder, {"1_Pooling/config.json": None})
    assert reason(engine_args, folder, signed_by=keys[1]) == "file_missing"


def test_what_a_fetcher_staged_beyond_a_list_that_it_never_read_is_refused(bucket, tmp_path):
    stage(bucket.upload(sealed(FILES) | {"more.py": b"12345"}), tmp_path, verify="off")
    assert reason(engine_args, tmp_path) == "digest_list_stale"


def test_a_file_that_both_sides_exclude_is_not_missed_in_a_companion(bucket, keys, tmp_path):
    both = {"signed_by": keys[1], "exclude": "modeling.py"}
    folder = str(stage(bucket.upload(sealed(FILES, keys[0])), tmp_path / "model", **both).path)
    assert engine_args(folder, tokenizer=folder, **both)["tokenizer"] == folder


def test_a_restarted_server_takes_up_a_new_list_under_its_pin(bucket, tmp_path):
    changed = FILES | {SHARD: flipped(FILES[SHARD], -1)}
    pin = stage(uri := bucket.upload(changed), tmp_path).revision
    bucket.put(f"model/{DIGEST_LIST}", sealed(FILES)[DIGEST_LIST])
    staged = stage(uri, tmp_path)
    bucket.upload(sealed(changed))
    again = asyncio.run(confirm_source(prove(staged, Policy(revision=pin)), Options(), Progress())).staged
    assert (staged.digest, again.digest) == (digest(FILES), digest(changed))


def test_what_another_process_left_in_the_state_directory_is_not_believed(bucket, tmp_path):
    staged = stage(bucket.upload(sealed(FILES)), tmp_path / "model", expect_digest=digest(FILES))
    cached = open_cached(staged.path, tmp_path / "state")
    cached.parsed[SHARD] = cached.parsed[shard_name(1, 3)]
    assert cached.reads() != staged.reads() == prove(cached, Policy()).staged.reads()


def test_the_fetchers_demand_binds_a_server_that_has_none(bucket, keys, tmp_path):
    staged = stage(bucket.upload(sealed(FILES, keys[0])), tmp_path / "model", signed_by=keys[1])
    adapters = {"a": bucket.upload(ADAPTER, "adapter")}
    assert reason(engine_args, staged.path, verify="off", lora_modules=adapters) == "signature_missing"
    write_files({"more.py": b"1"}, staged.path)
    assert reason(engine_args, staged.path, verify="off") == "file_unsigned"


def test_companions_need_the_signer_but_not_the_digest(bucket, keys, tmp_path):
    model = bucket.upload(sealed(FILES, keys[0]))
    demand = {"signed_by": keys[1], "expect_digest": digest(FILES)}
    signed = bucket.upload(sealed(ADAPTER, keys[0]), "signed")
    arguments = engine_args(model, **demand, default_mm_loras={"image": signed}, tokenizer=model)
    assert StagedModel.open(arguments["default_mm_loras"]["image"]).digest == digest(ADAPTER)
    assert engine_args(model, **demand, speculative_config={"model": "ngram"})
    for companion, expected in [
        ({"lora_modules": {"a": bucket.upload(sealed(ADAPTER), "unsigned")}}, "signature_missing"),
        ({"lora_modules": {"a": str(write_files(ADAPTER, tmp_path / "adapter"))}}, "signature_missing"),
        ({"speculative_config": {"model": bucket.upload(checkpoint(), "draft")}}, "signature_missing"),
        ({"speculative_config": {"model": "org/draft"}}, "evidence_missing"),
        ({"tokenizer": "org/tokenizer"}, "evidence_missing"),
        ({"tokenizer": write_files(small_files(), tmp_path / "tokenizer")}, "signature_missing"),
        ({"load_format": "dummy"}, "bad_setting"),
        (
            {"speculative_config": {"model": model, "draft_load_config": {"load_format": "auto"}}},
            "bad_setting",
        ),
        ({"hf_config_path": "org/other"}, "bad_setting"),
    ]:
        assert reason(engine_args, model, **demand, **companion) == expected, companion


def test_a_certificate_is_held_to_its_authority_and_its_name(bucket, tmp_path):
    root = authority(tmp_path / "ca")
    reference_sign(write_files(FILES, tmp_path / "signed"), root.intermediate().leaf("Release, Inc."))
    uri, trust = bucket.upload(tmp_path / "signed"), {"signed_by": root.certificate}
    assert stage(uri, **trust, signer=["other", "Release, Inc."]).manifest.signer == "Release, Inc."
    assert reason(stage, uri, **trust, signer="Release") == "signer_untrusted"
    assert reason(stage, uri, signer="Release, Inc.") == "bad_setting"
    assert reason(stage, uri, **trust, signer="Release, Inc.", verify="off") == "bad_setting"


def test_a_restarted_sidecar_does_not_adopt_what_was_staged_without_its_demand(bucket, keys, tmp_path):
    uri = bucket.upload(FILES)
    stage(uri, tmp_path / "model")
    flags = ["--sidecar", "--listen", f"127.0.0.1:{free_port()}", "--signed-by", keys[1]]
    result = modelstage("fetch", uri, tmp_path / "model", *flags, env=bucket.store.env)
    assert (result.code, result.reason) == (4, "signature_missing")


def test_serve_hands_its_demand_to_the_workers_and_keeps_it_when_it_stages_again(bucket, keys, tmp_path):
    folder = stage(bucket.upload(sealed(FILES, keys[0])), tmp_path / "model").path
    command = ["serve", folder, "--signed-by", keys[1], "--port", free_port()]
    with launched([MODELSTAGE, *command], bucket.store.env) as (_, arguments, _):
        (demand,) = json.loads(loader_options(arguments)["policy"])["demands"]
    assert demand["trusted"] == keys[1].read_text()
    before = read_files(folder)
    bucket.upload(sealed(FILES | {"modeling.py": b"print('evil')"}, key_pair(tmp_path)[0]))
    assert refused(modelstage(*command, env=bucket.store.env)) == (4, "signer_untrusted")
    assert read_files(folder) == before
