"""A real engine reads from the store only what it keeps, verifies it, and answers as stock vLLM does.

The CPU build cannot generate with divided experts, so tests/contract/test_skipping.py has those.
"""

import json
import re

import pytest

from modelstage.status.records import read_records
from modelstage.status.summary import summarise
from testbed import architectures, faults, models
from testbed.checkpoints import header_of, read_files, shard_names
from testbed.engine import START_TIMEOUT, engine_environment, engine_flags
from testbed.evidence import flipped, sealed
from testbed.process import free_port, start_modelstage, wait_for_http, wait_until
from tests.end_to_end.conftest import Answer
from tests.support.readers import reading_processes

pytestmark = pytest.mark.engine

MTP = {"method": "mtp", "num_speculative_tokens": 1}
BORROWED = "embed_tokens|lm_head"
TWO_RANKS = engine_environment(ranks=2)
GENERATE = {"do": "generate", "dtype": "float32"}  # There, the ranks' rounding changes no token.


def with_draft():
    return models.with_draft(models.DEEP, models.SMALL_VOCABULARY)


def entries(files):
    """(path, name, start, end) of each tensor."""
    for path in shard_names(files):
        header = header_of(files[path])
        for name, entry in json.loads(header[8:]).items():
            if name != "__metadata__":
                yield path, name, *(len(header) + offset for offset in entry["data_offsets"])


def size_of(files, pattern=""):
    size = sum(end - start for _, name, start, end in entries(files) if re.search(pattern, name))
    assert size, pattern
    return size


def damaged(files, pattern):
    path, _, start, _ = next(entry for entry in entries(files) if re.search(pattern, entry[1]))
    return files | {path: flipped(files[path], start)}


def read_from(relay, prefix):
    """With the headers, and whatever was read only for a check."""
    shards, folder = faults.reads(".safetensors"), faults.reads(f"/{prefix}/")
    return relay.bytes_sent(lambda request: shards(request) and folder(request))


def verified(state):
    (found,) = summarise(read_records(state)).integrity
    return found.verified_bytes, found.unverified_bytes


def test_a_draft_reads_only_its_layer_and_what_it_borrows(bucket, relay, run_jobs, tmp_path):
    files, job = sealed(read_files(with_draft())), GENERATE | {"speculative_config": MTP}
    ours = job | {"model": bucket.upload(files), "state_dir": tmp_path}
    results = run_jobs({"ours": ours, "local": job | {"model": with_draft()}}, **relay.env)
    assert "value" in results["local"], results
    assert results["ours"] == results["local"]
    wanted = size_of(files) + size_of(files, BORROWED)
    assert wanted <= read_from(relay, "model") < min(1.01 * wanted, 1.1 * size_of(files))
    assert verified(tmp_path)[0] >= wanted
    assert verified(tmp_path)[1] == 0


@pytest.mark.slow
def test_damage_in_a_draft_stops_only_the_start_that_uses_it(bucket, relay, run_jobs):
    files = damaged(sealed(read_files(with_draft())), "mtp.*up_proj")
    jobs = {
        "unused": GENERATE | {"model": bucket.upload(files, "unused")},
        "used": GENERATE | {"model": bucket.upload(files, "used"), "speculative_config": MTP},
        "local": GENERATE | {"model": with_draft()},
    }
    results = run_jobs(jobs, **relay.env)
    assert results["used"].get("reason") == "content_mismatch", results
    assert "value" in results["local"], results
    assert results["unused"] == results["local"]
    assert read_from(relay, "unused") < 1.01 * (size_of(files) - size_of(files, "mtp"))


@pytest.mark.slow
def test_a_tower_that_is_switched_off_is_not_read(bucket, relay, run_jobs, tmp_path):
    kind = "Qwen2AudioForConditionalGeneration"  # The CPU environment lacks torchvision.
    text = architectures.CONFIGS[kind]["text_config"] | {"vocab_size": models.SMALL_VOCABULARY}
    local = architectures.rewritten(
        architectures.saved(kind, text_config=text),
        tmp_path / "local",
        # transformers saves one level more than the published checkpoints have.
        lambda tensors: {name.replace(".model.model.", ".model."): t for name, t in tensors.items()},
    )
    files, job = sealed(read_files(local)), GENERATE | {"language_model_only": True}
    ours = job | {"model": bucket.upload(files), "state_dir": tmp_path / "state"}
    results = run_jobs({"ours": ours, "local": job | {"model": local}}, **relay.env)
    assert "value" in results["local"], results
    assert results["ours"] == results["local"]
    wanted = size_of(files, "language_model|lm_head")
    assert wanted <= read_from(relay, "model") < 1.1 * wanted < 0.7 * size_of(files)
    assert verified(tmp_path / "state")[1] == 0


@pytest.mark.slow
def test_two_ranks_share_the_read_of_a_draft_too(bucket, relay, engine_env, run_jobs):
    one_rank = Answer(run_jobs({"local": GENERATE | {"model": with_draft()}})["local"]["value"])
    files, port = read_files(with_draft()), free_port()
    flags = ["-tp", 2, "--dtype", "float32", "--speculative-config", json.dumps(MTP), *engine_flags(port)]
    env = relay.env | engine_env | TWO_RANKS
    with start_modelstage("serve", bucket.upload(files), *flags, env=env) as server:
        wait_for_http(f"http://127.0.0.1:{port}/health", START_TIMEOUT, process=server)
        assert one_rank.asked_of(port) == one_rank.tokens
        wait_until(lambda: not reading_processes(server.pid), process=server, what="the readers' end")
    assert 1 < read_from(relay, "model") / size_of(files) <= 1.1
