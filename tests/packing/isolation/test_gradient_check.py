"""The self-check compares gradients, so it finds a module whose forward pass is right and whose backward is not."""

import copy

import pytest
import torch
from torch import nn

import packing
from packing.models.random_models import tiny_model
from tests.support import distinct_tokens, error, make_family, padded, run_alone, run_packed, run_padded

pytestmark = pytest.mark.filterwarnings("error::packing.PackingWarning")

FAMILY = make_family()


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(1, keepdim=True)


class MixesOnlyBackward(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return self.inner(CentredGradient.apply(hidden))


@pytest.fixture(params=[None, False, True], ids=["plain", "checkpointed", "reentrant"])
def untouched(request):
    model = tiny_model("llama", num_hidden_layers=2).train()
    model.model.layers[1].mlp = MixesOnlyBackward(model.model.layers[1].mlp)
    if request.param is not None:
        model.gradient_checkpointing_enable({"use_reentrant": request.param})
    return model


def test_a_padded_batch_runs_unpacked(untouched):
    wanted = run_padded(untouched, FAMILY)
    assert error(run_padded(packing.autopack(copy.deepcopy(untouched), check=False), FAMILY)[2], wanted[2]) > 1e-3
    with pytest.warns(packing.PackingWarning, match="packing changes the model's gradients"):
        assert max(map(error, run_padded(packing.autopack(untouched), FAMILY), wanted)) < 1e-5


def test_a_packed_row_runs_once_per_example(untouched):
    wanted = run_alone(untouched, FAMILY)
    with pytest.warns(packing.PackingWarning, match="once per example.*gradients"):
        assert max(map(error, run_packed(packing.isolate(untouched), FAMILY), wanted)) < 1e-4


def test_a_step_of_single_examples_does_not_join_them(untouched):
    def gradients(model, step):
        batches = [padded([feature]) for feature in FAMILY]
        with step(model, batches):
            for batch in batches:
                model(**batch).loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    wanted = gradients(copy.deepcopy(untouched), lambda *_: torch.enable_grad())
    assert error(gradients(packing.autopack(copy.deepcopy(untouched), check=False), packing.step), wanted) > 1e-3
    with pytest.warns(packing.PackingWarning, match="packing changes the model's gradients"):
        assert error(gradients(untouched, packing.step), wanted) < 1e-5


def test_a_model_that_returns_only_its_loss(untouched):
    forward = untouched.forward
    untouched.forward = lambda **inputs: {"loss": forward(**inputs).loss} if "labels" in inputs else forward(**inputs)
    with pytest.warns(packing.PackingWarning, match="packing changes the model's gradients"):
        packing.autopack(untouched)(**padded(FAMILY))


def test_the_jobs_own_gradients_hooks_and_graphs_are_not_touched():
    model, seen = packing.autopack(tiny_model("llama", num_hidden_layers=2)).train(), []
    source = torch.ones(64, requires_grad=True)
    steering = source.exp()  # a part of the job's own graph, whose backward pass needs a saved tensor
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + steering)
    weight = model.lm_head.weight
    weight.grad = earlier = torch.ones_like(weight)
    weight.register_hook(seen.append)

    loss = model(**padded(FAMILY)).loss
    assert weight.grad is earlier and (earlier == 1).all() and source.grad is None and not seen
    loss.backward()
    assert len(seen) == 1 and source.grad.any()
    assert packing.explain(model).computed_tokens == distinct_tokens(FAMILY)


def test_a_doubt_about_the_loss_does_not_spare_the_gradients(untouched):
    def forward(input_ids, **inputs):
        logits = own_forward(input_ids, **inputs).logits
        return {"logits": logits, "loss": logits.square().mean()}  # padding counts toward it

    own_forward, untouched.forward = untouched.forward, forward
    with pytest.warns(packing.PackingWarning) as said:
        packing.isolate(untouched)(**packing.collate(FAMILY))
    assert any("once per example" in str(each.message) and "gradients" in str(each.message) for each in said)
