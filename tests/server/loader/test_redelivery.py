"""A model may take a damaged tensor a second time only if that is seen to replace the first."""

import pytest
import torch

from modelstage import ModelstageError, Reason
from modelstage_vllm.loader.redelivery import Redelivery

DAMAGE = ModelstageError(Reason.CONTENT_MISMATCH, "Bytes 0-9 of s3://b/k do not match.", "Upload it again.")
REFUSAL = r"^content_mismatch: Bytes 0-9 of s3://b/k .* had received w already, and could not take it again"


def deliver(model, consume, again=None):
    again = again or Redelivery(model)

    def stream():
        with again.of("w", DAMAGE):
            yield torch.ones(4, 4)

    with again.naming_failures():
        for tensor in stream():
            consume(tensor)


def test_a_copy_into_a_slice_of_a_parameter_is_enough():
    model = torch.nn.Linear(4, 8)
    deliver(model, lambda tensor: model.weight.data.narrow(0, 4, 4).copy_(tensor))
    assert model.weight[4:].eq(1).all()


def test_a_model_that_keeps_it_for_later_or_fails_on_it_is_refused():
    model = torch.nn.Linear(4, 8)
    for consume in ([].append, lambda tensor: tensor.clone().add_(1), model.weight.data.copy_):
        with pytest.raises(ModelstageError, match=REFUSAL):
            deliver(model, consume)


def test_a_parameter_that_the_load_has_replaced_does_not_count():
    """As when a layer is quantized once its weights are in."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, device="meta"), torch.nn.LayerNorm(4))
    again = Redelivery(model)
    model[0].weight = torch.nn.Parameter(torch.zeros(4, 4, dtype=torch.float8_e4m3fn), requires_grad=False)
    with pytest.raises(ModelstageError, match=REFUSAL):
        deliver(model, model[0].weight.data.copy_, again)


def test_without_a_model_it_is_not_handed_over():
    seen = []
    with pytest.raises(ModelstageError, match=REFUSAL):
        deliver(None, seen.append)
    assert seen == []
