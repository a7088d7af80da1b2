"""Reloads through vLLM's own function, which reaches the loader in one way before 0.36 and another since."""

import types
from pathlib import Path

import pytest

from modelstage import ModelstageError, stage
from testbed import models
from testbed.checkpoints import INDEX, read_files, shard_names, to_json, write_files
from testbed.engine import on_gpu
from testbed.evidence import sealed
from tests.contract.checkpoints import CHECKPOINTS
from tests.contract.test_loader import loader, local_tensors, model_config

pytestmark = [pytest.mark.contract, pytest.mark.engine]


class Engine:
    """A model that keeps what it is handed, loaded from a staged directory."""

    def __init__(self, staged, draft=False, **options):
        import torch
        from vllm.config import LoadConfig

        class Model(torch.nn.Module):
            def load_weights(self, weights):
                self.received = dict(weights)

            def forward(self):
                return "an answer"

        self.model, extra = Model(), {"modelstage": options}
        self.config = types.SimpleNamespace(
            model_config=model_config(staged.path),
            load_config=LoadConfig(load_format="modelstage", model_loader_extra_config=extra),
            parallel_config=None,
            lora_config=None,
            device_config=types.SimpleNamespace(device="cpu"),
        )
        first = loader(**extra)
        first._is_draft = draft
        first.load_weights(self.model, self.config.model_config)
        self.model.received = None

    def reload(self, path=None, checkpoint_format=True):
        from vllm.model_executor.model_loader.reload.inplace import reload_weights

        reload_weights(self.config, self.model, None, path and str(path), checkpoint_format)


@pytest.fixture
def publish(tmp_path):
    """publish(name, edit) stages a tiny Llama with other weights than those of any other name."""

    def publish(name, edit=sealed):
        files = read_files(models.llama())
        last = shard_names(files)[-1]
        source = write_files(
            edit(files | {last: files[last][:-2] + name[:2].encode()}), tmp_path / f"{name}-source"
        )
        return stage(source.as_uri(), tmp_path / name)

    return publish


def test_another_model_that_meets_the_demands_is_loaded(publish):
    import torch

    engine = Engine(first := publish("first"), verify="require", expect_revision=first.revision, pin="")
    engine.reload(publish("second").path)
    assert engine.model.received.keys() == local_tensors().keys()
    assert b"se" in {bytes(t.flatten()[-1:].view(torch.uint8)) for t in engine.model.received.values()}
    engine.reload()


REFUSALS = {
    "a pinned revision": ("revision_mismatch", lambda first: {"expect_revision": first.revision}, sealed),
    "a pinned digest": ("digest_mismatch", lambda first: {"expect_digest": first.digest}, sealed),
    "no evidence": ("evidence_missing", lambda _: {"verify": "require"}, dict),
    "another tokenizer": ("wrong_kind", lambda _: {}, lambda files: files | {"tokenizer_config.json": b"{}"}),
}


@pytest.mark.parametrize("case", [*REFUSALS, "a URI", "staged again", "a lost shard", "a kernel's format"])
def test_a_refusal_touches_nothing(case, publish, tmp_path):
    reason, options, edit = REFUSALS.get(case, (None, lambda _: {}, sealed))
    engine, second = Engine(first := publish("first"), **options(first)), publish("second", edit)
    path = {"a URI": "s3://models/llama", "staged again": None}.get(case, second.path)
    if case == "staged again":
        stage(second.manifest.source, first.path)
    if case == "a lost shard":
        (tmp_path / "second-source" / second.main_shards[-1]).unlink()
    with pytest.raises(ModelstageError, match="is refused, and no weight has changed") as refusal:
        engine.reload(path, case != "a kernel's format")
    others = {
        "a lost shard": "source_changed",
        "a URI": "not_staged",
        "staged again": "revision_mismatch",
        "a kernel's format": "wrong_kind",
    }
    assert refusal.value.reason.slug == (reason or others[case])
    assert (engine.model.received, engine.model()) == (None, "an answer")
    assert engine.config.model_config.model == str(first.path)


def test_a_draft_that_is_reloaded_first_refuses_what_its_target_would(publish):
    target = Engine(first := publish("first"))
    target.model.secondary_weights = ["a second source"]
    draft = Engine(first, draft=True)
    with pytest.raises(ModelstageError, match=f"would go on taking some of its weights from {first.path}"):
        draft.reload(publish("second").path)
    assert draft.model.received is None


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_model_that_fails_in_a_reload_answers_no_more(error, publish):
    def load_weights(_, weights):
        next(weights)
        raise error

    engine = Engine(publish("first"))
    type(engine.model).load_weights = load_weights
    with pytest.raises((ModelstageError, KeyboardInterrupt)):
        engine.reload()
    with pytest.raises(ModelstageError, match=f"A reload failed halfway: {error.__name__}"):
        engine.model()


def probe_cases(folder):
    from safetensors.torch import load, save

    files = read_files(models.with_draft(models.TINY, vocabulary=512))
    tensors = {name: tensor for path in shard_names(files) for name, tensor in load(files.pop(path)).items()}
    draft = {name: tensors.pop(name) for name in list(tensors) if "mtp" in name}
    files |= {"model.safetensors": save(tensors), "mtp.safetensors": save(draft)}
    files[INDEX] = to_json({"weight_map": dict.fromkeys(tensors, "model.safetensors")})
    inside = stage(write_files(sealed(files), folder / "mimo").as_uri(), folder / "inside")

    def staged(name, source):
        return stage(
            write_files(sealed(read_files(source)), folder / f"{name}-source").as_uri(), folder / name
        )

    eagle = CHECKPOINTS["eagle3"]
    apart = eagle.arguments(staged("eagle", eagle.build(folder / "built")).path)
    target = staged("target", Path(apart["model"]))

    def case(model, classes, speculative):
        pins = {"modelstage": {"expect_revision": model.revision, "expect_digest": model.digest}}
        arguments = {"model": str(model.path), "load_format": "modelstage", "model_loader_extra_config": pins}
        arguments["speculative_config"] = speculative
        return {"layout": {}, "classes": classes, "reload": True, "arguments": arguments}

    return {
        "inside": case(
            inside, ["MiMoForCausalLM", "MiMoMTPModel"], {"method": "mtp", "num_speculative_tokens": 1}
        ),
        "apart": case(target, eagle.classes, apart["speculative_config"]),
    }


if on_gpu():  # The CPU build is older, and reloads no draft.

    @pytest.mark.parametrize(("where", "tensor"), [("inside", "input_proj"), ("apart", "fc")])
    def test_a_draft_is_reloaded_from_its_own_files_under_its_own_policy(where, tensor, probed):
        (outcome,) = probed[__name__][1][where]
        assert "loaded" in outcome, outcome
        (name,) = (name for name in outcome["loaded"] if name.endswith(f".{tensor}.weight"))
        assert outcome["reloaded"][name] == outcome["loaded"][name]
        assert any(listed.endswith(f"{tensor}.weight") for listed in outcome["listed"])
