"""What is within the limits fits the chart's memory limit, and what would not fit is refused under it."""

import json

import pytest

from modelstage import StagedModel
from modelstage.integrity.digest_list import ListedFile, encode_list
from modelstage.model import limits
from modelstage.model.paths import DIGEST_LIST
from modelstage.system.sizes import MIB
from testbed import faults
from testbed.checkpoints import INDEX, checkpoint, shard_name, small_files, write_files
from testbed.evidence import listed
from testbed.process import free_port, wait_for_http
from tests.fetcher.confinement import CHART_MEMORY, start_with_memory, with_memory
from tests.fetcher.model.planning import raw_shard

EXPERT = "model.layers.{}.mlp.experts.{}.down_proj.weight_scale_inv"
EMOJI = "😀"  # One of these makes a Python string four times as large.


def experts(tensors, shards, *, name=EXPERT, index=True):
    files, weight_map = small_files(), {}
    for number in range(shards):
        path, names = (
            shard_name(number + 1, shards),
            [name.format(number, n) for n in range(tensors // shards)],
        )
        entries = (
            f'"{name}":{{"dtype":"U8","shape":[1,1],"data_offsets":[{at},{at + 1}]}}'
            for at, name in enumerate(names)
        )
        files[path] = raw_shard(f"{{{','.join(entries)}}}".encode(), bytes(len(names)))
        weight_map |= dict.fromkeys(names, path)
    return files | ({INDEX: json.dumps({"weight_map": weight_map}, indent=2).encode()} if index else {})


def headers_with(shards, entry):
    """Shards of one tensor each, whose headers also hold `entry`. A # in it is the shard's number."""
    header = b'{"w#":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},' + entry + b"}"
    return small_files() | {
        shard_name(n + 1, shards): raw_shard(header.replace(b"#", b"%d" % n), b"x") for n in range(shards)
    }


def large_json(size, path="config.json"):
    return {path: f'{{"model_type":"llama","text":"{EMOJI}'.encode() + b"x" * size + b'"}'}


def metadata(members):
    return b'"__metadata__":{' + b",".join(b'"%d":"ab"' % n for n in range(members)) + b"}"


def run_everywhere(uri, dest, env):
    """Under the cap: as a sidecar, again over what that staged, and as `check`."""
    address = f"127.0.0.1:{free_port()}"
    sidecar = ("fetch", uri, dest, "--sidecar", "--listen", address)
    with start_with_memory(CHART_MEMORY, *sidecar, env=env) as process:
        wait_for_http(f"http://{address}/readyz", process=process, timeout=300)
        assert process.stop().code == 0

    again = with_memory(CHART_MEMORY, "fetch", uri, dest, env=env)
    assert again.code == 0, again
    assert again.named("staged")[0]["written"] == 0

    # The last step starts torch in a process of its own, and only where the streamer is installed.
    checked = with_memory(CHART_MEMORY, "check", uri, "--json", "--timeout", 300, env=env)
    *steps, last = json.loads(checked.stdout)["steps"]
    assert last["step"] == "streamer"
    assert {step["result"] for step in steps} <= {"ok", "skipped"}, checked


def test_a_config_of_120_mb_fits(bucket, dest):
    uri = bucket.upload(checkpoint() | large_json(120_000_000))
    result = with_memory(CHART_MEMORY, "fetch", uri, dest, env=bucket.store.env)
    assert result.code == 0, result


def sealed(files):
    """With a digest list as large as it is where each tensor is a part of its own."""
    parts = sum(data.count(b"data_offsets") for data in files.values())
    absent = ListedFile(parts << 20, "0" * 64, (1 << 20,) * parts, "0" * 64 * parts)
    return files | {DIGEST_LIST: encode_list(listed(files) | {f"onnx/{EMOJI}.safetensors": absent})}


@pytest.mark.slow
@pytest.mark.parametrize(("tensors", "shards"), [(limits.MAX_TENSORS, 100), (300_000, 500), (300_000, 1)])
def test_as_many_tensors_as_the_limit_fit(bucket, dest, tensors, shards):
    files = sealed(experts(tensors, shards, index=shards > 1))
    run_everywhere(bucket.upload(files), dest, bucket.store.env)
    staged = StagedModel.open(dest)
    assert sum(len(staged.reads([path])[0].tensors) for path in staged.main_shards) == tensors


LARGE = {
    "config": lambda: checkpoint() | large_json(limits.MAX_CHECKED_BYTES - MIB),
    "long names": lambda: experts(50_000, 50, name="x" * 1000 + EXPERT),
    "wide names": lambda: experts(10_500, 70, name=EMOJI + "x" * 1000 + EXPERT, index=False),
    "long metadata": lambda: headers_with(2, b'"__metadata__":{"a":"' + b"x" * 35 * MIB + b'"}'),
    "much metadata": lambda: headers_with(3, metadata(limits.MAX_JSON_MEMBERS - 10)),
    "long shapes": lambda: headers_with(
        6, b'"s#":{"dtype":"U8","data_offsets":[0,0],"shape":[0' + b",1000" * 2_490_000 + b"]}"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LARGE)
def test_other_input_near_a_limit_fits(bucket, dest, kind):
    run_everywhere(bucket.upload(LARGE[kind]()), dest, bucket.store.env)


@pytest.mark.slow
@pytest.mark.parametrize("index", [True, False])
def test_more_tensors_than_the_limit_are_refused(bucket, dest, index):
    uri = bucket.upload(experts(limits.MAX_TENSORS + 100, 100, index=index))
    result = with_memory(CHART_MEMORY, "fetch", uri, dest, env=bucket.store.env)
    assert result.reason == "limit_exceeded", result
    assert "Too many tensors" in result.named("failed")[0]["message"]


def test_files_that_fit_only_one_by_one_are_refused_unread(bucket, relay, dest):
    data = bytes(limits.MAX_CHECKED_BYTES // 3)
    uri = bucket.upload(checkpoint() | dict.fromkeys(["config.json", "params.json", "vocab.json"], data))
    result = with_memory(CHART_MEMORY, "fetch", uri, dest, env=relay.env)
    assert result.reason == "limit_exceeded", result
    assert relay.bytes_sent(faults.reads()) < MIB


@pytest.mark.parametrize("emoji", [EMOJI.encode(), rb"\ud83d\ude00"], ids=["plain", "escaped"])
@pytest.mark.parametrize(
    ("path", "text"),
    [
        (DIGEST_LIST, b'{"format":1,"digest":"","files":{"a":{"size":1,"sha256":"%b"}}}'),
        (INDEX, b'{"weight_map":{"%b":"model.safetensors"}}'),
        (shard_name(1, 3), b'{"__metadata__":{"a":"%b"}}'),
    ],
    ids=["digest list", "index", "header"],
)
def test_text_that_one_emoji_would_swell_past_the_cap_is_refused_unparsed(tmp_path, dest, path, text, emoji):
    text %= emoji + b"0" * 47 * MIB
    files = checkpoint() | {path: raw_shard(text) if path.endswith(".safetensors") else text}
    result = with_memory(CHART_MEMORY, "fetch", write_files(files, tmp_path / "source"), dest, env={})
    assert result.reason == "limit_exceeded", result
