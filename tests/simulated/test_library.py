"""On an accelerator, the library gives what the CPU gives each example alone."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoModel

import packing
from packing.core.batch import to_device
from packing.measure.throughput import made_up_features
from packing.models.random_models import tiny_model
from tests.packing.steps.test_step import loop, micro_batches, plain, stepped
from tests.support import (
    distinct_tokens,
    error,
    make_family,
    make_features,
    padded,
    run_alone,
    run_packed,
    run_padded,
    tiny_encoder,
)

pytestmark = pytest.mark.filterwarnings("error::packing.PackingWarning", "ignore:.*slower on a GPU")
FEATURES = make_features([13, 300, 19, 1, 11, 280, 19])  # they make two stacks


def worst(found, wanted):
    return max(error(own.cpu(), other) for own, other in zip(found, wanted, strict=True))


def on_device(batches):
    return [to_device(batch, "sim") for batch in batches]


@contextmanager
def sdpa_calls(monkeypatch):
    calls, attend = [], functional.scaled_dot_product_attention

    def counting(query, *args, **kwargs):
        calls.append(query.shape)
        return attend(query, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(functional, "scaled_dot_product_attention", counting)
        yield calls


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "gemma2", "gpt_oss", "llama4_text"])
def test_isolate_and_autopack(architecture):
    """Grouped heads, learned positions, a window, a softcap, sinks and chunks."""
    model, family = tiny_model(architecture, num_hidden_layers=2), make_family(scale=2) + FEATURES[1:2]
    model.set_attn_implementation("eager")  # transformers' SDPA path drops the softcap
    alone, family_alone = run_alone(model, FEATURES), run_alone(model, family)
    assert worst(run_packed(packing.isolate(model.to("sim")), FEATURES), alone) < 1e-4
    assert worst(run_padded(packing.autopack(model), family, "both"), family_alone) < 1e-4
    how = packing.explain(model)
    assert not how.per_segment or architecture == "llama4_text"
    assert how.computed_tokens == distinct_tokens(family) and [*how.kernels] == ["sdpa"]


@pytest.mark.parametrize("options", [{}, {"architecture": "modernbert", "local_attention": 8, "pad_token_id": 0}])
def test_an_encoder_does_not_see_the_padding_of_a_stack(options):
    model, batch = tiny_encoder(AutoModel, **options), padded(FEATURES)
    del batch["labels"]
    wanted = torch.cat([model(torch.tensor([each["input_ids"]])).last_hidden_state[0] for each in FEATURES]).detach()
    found = packing.autopack(model.to("sim"))(**to_device(batch, "sim")).last_hidden_state.cpu()
    assert error(found[batch["attention_mask"].bool()], wanted) < 1e-4
    assert packing.explain(model).computed_tokens == len(wanted)


def test_a_layer_that_runs_once_per_segment_is_exact_and_says_that_it_is_slow():
    model = tiny_model("lfm2")
    alone = run_alone(model, FEATURES)
    with pytest.warns(packing.PackingWarning, match="slower on a GPU"):
        assert worst(run_packed(packing.isolate(model).to("sim"), FEATURES), alone) < 1e-4


@pytest.mark.parametrize(
    ("options", "prefix"), [({}, 0), ({"sliding_window": 64}, 0), ({"attention_dropout": 0.1}, 0), ({}, 100)]
)
def test_8192_tokens_of_gsm8k_take_at_most_six_calls_a_layer(monkeypatch, options, prefix):
    model = tiny_model("mistral", num_hidden_layers=1, **{"sliding_window": None} | options).to("sim").train()
    features = made_up_features(model, "gsm8k", 8192, rows=1, prefix=prefix)
    packing.autopack(model, check=False)
    with sdpa_calls(monkeypatch) as calls:
        model(**to_device(packing.collate(features), "sim"))
    assert len(calls) <= 6 and sum(shape[0] for shape in calls) == len(features) > 30


def test_a_nan_reaches_no_other_example_through_the_padding_of_a_stack():
    model = packing.isolate(tiny_model("llama").to("sim"), check=False)
    batch = to_device(packing.collate(FEATURES), "sim")
    embeddings = model.get_input_embeddings()(batch["input_ids"]).detach()
    for poisoned, place in enumerate(np.cumsum([len(each["input_ids"]) for each in FEATURES]) - 1):
        given = embeddings.index_fill(1, torch.tensor([place], device="sim"), torch.nan)
        parts = packing.unpack(model(**batch | {"input_ids": None, "inputs_embeds": given}).logits, batch)
        assert [bool(part.isnan().any()) for part in parts] == [each == poisoned for each in range(len(parts))]


@pytest.mark.parametrize("capacity", [None, 20, 1000])
def test_a_step(capacity):
    model = tiny_model("mistral", num_hidden_layers=2).train()
    wanted = plain(model, micro_batches())
    assert worst(stepped(model.to("sim"), on_device(micro_batches()), capacity), wanted) < 1e-4


def test_a_step_under_dropout_has_the_gradient_of_its_own_loss(either_kind):
    """A pass that is recomputed must draw the same dropout again, from the device's generator."""
    model = packing.autopack(tiny_model("gpt2", n_layer=1, resid_pdrop=0.3, attn_pdrop=0.3).to("sim")).train()
    weight, batches = model.transformer.h[0].mlp.c_fc.weight, on_device(micro_batches())

    def loss_at(values):
        with torch.no_grad():
            weight.copy_(values)
        torch.manual_seed(0)
        with packing.step(model, batches, 20):
            return float(loop(model, batches).sum())

    start = weight.detach().clone()
    loss_at(start)
    length = float(weight.grad.norm())
    nudge = 0.01 * weight.grad / length
    assert (loss_at(start + nudge) - loss_at(start - nudge)) / 0.02 == pytest.approx(length, rel=0.01)


def test_a_step_under_autocast_is_as_close_to_fp32_as_the_plain_loop_on_a_cpu():
    model = tiny_model("llama", num_hidden_layers=2).train()
    _, truth = plain(model, micro_batches())
    with torch.autocast("cpu", torch.bfloat16):
        _, on_cpu = plain(model, micro_batches())

    batches, dtypes = on_device(micro_batches()), set()
    packing.autopack(model.to("sim"))
    with packing.step(model, batches, 20):  # its passes are recomputed outside autocast
        for batch in batches:
            with torch.autocast("sim", torch.bfloat16):
                loss = model(**batch).loss
            with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: dtypes.add(call[-1].dtype)):
                loss.backward()
    found = torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])
    assert dtypes == {torch.bfloat16} and (found - truth).norm() < 2 * (on_cpu - truth).norm()


def test_a_call_under_autocast_is_a_new_kind_for_the_self_check():
    model = packing.isolate(tiny_model("llama", num_hidden_layers=1).to("sim"))
    run_packed(model, FEATURES[2:5])
    with torch.autocast("sim", torch.bfloat16):
        run_packed(model, FEATURES[2:5])
    assert [standing.checks for standing in model._packing_isolation.histories.values()] == [1, 1]


def test_examining_and_checking_leave_the_devices_random_state_alone(sim):
    model = tiny_model("gpt2", n_layer=1).to("sim").train()
    torch.rand(3, device="sim")  # away from the state of seed 0, which the check sets
    before = sim.get_rng_state()
    packing.check(packing.isolate(model), max_length=48)
    assert torch.equal(sim.get_rng_state(), before)


def test_check_and_survey_give_the_cpus_verdicts_under_dropout(either_kind):
    model = tiny_model("gpt2", n_layer=1).train()
    recipes = ["naive", "mask_only", "positions_no_cache", "isolate"]

    def findings(model):
        reports = packing.survey(model, recipes=recipes, max_length=48)
        reports["check"] = packing.check(packing.isolate(model), max_length=48)
        return {name: (each.verdict, [found.code for found in each.findings]) for name, each in reports.items()}

    wanted = findings(copy.deepcopy(model))
    assert findings(model.to("sim")) == wanted
    assert [verdict for verdict, _ in wanted.values()] == ["leaks", "differs", "exact", "exact", "exact"]


def test_running_out_of_memory_is_raised_and_not_held_against_a_way_of_packing(sim, either_kind):
    model, family = tiny_model("llama", num_hidden_layers=1).to("sim"), make_family()
    ample, sim.limit = sim.limit, sim.allocated + 100_000
    with pytest.raises(RuntimeError, match=r"out of memory|Tried to allocate"):
        packing.autopack(model)
    sim.limit = ample
    packing.autopack(model)

    asks_too_much = model.model.norm.register_forward_hook(lambda *_: setattr(sim, "limit", 0))
    with asks_too_much, pytest.raises(RuntimeError, match=r"out of memory|Tried to allocate"):
        run_padded(model, family)
    sim.limit = ample
    assert not any(standing.problem for standing in model._packing_isolation.histories.values())
    run_padded(model, family)
    assert packing.explain(model).computed_tokens == distinct_tokens(family)


def test_the_detector_halves_a_real_batch_that_does_not_fit(sim, either_kind):
    model = packing.isolate(tiny_model("llama", num_hidden_layers=1).to("sim"))
    sim.limit = sim.allocated + (4 << 20)
    report = packing.check(model, features=make_features([120] * 8), max_length=1024)
    assert report.verdict == "exact" and report.reach["real_batches"] == 1 and report.unreached
    assert "The memory is too small" in report.notes[0]


def test_a_model_that_needs_a_gpu_and_autocast_is_examined_at_its_first_packed_call():
    def like_flash_attention(hidden):
        if hidden.is_cpu or not torch.is_autocast_enabled("sim"):
            raise RuntimeError("needs a GPU and half precision")
        return hidden

    model = tiny_model("mamba", num_hidden_layers=1)
    model.backbone.norm_f.forward = like_flash_attention
    packing.isolate(model).to("sim")
    with torch.autocast("sim", torch.bfloat16):
        first, second = (run_packed(model, [*make_features([13], seed=n), *FEATURES[2:5]])[0] for n in (1, 2))
    assert torch.equal(first[13:], second[13:])
