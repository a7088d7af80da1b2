"""`lora_request` against the ways in which vLLM tells one adapter from another."""

import sys
import types

import numpy
import pytest

from modelstage import ModelstageError, stage
from modelstage_vllm import lora_request
from modelstage_vllm.engine import adapter_ids
from testbed.checkpoints import shard
from testbed.process import run
from tests.fetcher.outcomes import logged

pytestmark = [pytest.mark.contract, pytest.mark.engine]


@pytest.fixture
def upload(bucket, setenv):
    """upload(folder, tensor) gives the URI of an adapter."""
    setenv(bucket.store.env)
    return lambda folder, tensor="a": bucket.upload(
        {"adapter_config.json": b"{}", "adapter_model.safetensors": shard([tensor])}, folder
    )


def prefix_cache_key(request):
    from vllm.v1.core.kv_cache_utils import _gen_lora_extra_hash_keys

    return tuple(_gen_lora_extra_hash_keys(types.SimpleNamespace(lora_request=request)))


def identity(request):
    return request.lora_int_id, prefix_cache_key(request)


def test_no_two_adapters_share_an_id_or_cached_prefixes(upload):
    sql, chat = upload("sql"), upload("chat")
    requests = [lora_request("sql", sql), lora_request("chat", chat), lora_request("sql", chat)]
    requests += [lora_request("sql", upload("sql", revision)) for revision in ("b", "c")]
    ids, keys = zip(*map(identity, requests), strict=True)
    assert len(set(ids)) == len(set(keys)) == len(requests)
    assert [request.lora_name for request in requests] == ["sql", "chat", "sql", "sql", "sql"]
    # vLLM counts its own adapters from 1, and keeps ids in 32 bits.
    assert 10**6 < min(ids) < max(ids) <= numpy.iinfo(numpy.int32).max


def test_an_adapter_keeps_its_id_when_asked_for_again_and_in_another_process(upload, bucket):
    uri = upload("sql")
    first = lora_request("sql", uri)
    lora_request("chat", upload("chat"))
    assert identity(lora_request("sql", uri)) == identity(first)
    assert identity(lora_request("sql", first.lora_path)) == identity(first)
    script = f"from modelstage_vllm import lora_request; print(lora_request('sql', {uri!r}).lora_int_id)"
    result = run([sys.executable, "-c", script], env=bucket.store.env, timeout=300)
    assert result.stdout.split()[-1:] == [str(first.lora_int_id)], result


def test_a_given_id_is_kept_and_never_stands_for_other_weights(upload):
    sql = upload("sql")
    assert [lora_request("sql", sql, 41).lora_int_id for _ in range(2)] == [41, 41]
    for name, adapter in (("chat", upload("chat")), ("sql", upload("sql", "b"))):
        with pytest.raises(ModelstageError, match=r"^bad_setting: lora_id 41 was given to 'sql'"):
            lora_request(name, adapter, lora_id=41)


def test_an_id_that_was_given_away_is_not_chosen(upload, monkeypatch):
    sql = upload("sql")
    taken = lora_request("sql", sql).lora_int_id
    monkeypatch.setattr(adapter_ids, "_holders", {})  # As in another process.
    lora_request("chat", upload("chat"), taken)
    assert lora_request("sql", sql).lora_int_id != taken


def test_a_staged_adapter_meets_the_options_too(upload, tmp_path, caplog):
    staged = stage(upload("sql"), tmp_path / "sql")
    for adapter in (staged.path, staged.manifest.source):
        lora_request("sql", adapter, warm_cache="/warm")
        assert [event["options"] for event in logged(caplog, "options_ignored")] == [["warm_cache"]]
    with pytest.raises(ModelstageError, match=r"^revision_mismatch"):
        lora_request("sql", staged.path, expect_revision="0" * 8)


def test_on_the_cpu_a_token_without_an_adapter_gets_nothing_of_one():
    import torch
    from vllm.lora.layers import BaseLayerWithLoRA, LoRAMapping
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.platforms import current_platform

    from modelstage_vllm.adapters.cpu import shield_base_requests

    model, layer, wrapper = torch.nn.Identity(), BaseLayerWithLoRA(), PunicaWrapperCPU(8, 2, "cpu")
    if current_platform.is_cpu():
        shield_base_requests(model)
    layer.set_mapping(wrapper)
    model.lora_manager = types.SimpleNamespace(modules={"layer": layer})
    model(None)
    wrapper.update_metadata(LoRAMapping((0, 7), (0, 7), is_prefill=True), [7], 2, 100)
    weights, x, ours = torch.ones(1, 1, 4, 4), torch.ones(2, 4), layer.punica_wrapper
    for add, expected in (
        (lambda y: ours.add_lora_linear(y, x, (weights,), (weights,), 1.0, (4,)), 16),
        (lambda y: ours.add_lora_logits(y, x, weights, weights, 1.0), 16),
        (lambda y: ours.add_lora_embedding(y, x, weights), 4),
        (lambda y: ours.add_shrink((y,), x, (weights,), 1.0), 4),
    ):
        add(y := torch.zeros(2, 4))
        assert y.tolist() == [[0] * 4, [expected] * 4]
