"""Through modelstage, a real engine answers as it does from a complete local copy, or it does not start."""

import pytest

from modelstage.status.records import read_records
from testbed import models
from testbed.checkpoints import INDEX, read_files, shard_names
from tests.end_to_end import variants
from tests.end_to_end.pairs import agreed, pair

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def results(places_of, run_jobs):
    tiny, adapter, m3 = (
        places_of("tiny", models.llama()),
        places_of("lora", variants.adapter()),
        variants.bge_m3(),
    )
    tokenizer = places_of(
        "words", {p: data for p, data in read_files(models.llama()).items() if "token" in p}
    )
    m3_job = {
        "do": "embed",
        "task": "token_embed",
        "runner": "pooling",
        "pooler_config": {"task": "token_embed"},
    }
    headless = {path: data for path, data in m3.items() if path != "colbert_linear.pt"}
    lora = {"do": "with_adapter", "enable_lora": True}
    return run_jobs(
        {
            **pair("smollm2", places_of("smollm2", models.smollm2()), do="generate"),
            **pair("claims tied", places_of("claims-tied", models.llama(claims_tied=True)), do="generate"),
            **pair("dense", places_of("dense", models.minilm_with_dense()), do="embed"),
            **pair("secondary", places_of("m3", m3), **m3_job),
            "no head": {"model": places_of("headless", headless)[0], **m3_job},
            "no layer": {
                "do": "generate",
                "model": places_of("holed", variants.llama_without("1.mlp.down"))[0],
            },
            "lora ours": {"model": tiny[0], "adapter": adapter[0], "tokenizer": tokenizer[0], **lora},
            "lora local": {"model": tiny[1], "adapter": adapter[1], **lora},
            "lora folder": {"model": tiny[1].as_uri(), "adapter": adapter[1].as_uri(), **lora},
            "async": {"do": "generate_async", "model": tiny[0]},
        }
    )


def test_smollm2_in_shards(results):
    assert len(set(agreed(results, "smollm2"))) > 5


def test_a_checkpoint_that_claims_to_be_tied_keeps_its_own_head(results):
    # The same weights under an honest config.
    assert agreed(results, "claims tied") == results["lora local"]["value"][0]


def test_a_sentence_transformer_keeps_its_dense_module(results):
    assert len(agreed(results, "dense")) == 128


def test_secondary_weights_load_or_are_refused_by_name(results):
    assert len(agreed(results, "secondary")) % 384 == 0
    assert results["no head"].get("reason") == "weights_incomplete", results["no head"]
    assert "colbert_linear.pt" in results["no head"]["message"]


def test_a_checkpoint_that_leaves_a_layer_empty_is_refused(results):
    assert results["no layer"].get("reason") == "weights_incomplete", results["no layer"]
    assert "model.layers.1.mlp.down_proj" in results["no layer"]["message"]


def test_an_adapter_from_s3_changes_the_output(results):
    plain, adapted = agreed(results, "lora")
    assert plain != adapted


def test_a_model_and_an_adapter_from_folders_answer_as_stock_vllm_does(results):
    assert results["lora folder"] == {"value": agreed(results, "lora")}


def test_the_async_engine_generates(results):
    assert results["async"] == {"value": results["lora local"]["value"][0]}


@pytest.mark.slow
def test_a_draft_model_streams_too(places_of, run_jobs, tmp_path):
    (uri, local), draft = places_of("target", models.llama()), places_of("draft", models.llama(seed=1))[0]
    speculation = {"method": "draft_model", "model": draft, "num_speculative_tokens": 2}
    job = {"do": "generate", "model": uri, "speculative_config": speculation, "state_dir": tmp_path}
    results = run_jobs({"ours": job, "local": {"do": "generate", "model": local}})
    assert results["ours"] == results["local"]
    (record,) = read_records(tmp_path).values()
    assert sorted(record.models) == [draft, uri]
    assert record.load.loaded_bytes == record.load.expected_bytes > 50e6


@pytest.mark.slow
def test_a_draft_in_a_plain_folder_is_left_to_vllm(places_of, run_jobs, tmp_path):
    (uri, local), draft = places_of("target", models.llama()), models.llama(seed=1)
    speculation = {"method": "draft_model", "model": draft, "num_speculative_tokens": 2}
    jobs = pair("draft", (uri, local), do="generate", speculative_config=speculation)
    jobs["draft ours"]["state_dir"] = tmp_path
    assert agreed(run_jobs(jobs), "draft")
    (record,) = read_records(tmp_path).values()
    assert list(record.models) == [uri]


@pytest.mark.slow
def test_a_draft_inside_the_checkpoint_streams_from_it(places_of, run_jobs, tmp_path):
    uri, local = places_of("mtp", variants.with_draft_inside())
    job = {"do": "generate", "speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    jobs = pair("mtp", (uri, local), **job)
    jobs["mtp ours"]["state_dir"] = tmp_path
    assert agreed(run_jobs(jobs), "mtp")
    (record,) = read_records(tmp_path).values()
    assert record.load.loaded_bytes == record.load.expected_bytes > 50e6


@pytest.mark.slow
def test_a_presharded_checkpoint_with_tied_embeddings_loads(places_of, run_jobs, tmp_path):
    files = variants.llama_without("lm_head", tie_word_embeddings=True)
    saved = run_jobs({"save": {"do": "save_sharded", "model": places_of("tied", files)[1], "to": tmp_path}})[
        "save"
    ]
    assert "value" in saved, saved
    rest = {path: data for path, data in files.items() if path not in (INDEX, *shard_names(files))}
    uri, _ = places_of("presharded", rest | read_files(tmp_path))
    assert run_jobs({"load": {"do": "generate", "model": uri}})["load"] == saved
