"""Faults of the loss and of the backward pass, under logits that are right."""

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.integrations.neftune import activate_neftune

import packing
from packing.core.collate import pad
from packing.models.random_models import tiny_config, tiny_model
from tests.harness.memory import peak_bytes
from tests.packing.detector.support import check, codes, llama
from tests.support import make_features


def cross_entropy(logits, labels, ahead=1, **options):
    return functional.cross_entropy(logits[0, :-ahead].float(), labels[0, ahead:], **options)


def with_gradient_times(factor, **options):
    def forward(model, batch):
        logits = model(**batch).logits
        loss = cross_entropy(logits, batch["labels"], **options)
        return loss.detach() + factor * (loss - loss.detach()), logits

    return forward


@pytest.mark.sample(every=5)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("factor", "smoothing"), [(-1, 0), (0.5, 0), (0, 0), (-1, 0.1)])
def test_a_gradient_that_is_not_the_losses(factor, smoothing, dtype):
    report = check(llama().to(dtype), forward=with_gradient_times(factor, label_smoothing=smoothing))
    assert (report.verdict, codes(report)) == ("differs", ["gradients_differ"]), str(report)


def test_the_parameter_whose_gradient_is_lost_is_named():
    def forward(model, batch):
        with model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.detach()):
            return model(**batch)

    (found,) = check(llama(), forward=forward).findings
    assert found.code == "gradients_differ" and found.layer.startswith("model.layers.0")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_mask_that_is_missing_when_a_layer_is_recomputed(reentrant):
    model, held = llama().train(), {}
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | held), with_kwargs=True)

    def forward(model, batch):
        example = batch["seq_idx"][0]
        held["attention_mask"] = (example[:, None] == example).tril()[None, None]
        causal = torch.ones_like(held["attention_mask"]).tril()
        output = model(batch["input_ids"], causal, batch["position_ids"], labels=batch["labels"])
        held.clear()
        return output

    report = check(model, forward=forward)
    assert (report.verdict, codes(report)) == ("differs", ["recomputation"]), str(report)


class TwoAhead(transformers.LlamaForCausalLM):
    stops_at_boundaries = False

    def forward(self, input_ids=None, labels=None, position_ids=None, **inputs):
        output = super().forward(input_ids=input_ids, labels=labels, position_ids=position_ids, **inputs)
        if labels is not None:
            labels = labels.masked_fill(position_ids < 2, -100) if self.stops_at_boundaries else labels
            summed = cross_entropy(output.logits, labels, ahead=2, reduction="sum")
            output.loss = output.loss + summed / (labels[0, 2:] != -100).sum().clamp(min=1)
        return output


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(("stops", "wanted"), [(False, ["loss_crosses"]), (True, [])])
def test_a_loss_that_looks_two_tokens_ahead(stops, wanted):
    torch.manual_seed(0)
    model = TwoAhead(tiny_config("llama", num_hidden_layers=2)).eval()
    model.stops_at_boundaries = stops
    report = check(packing.isolate(model))
    assert codes(report) == wanted, str(report)


def test_a_backward_pass_that_raises_is_inconclusive():
    def forward(model, batch):
        def refuse(_):
            raise RuntimeError("no backward kernel")

        output = model(**batch)
        output.logits.register_hook(refuse)
        return output

    report = check(llama(), forward=forward)
    assert report.verdict == "inconclusive" and "backward pass raises" in report.findings[0].evidence


def test_the_users_gradients_and_optimiser_hooks_are_untouched():
    model, scale, steps = llama(), torch.ones((), requires_grad=True), []
    weight = model.lm_head.weight
    weight.grad = gradient = torch.ones_like(weight)
    weight.register_post_accumulate_grad_hook(steps.append)
    report = check(model, forward=lambda model, batch: model(**batch).loss * scale)
    assert report.verdict == "exact" and report.measurements["gradient_error"] < 1e-4
    assert weight.grad is gradient and (gradient == 1).all() and scale.grad is None and not steps
    assert model.model.norm.weight.grad is None
    weight.sum().backward()
    assert len(steps) == 1


def test_the_gradients_are_never_held_together_and_reach_no_hook():
    model, seen = tiny_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=12), []
    for parameter in model.parameters():
        parameter.register_hook(seen.append)
    with peak_bytes(model.device) as peak:
        report = packing.check(model, features=make_features([4, 5]), max_length=9)
    assert report.checks["gradients"] == "pass" and not seen
    assert peak() < sum(parameter.nbytes for parameter in model.parameters()) / 2


@pytest.mark.sample(every=3)
@pytest.mark.parametrize(
    ("collate", "isolated", "wanted"), [(None, False, ["neftune"]), (None, True, []), (pad, False, [])]
)
def test_neftune_must_keep_its_strength(collate, isolated, wanted):
    model = packing.isolate(llama().train()) if isolated else llama().train()
    activate_neftune(model, 5.0)
    report = check(model, collate)
    assert codes(report) == wanted, str(report)
    assert model.get_input_embeddings().neftune_noise_alpha == 5.0


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("collate", [packing.collate, pad])
def test_a_prefix_that_autopack_shares_is_no_leak(collate, dtype):
    features = [{"input_ids": [*range(20, 40), last, last + 1, 2]} for last in (50, 60, 70)]
    model = packing.autopack(llama().to(dtype))
    model(**collate(features))
    assert packing.explain(model).computed_tokens == 29
    report = check(model, collate, features=features)
    assert report.verdict == "exact", str(report)
