"""Every way in gives one verdict, for each demand, each part of an engine and each state of its evidence.

tests/cluster/test_demands.py shows that the chart hands the same demands to these commands.
"""

import asyncio
import dataclasses
import functools
import itertools
import json
import os

import numpy
import pytest
import safetensors.numpy

from modelstage import ModelstageError, stage
from modelstage.model.paths import DIGEST_LIST, SIGNATURE
from modelstage.options import Options, flag_of, variable_of
from modelstage.status.progress import Progress
from modelstage_vllm import engine_args, lora_request, stream_weights
from modelstage_vllm.adapters.finder import Finder
from modelstage_vllm.adapters.settings import AdapterSettings
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.engine.prepare import prepare_model
from modelstage_vllm.ray.plan import make_plan
from modelstage_vllm.serve.adapters import adapters_on_demand
from testbed import models
from testbed.checkpoints import read_files, small_files, write_files
from testbed.engine import engine_environment
from testbed.evidence import digest, sealed
from testbed.process import modelstage, start_modelstage, wait_until
from testbed.signatures import authority, key_pair, reference_sign


def tiny(seed):
    shape, rng = (models.TINY.hidden,) * 2, numpy.random.default_rng(seed)
    names = (f"model.layers.{n}.self_attn.o_proj.weight" for n in range(models.TINY.layers))
    weights = {name: rng.random(shape, dtype=numpy.float32) for name in names}
    return small_files(seed=seed) | {"model.safetensors": safetensors.numpy.save(weights)}


PARTS = {
    "model": tiny(0),
    "draft": tiny(1),
    "adapter": models.lora(),
    "tokenizer": {path: data for path, data in small_files().items() if path.startswith("tokenizer")},
}
VERIFIED = {
    "right": None,
    "wrong": "content_mismatch",
    "missing": "evidence_missing",
    "empty": "digest_list_invalid",
}
SIGNED = {
    "right": None,
    "wrong": "signer_untrusted",
    "missing": "signature_missing",
    "empty": "signature_invalid",
}
MODEL = {
    "expect_revision": VERIFIED | {"wrong": "revision_mismatch", "missing": None},
    "verify": VERIFIED,
    "expect_digest": VERIFIED | {"wrong": "digest_mismatch"},
    "signed_by": SIGNED,
    "signer": SIGNED,
}
# Pins are the model's alone. A digest still asks for some evidence, which a revision never does.
COMPANION = MODEL | {"expect_revision": VERIFIED | {"missing": None}, "expect_digest": VERIFIED}


def verdict(way, demand, part, form, evidence):
    if (way, form, evidence) == ("engine_args", "staged", "missing") and part in ("model", "draft"):
        expected = (MODEL if part == "model" else COMPANION)[demand]
        # Only the load asks the store for checksums, as the row of `stream_weights` shows.
        return None if expected is VERIFIED else expected[evidence]
    if part == "tokenizer" and evidence == "missing" and COMPANION[demand] is VERIFIED:
        return None  # Only weights need evidence.
    return (MODEL if part == "model" else COMPANION)[demand][evidence]


class World:
    """Publishes each part with each evidence once, in a bucket and in a folder."""

    def __init__(self, bucket, folder):
        self.bucket, self.folder = bucket, folder
        self.keys, self.other_keys = key_pair(folder, "ours"), key_pair(folder, "other")
        self.root = authority(folder / "ca")

    def files(self, demand, part, evidence):
        files = PARTS[part]
        if evidence == "missing":
            return files
        if MODEL[demand] is not SIGNED:
            if evidence == "wrong" and part == "model" and demand != "verify":
                return sealed(tiny(9))
            name = "adapter_config.json" if part == "adapter" else "tokenizer_config.json"
            changes = {"wrong": {name: files[name].replace(b"  ", b" \t", 1)}, "empty": {DIGEST_LIST: b""}}
            return sealed(files) | changes.get(evidence, {})
        if demand == "signed_by":
            files = sealed(files, (self.other_keys if evidence == "wrong" else self.keys)[0])
        else:
            folder = write_files(files, self.folder / "signing" / f"{part}-{evidence}")
            reference_sign(folder, self.root.leaf("Somebody" if evidence == "wrong" else "Release"))
            files = read_files(folder)
        return files | ({SIGNATURE: b""} if evidence == "empty" else {})

    @functools.cache  # noqa: B019 - it lives as long as the module's tests
    def source(self, demand, part, evidence, form="uri"):
        files, name = self.files(demand, part, evidence), f"{demand}/{part}/{evidence}/it"
        if form == "folder":
            return str(write_files(files, self.folder / "sources" / name))
        if form == "staged":  # By a fetcher that checks nothing.
            return str(
                stage(self.source(demand, part, evidence), self.folder / "staged" / name, verify="off").path
            )
        client = self.bucket.store.client
        for path in (path for path in files if path.endswith(".safetensors")):  # So that its ETag is no MD5.
            place = {"Bucket": self.bucket.name, "Key": f"{name}/{path}"}
            place["UploadId"] = client.create_multipart_upload(**place)["UploadId"]
            etag = client.upload_part(**place, PartNumber=1, Body=files[path])["ETag"]
            client.complete_multipart_upload(
                **place, MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": etag}]}
            )
        return self.bucket.upload(
            {p: data for p, data in files.items() if not p.endswith(".safetensors")}, name
        )

    @functools.cache  # noqa: B019
    def options(self, demand, evidence):
        if demand == "expect_revision":
            source = self.source(demand, "model", "missing" if evidence == "missing" else "right")
            return {demand: stage(source, verify="off").revision}
        return {
            "verify": {demand: "require"},
            "expect_digest": {demand: digest(PARTS["model"])},
            "signed_by": {demand: self.keys[1]},
            "signer": {demand: "Release", "signed_by": self.root.certificate},
        }[demand]


@pytest.fixture(scope="module")
def world(default_store, tmp_path_factory):
    return World(default_store.bucket(), tmp_path_factory.mktemp("world"))


@pytest.fixture(autouse=True)
def _store(world, setenv):
    setenv(world.bucket.store.env)


@dataclasses.dataclass
class Case:
    model: str
    part: str
    source: str
    options: dict
    scratch: object

    @property
    def keywords(self):
        return (
            self.options
            | {
                "model": {},
                "draft": {"speculative_config": {"model": self.source}},
                "adapter": {"default_mm_loras": {"image": self.source}},
                "tokenizer": {"tokenizer": self.source},
            }[self.part]
        )

    @property
    def flags(self):
        return [word for name, value in self.options.items() for word in (flag_of(name), value)]

    @property
    def sources(self):
        return list(dict.fromkeys([self.model, self.source]))


def python(function):
    def way(case):
        try:
            function(case)
        except ModelstageError as error:
            return error.reason.slug
        return None

    return way


def command(arguments):
    def way(case):
        env = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        result = modelstage(*arguments(case), *case.flags, env=env)
        reason = (
            (json.loads(result.stdout)["error"] or {}).get("reason")
            if "--json" in arguments(case)
            else result.reason
        )
        assert (result.code == 0) == (reason is None), result
        return reason

    return way


def serve(case):
    flags = {
        "model": [],
        "draft": ["--speculative-config", json.dumps({"model": case.source})],
        "adapter": ["--lora-modules", f"a={case.source}"],
        "tokenizer": ["--tokenizer", case.source],
    }[case.part]
    env = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    with start_modelstage("serve", case.model, *case.flags, *flags, env=env | engine_environment()) as server:
        wait_until(lambda: not server.running or server.result().named("vllm_started"), 60)
        result = server.result()
    assert bool(result.named("vllm_started")) != bool(result.reason), result
    return result.reason


def request_later(case):
    engine_args(case.model, **case.options)
    lora_request("a", case.source)


async def on_demand(case):
    options = Options.read(case.options | {"adapters": case.source.removesuffix("/it")})
    proof = await prepare_model(case.model, options, Progress())
    async with adapters_on_demand(Flags([]), proof, options) as setup:
        os.environ.update(setup.environment)
        async with Finder(AdapterSettings.received()) as finder:
            await finder.stage(await finder.find("it"), case.scratch / "adapter")


ALL, WITH_WEIGHTS = list(PARTS), ["model", "draft", "adapter"]
IN_PYTHON = {
    "stage": (["model"], python(lambda case: stage(case.model, **case.options))),
    "stream_weights": (["model"], python(lambda case: list(stream_weights(case.model, **case.options)))),
    "engine_args": (ALL, python(lambda case: engine_args(case.model, **case.keywords))),
    "lora_request": (["adapter"], python(request_later)),
    "ray": (ALL, python(lambda case: make_plan(case.model, case.keywords, None))),
    "--adapters": (["adapter"], python(lambda case: asyncio.run(on_demand(case)))),
}
COMMANDS = {
    "fetch": (
        WITH_WEIGHTS,
        command(lambda c: ["fetch", *(x for n, s in enumerate(c.sources) for x in (s, c.scratch / str(n)))]),
    ),
    "prefetch": (
        WITH_WEIGHTS,
        command(lambda c: ["prefetch", *c.sources, "--node-cache", c.scratch, "--node-cache-size", "1Gi"]),
    ),
    "check": (["model"], command(lambda case: ["check", case.model, "--json"])),
    "bench": (["model"], command(lambda case: ["bench", case.model])),
    "serve": (ALL, serve),
}
WAYS = IN_PYTHON | COMMANDS


def cells():
    for way, (parts, _) in WAYS.items():
        for demand in MODEL:
            for part in parts:
                # Each command takes a second to start. CI runs them for the demand that derives the most.
                slow = way in COMMANDS and (demand != "expect_digest" or way == "bench")
                yield pytest.param(way, demand, part, "uri", marks=[pytest.mark.slow] * slow)
                if way in ("engine_args", "stream_weights") and (part, demand) != (
                    "model",
                    "expect_revision",
                ):
                    yield from [(way, demand, part, "staged")] * (
                        part != "tokenizer"
                    )  # No fetcher stages one.
                    # Without a demand, vLLM is given a companion's folder as it is.
                    yield from [(way, demand, part, "folder")] * (demand != "expect_revision")


@pytest.mark.parametrize(("way", "demand", "part", "form"), list(cells()))
def test_the_verdict(world, way, demand, part, form, tmp_path):
    found = {}
    for evidence in VERIFIED:
        source = world.source(demand, part, evidence, form)
        model = source if part == "model" else world.source(demand, "model", "right")
        options = world.options(demand, evidence if part == "model" else "right")
        found[evidence] = WAYS[way][1](Case(model, part, source, options, tmp_path / evidence))
    assert found == {evidence: verdict(way, demand, part, form, evidence) for evidence in VERIFIED}


@pytest.mark.parametrize("way", WAYS)
def test_an_empty_demand_is_refused(world, way, tmp_path):
    model, adapter = (world.source("verify", part, "right") for part in ("model", "adapter"))
    part = WAYS[way][0][0]
    for demand, empty in itertools.product(
        MODEL, ["", " ", '""', [], (), [""]] if way in IN_PYTHON else [""]
    ):
        case = Case(model, part, adapter if part == "adapter" else model, {demand: empty}, tmp_path)
        assert WAYS[way][1](case) == "bad_setting", (demand, empty)


@pytest.mark.parametrize("name", [*MODEL, "sign_key"])
def test_so_is_an_empty_variable(name, setenv):
    for empty in ("", "\r\n", "''"):
        setenv({variable_of(name): empty})
        with pytest.raises(ModelstageError, match=f"^bad_setting: {variable_of(name)} is empty"):
            Options.read()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("MODELSTAGE_EXPECT_DIGST", "EXPECT_DIGEST"),
        ("MODELSTAGE_EXPECTED_DIGEST", "EXPECT_DIGEST"),
        ("MODELSTAGE_EXPECT-DIGEST", "EXPECT_DIGEST"),
        ("MODEL_STAGE_EXPECT_DIGEST", "EXPECT_DIGEST"),
        ("modelstage_signed_by", "SIGNED_BY"),
        ("MODELSTAGE_SIGNEDBY", "SIGNED_BY"),
        ("MODELSTAGE_SIGNERS", "SIGNER"),
        ("MODELSTAGE_VERFIY", "VERIFY"),
        ("MODELSTAGE_VERIFY ", "VERIFY"),
    ],
)
def test_a_misspelt_variable_is_refused_with_the_right_name(name, meant, setenv):
    setenv({name: "x"})
    with pytest.raises(ModelstageError, match=f"^bad_setting: .* Did you mean MODELSTAGE_{meant}\\?"):
        Options.read()


def test_the_variables_of_services_and_of_other_programs_are_not(setenv):
    for service in ("MODELSTAGE", "MODELSTAGE_NODE_CACHE", "MODELSTAGE_ADAPTERS"):
        ends = (
            "PORT",
            "SERVICE_HOST",
            "SERVICE_PORT",
            "SERVICE_PORT_HTTP",
            "PORT_80_TCP",
            "PORT_80_TCP_ADDR",
        )
        setenv({f"{service}_{end}": "tcp://127.0.0.1:80" for end in ends})
    setenv({f"MODELSTAGE_{name}": "1" for name in ("JSON", "DEVICE", "SAMPLE", "VERSION", "IMAGE", "HOME")})
    assert Options.read() == Options()


def test_a_later_request_takes_the_engines_copy_and_not_the_models_pins(world, setenv, tmp_path):
    model, adapter = (world.source("verify", part, "right") for part in ("model", "adapter"))
    setenv(
        {
            "MODELSTAGE_EXPECT_REVISION": stage(model).revision,
            "MODELSTAGE_EXPECT_DIGEST": digest(PARTS["model"]),
        }
    )
    engine_args(model, cache_dir=tmp_path / "cache", lora_modules={"a": adapter})
    before = sorted((tmp_path / "cache" / "models").iterdir())
    assert lora_request("a", adapter).lora_path in map(str, before)
    assert sorted((tmp_path / "cache" / "models").iterdir()) == before
    misfit = world.bucket.upload(models.lora({"model.layers.0.self_attn.o_proj": (64, 64)}), "misfit")
    with pytest.raises(ModelstageError, match=r"^adapter_incompatible"):
        lora_request("b", misfit)


def test_with_two_engines_a_request_meets_the_demands_of_both_or_names_its_own(world):
    unsigned, model = world.source("verify", "adapter", "right"), world.source("signed_by", "model", "right")
    strict = engine_args(model, signed_by=world.keys[1])
    lenient = engine_args(model)
    assert lora_request("a", unsigned, engine=lenient).lora_name == "a"
    for engine in (None, strict):
        with pytest.raises(ModelstageError, match=r"^signature_missing"):
            lora_request("a", unsigned, engine=engine)


def test_no_client_may_load_a_path_under_a_demand(world, setenv):
    model = world.source("verify", "model", "right")
    setenv({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"})
    assert engine_args(model)
    with pytest.raises(ModelstageError, match=r"^bad_setting: .*VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        engine_args(model, verify="require")
