"""The worked example, λ by layer and the gradient's error, each against torch's own results."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.nn.functional import cosine_similarity, scaled_dot_product_attention

import packing
from packing.core.segments import Segments
from packing.measure.attention import Head, by_layer
from packing.measure.divergence import RightGradient
from packing.models.experiments import copy_sharing_weights
from packing.models.random_models import tiny_model
from packing.recipes import RECIPES
from tests.support import make_features

FEATURES = make_features([5, 60, 9, 3])


@given(arrays(np.int64, (3, 4, 2), elements=st.integers(-9, 9)), st.booleans())
def test_every_number_of_one_head_is_torchs_and_the_identity_holds(numbers, isolated):
    head, (q, k, v) = Head.attend(*numbers, Segments([2, 2]), isolated), torch.tensor(numbers).double()[:, None]
    mask = torch.block_diag(*[torch.ones(2, 2)] * 2).tril().bool() if isolated else torch.ones(4, 4).tril().bool()
    weights = scaled_dot_product_attention(q, k, torch.eye(4).double()[None], mask)[0]
    alone = [
        scaled_dot_product_attention(*own, is_causal=True)
        for own in zip(*(x.split(2, 1) for x in (q, k, v)), strict=True)
    ]
    assert np.allclose(head.scores, (q @ k.mT)[0] / 2**0.5) and np.allclose(head.weights, weights)
    assert np.allclose(head.output, scaled_dot_product_attention(q, k, v, mask)[0])
    assert np.allclose(head.alone, torch.cat(alone, 1)[0]) and np.allclose(head.taken[2:], weights[2:, :2].sum(1))
    assert np.allclose(head.output, (1 - head.taken[:, None]) * head.alone + head.taken[:, None] * head.others)


def test_lambda_and_the_error_by_layer():
    model = tiny_model("llama", attn_implementation="eager")
    found, ids = by_layer(model, FEATURES[:2]), packing.collate(FEATURES[:2])["input_ids"]
    naive = model(ids, output_attentions=True, output_hidden_states=True)
    alone = model(ids[:, 5:], output_hidden_states=True).hidden_states[1][0]
    assert np.allclose(
        found.taken, [layer[0, :, 5:, :5].sum(-1).mean().item() for layer in naive.attentions], atol=1e-6
    )
    first = ((naive.hidden_states[1][0, 5:] - alone).norm(dim=-1) / alone.norm(dim=-1)).mean().item()
    assert found.error[0] == pytest.approx(first, rel=1e-3) and (found.taken_by_first_token < found.taken).all()


def whole_gradient(model, batches):
    model = copy.deepcopy(model)
    targets = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    loss = sum(model(**batch).loss * n for batch, n in zip(batches, targets, strict=True) if n) / sum(targets)
    loss.backward()
    return loss.item(), {name: weight.grad.double().flatten() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_gradients_angle_and_errors_are_those_of_whole_gradients(architecture):
    model, naive = tiny_model(architecture), RECIPES["naive"].collate(FEATURES)
    alone = [{name: torch.tensor([values]) for name, values in feature.items()} for feature in FEATURES]
    (loss_alone, wanted), (loss, found) = whole_gradient(model, alone), whole_gradient(model, [naive])
    right = RightGradient(model, FEATURES)
    way = right.compare(model, naive, slice(5, 65))

    def joined(gradients, part=""):
        return torch.cat([value for name, value in gradients.items() if part in name])

    def distance(part=""):
        return ((joined(found, part) - joined(wanted, part)).norm() / joined(wanted, part).norm()).item()

    angle = cosine_similarity(joined(found), joined(wanted), 0).acos().rad2deg().item()
    numbers = [right.loss, way.loss, way.angle, way.error, way.by_layer[1]]
    assert numbers == pytest.approx([loss_alone, loss, angle, distance(), distance(".1.")], rel=1e-3) and angle > 5
    assert way.by_token[:5].all() and not way.by_token[65:].any()

    correct = right.compare(packing.isolate(copy_sharing_weights(model)), packing.collate(FEATURES), slice(5, 65))
    assert correct.angle < 0.01 and correct.error < 1e-4 and not correct.by_token[:5].any()
    assert all(weight.grad is None for weight in model.parameters())
