"""A tensor counts as dropped only where vLLM's `AutoWeightsLoader` would never use it."""

import re
from pathlib import Path

import pytest

from testbed.engine import on_gpu

pytestmark = [pytest.mark.contract, pytest.mark.engine]

NAMES = {"kept.weight", "old_tower.weight", "unwanted.weight"}
DROPPED = NAMES - {"kept.weight"}


@pytest.fixture(scope="module")
def classes():
    import torch
    from vllm.model_executor.models.utils import AutoWeightsLoader, StageMissingLayer, WeightsMapper

    class Plain(torch.nn.Module):
        hf_to_vllm_mapper = WeightsMapper(orig_to_new_prefix={"unwanted.": None, "old_tower.": "tower."})

        def __init__(self):
            super().__init__()
            self.kept, self.spare = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
            self.tower = StageMissingLayer("tower", torch.nn.Linear(1, 1, bias=False))

        def load_weights(self, weights):
            loader = AutoWeightsLoader(self)
            return loader.load_weights(weights, mapper=self.hf_to_vllm_mapper)

    class RenamesFirst(Plain):
        def load_weights(self, weights):
            weights = ((name.replace("unwanted", "spare"), tensor) for name, tensor in weights)
            return AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)

    class RenamesForItsParent(Plain):
        def load_weights(self, weights):
            return super().load_weights((name.replace("old_tower", "spare"), t) for name, t in weights)

    class ChangesItsMapper(Plain):
        def load_weights(self, weights):
            self.hf_to_vllm_mapper |= WeightsMapper(orig_to_new_prefix={"unwanted.": "spare."})
            return AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)

    class UsesAnotherMapper(Plain):
        def load_weights(self, weights):
            mapper = WeightsMapper(orig_to_new_prefix={"unwanted.": "spare.", "old_tower.": None})
            return AutoWeightsLoader(self).load_weights(weights, mapper=mapper)

    return {kind.__name__: kind for kind in (Plain, *Plain.__subclasses__())}


def load(model):
    """The names that we would skip, and the parameters that vLLM fills when it is given all."""
    import torch

    from modelstage_vllm.loader.filters import dropped_by

    skipped = set(filter(dropped_by(model), NAMES))
    return skipped, model.load_weights((name, torch.ones(1, 1)) for name in sorted(NAMES))


def test_what_a_mapper_drops_and_a_missing_tower_are_skipped(classes):
    assert load(classes["Plain"]()) == (DROPPED, {"kept.weight"})


@pytest.mark.parametrize(
    "name", ["RenamesFirst", "RenamesForItsParent", "ChangesItsMapper", "UsesAnotherMapper"]
)
def test_nothing_is_skipped_for_a_model_that_can_get_round_its_mapper(classes, name):
    assert load(classes[name]()) == (set(), {"kept.weight", "spare.weight"})


def test_vllm_still_has_the_drafts_that_we_know():
    import vllm

    from modelstage_vllm.loader.filters import NAMED, NUMBERED

    root = Path(vllm.__file__).parent
    files = [path for folder in ("models", "model_executor/models") for path in (root / folder).rglob("*.py")]
    found = {name for path in files for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE)}
    newer = set() if on_gpu() else {"NemotronShortcutMTP", "Step5MTP"}  # Than the CPU build.
    assert (NAMED | NUMBERED).keys() - found <= newer
