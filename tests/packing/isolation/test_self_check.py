"""Real calls are compared with the untouched model, and one that cannot be packed exactly runs unpacked."""

import copy
import random
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import packing
from packing.isolation import dispatch
from packing.isolation.verify import PackingDiffers, verify_call
from packing.models.random_models import tiny_config, tiny_model
from tests.harness.memory import peak_bytes
from tests.support import (
    distinct_tokens,
    error,
    make_family,
    make_features,
    on_two_ranks,
    padded,
    run_alone,
    run_packed,
    run_padded,
    tiny_encoder,
)

pytestmark = pytest.mark.filterwarnings("error::packing.PackingWarning")

FAMILY = make_family()
BATCH = padded(FAMILY)
DISTINCT = distinct_tokens(FAMILY)


@pytest.fixture(scope="module")
def originals():
    model = tiny_model("llama", num_hidden_layers=2)
    return model, packing.autopack(copy.deepcopy(model))


@pytest.fixture
def models(originals):
    """Untouched and autopacked."""
    return copy.deepcopy(originals)


@pytest.fixture
def checks(monkeypatch):
    made, check = [], verify_call
    monkeypatch.setattr(dispatch, "verify_call", lambda call, *rest: (made.append(call.mode), check(call, *rest)))
    return made


def computed(model):
    return packing.explain(model).computed_tokens


def assert_steps_aside(untouched, model, why, batch=BATCH):
    """With the untouched model's result, and with one warning in several calls."""
    with pytest.warns(packing.PackingWarning, match=f"ran unpacked, because .*{why}") as said:
        found = [model(**batch) for _ in range(6)]
    assert [warning.category for warning in said].count(packing.PackingWarning) == 1
    wanted = untouched(**batch)
    assert all(torch.equal(each[0], wanted[0]) and torch.equal(each[1], wanted[1]) for each in found)


def test_the_first_call_of_each_kind_is_checked_and_then_one_now_and_then(models, checks):
    _, model = models
    small = padded(make_features([3, 2]))
    other_kinds = [
        lambda: model(**padded(make_features([3, 2]), "left")),
        lambda: model(small["input_ids"], small["attention_mask"]),
        lambda: model.train()(**small),
        lambda: model(**small, logits_to_keep=0),
    ]
    with torch.no_grad():
        for _ in range(210):
            model(**small)
        assert len(checks) == 2
        for number, call in enumerate(other_kinds, 3):
            call(), call()
            assert len(checks) == number
        for _ in range(3):  # a hook that is made anew for each call is still the same kind
            with model.model.norm.register_forward_hook(lambda *_: None):
                model(**small)
        assert len(checks) == 7
        packing.autopack(model, check=False)(**small)
        assert len(checks) == 7


class Counting(nn.Module):
    """It has state of each sort, and noise whose rate is no attribute."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("queue", torch.zeros(300, 300))

    def forward(self, hidden):
        self.calls += 1
        self.queue += 1
        random.random(), np.random.rand()
        return functional.dropout(hidden, 0.2, self.training)


def test_the_check_leaves_no_trace():
    def traces(check):
        model = tiny_model("llama", num_hidden_layers=2, attention_dropout=0.1)
        counting = model.model.layers[0].mlp = Counting()
        packing.autopack(model, check=check).train()
        seen, counts = [], {"calls": 0}

        def note(_, __, hidden):
            seen.append(hidden.shape)
            counts["calls"] += 1

        model.model.norm.register_forward_hook(note)
        transformers.set_seed(0)
        model(**BATCH).loss.backward()
        state = [random.random(), np.random.rand(), torch.rand(1).item(), counting.calls, counting.queue.sum().item()]
        weights = [parameter.grad.tolist() for parameter in model.parameters() if parameter.grad is not None]
        return state, weights, seen, counts, counting.training, packing.explain(model).totals

    assert traces(check=True) == traces(check=False)


@pytest.mark.parametrize("packed", [False, True])
def test_the_check_adds_nothing_to_the_peak_memory(packed):
    [prompt] = make_features([100])
    answers = [{name: [*values, *[20 + n] * (n + 1)] for name, values in prompt.items()} for n in range(8)]
    batch, peaks = packing.collate(answers) if packed else padded(answers), []
    for check in (False, True):
        model = packing.autopack(tiny_model("llama", vocab_size=8192, num_hidden_layers=2), check=check).train()
        with peak_bytes(model.device) as peak:
            model(**batch).loss.backward()
        peaks.append(peak())
    assert 0 < peaks[1] <= peaks[0]


def test_a_token_that_mixes_examples_is_found_on_a_batch_without_it():
    options = {"token_dropout": True, "mask_token_id": 4, "pad_token_id": 0, "position_embedding_type": "rotary"}
    untouched = tiny_encoder(transformers.AutoModelForMaskedLM, "esm", **options)
    model, batch = packing.autopack(copy.deepcopy(untouched)), copy.deepcopy(BATCH)
    model(**batch)
    batch["input_ids"][0, 2:6] = 4
    real = batch["attention_mask"].bool()
    assert error(model(**batch).logits[real], untouched(**batch).logits[real]) < 1e-5
    assert [*packing.explain(model).per_segment] == ["esm.embeddings"] and computed(model) == real.sum()


@pytest.mark.parametrize(
    "mix",
    [
        lambda ids, hidden: hidden * 2 if (ids == 4).any() else hidden,
        lambda ids, hidden: hidden + (ids == 4).cumsum(1)[..., None],
        lambda ids, hidden: torch.where((ids == 4)[..., None], hidden.mean(1, keepdim=True), hidden),
    ],
)
def test_so_is_mixing_in_a_real_call_that_changes_nothing_yet(models, mix):
    for model in models:
        model.model.embed_tokens.register_forward_hook(lambda _, args, hidden: mix(args[0], hidden))
    assert_steps_aside(*models, "it computes across the whole row")
    with pytest.warns(packing.PackingWarning, match="once per example"):
        assert max(map(error, run_packed(models[1], FAMILY), run_alone(models[0], FAMILY))) < 1e-4


def double_the_first_row(_, __, hidden):
    hidden[0] *= 2


@pytest.mark.parametrize(
    "hook",
    [
        lambda _, __, hidden: hidden + torch.arange(6)[:, None, None],
        lambda _, __, hidden: hidden.view(6, 19, 64),
        double_the_first_row,
    ],
)
@pytest.mark.parametrize("hook_first", [False, True])
def test_a_hook_by_row_steps_aside_and_slows_no_later_call(models, hook, hook_first):
    handles = [model.model.layers[0].register_forward_hook(hook) for model in models]
    if hook_first and hook is double_the_first_row:
        packing.autopack(models[1])
    assert_steps_aside(*models, "hook")
    handles[1].remove()
    models[1](**BATCH)
    assert computed(models[1]) == DISTINCT and packing.explain(models[1]).one_pass


@pytest.mark.parametrize("keep", [lambda hidden: hidden, lambda hidden: torch.tensor(hidden.detach().tolist())])
def test_a_hook_that_keeps_values_gets_them_in_the_batchs_shape(models, keep):
    kept = []
    models[1].model.layers[0].register_forward_hook(lambda _, __, hidden: kept.append(keep(hidden)))
    assert_steps_aside(*models, "a hook keeps values")
    assert [each.shape for each in kept] == [(6, 19, 64)] * 6


def test_hooks_that_packing_does_not_disturb_are_packed(models):
    for model in models:
        model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden.mul_(2) + 1)
        model.lm_head.register_forward_hook(lambda _, __, logits: logits + torch.arange(6)[:, None, None])
    assert error(models[1](**BATCH).loss, models[0](**BATCH).loss) < 1e-5 and computed(models[1]) == DISTINCT


def test_a_packed_row_that_cannot_be_run_rightly_is_refused(models):
    _, model = models
    batch = packing.collate(FAMILY)
    with pytest.raises(packing.PackingError, match=r"torch\.func"):
        torch.func.grad(lambda weights: torch.func.functional_call(model, weights, (), batch).loss)({})
    model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden.view(6, 19, 64))
    with pytest.raises(packing.PackingError, match=r"cannot be run exactly.*hook.*padded batches"):
        model(**batch)


def test_gradients_of_hidden_states(models):
    assert_steps_aside(*models, "hidden states", BATCH | {"output_hidden_states": True})
    with torch.no_grad():
        models[1](**BATCH, output_hidden_states=True)
    assert computed(models[1]) == DISTINCT
    shapes = []
    models[1].model.norm.register_full_backward_hook(lambda _, __, gradient: shapes.append(gradient[0].shape))
    models[1](**BATCH).loss.backward()
    assert shapes == [(6, 19, 64)]


def test_per_sample_gradients(models):
    def per_sample(model):
        def loss(weights, ids):
            return torch.func.functional_call(model, weights, (ids[None],), {"labels": ids[None]}).loss

        model.set_attn_implementation("eager")
        weights = {"lm_head.weight": model.lm_head.weight.detach()}
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, BATCH["input_ids"])["lm_head.weight"]

    with pytest.warns(packing.PackingWarning, match=r"torch\.func"):
        assert torch.equal(*map(per_sample, models))


@pytest.mark.parametrize("mask", [BATCH["attention_mask"] * 0.5, (BATCH["attention_mask"] - 1) * 10_000])
def test_a_mask_that_is_not_understood(models, mask):
    assert_steps_aside(*models, "not a 2D padding mask", BATCH | {"attention_mask": mask})


def test_prefix_tuning(models):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    tuned = [(torch.manual_seed(0), peft.get_peft_model(model, config))[1] for model in models]
    assert_steps_aside(*tuned, "a tuned prefix")


class CallsItsBodyTwice(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **inputs):
        backwards = self.model(input_ids.flip(1), None if attention_mask is None else attention_mask.flip(1))
        output = super().forward(input_ids, attention_mask, **inputs)
        output.logits = output.logits + backwards[0].flip(1)[..., :1]
        return output


class AveragesOverAllSlots(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **inputs):
        output = super().forward(input_ids, attention_mask, labels=labels, **inputs)
        output["loss"] = output.logits.square().mean()
        return output


@pytest.mark.parametrize(
    ("kind", "why"), [(CallsItsBodyTwice, "body twice"), (AveragesOverAllSlots, "the model's loss")]
)
def test_a_forward_of_its_own(kind, why):
    untouched = kind(tiny_config("llama", num_hidden_layers=1)).eval()
    model = packing.autopack(copy.deepcopy(untouched))
    assert_steps_aside(untouched, model, why)
    if kind is AveragesOverAllSlots:  # nothing else catches this one
        assert error(packing.autopack(model, check=False)(**BATCH).loss, untouched(**BATCH).loss) > 1e-3


def test_a_span_loss_over_all_slots():
    untouched = tiny_encoder(transformers.AutoModelForQuestionAnswering, initializer_range=0.2)
    batch = {"start_positions": torch.arange(6) % 3, "end_positions": torch.full((6,), 3)}
    batch |= {name: BATCH[name] for name in ("input_ids", "attention_mask")}
    assert_steps_aside(untouched, packing.autopack(copy.deepcopy(untouched)), "the model's loss", batch)


class WrongInOnePlace(nn.Module):
    """It spoils the sixth of twelve examples of 8 tokens, and only if they are in one row."""

    def forward(self, hidden):
        return hidden + (torch.arange(96) // 8 == 5)[:, None] if hidden.shape[1] == 96 else hidden


def test_a_difference_is_not_overruled_by_other_examples_that_agree():
    untouched = tiny_model("llama", num_hidden_layers=1)
    untouched.model.layers[0].mlp = WrongInOnePlace()
    model = packing.autopack(copy.deepcopy(untouched), share_prefixes=False)
    assert_steps_aside(untouched, model, "changes the model's logits", padded(make_features([8] * 12), spare=8))


def test_a_packed_row_that_was_refused_as_wrong_is_not_trusted_later(models, monkeypatch):
    def wrong(*_):
        raise PackingDiffers("packing changes the model's logits")

    monkeypatch.setattr(dispatch, "verify_call", wrong)
    for _ in range(2):
        with pytest.raises(packing.PackingError, match="cannot be run exactly, because packing changes"):
            models[1](**packing.collate(FAMILY))
        monkeypatch.undo()


def test_odd_calls_do_not_slow_the_later_ones(models):
    _, model = models
    holes, invalid = copy.deepcopy(BATCH), copy.deepcopy(BATCH)
    holes["attention_mask"][0, 3], invalid["labels"][0, 3] = 0, -1
    for _ in range(6):
        with warnings.catch_warnings(action="ignore"):
            model(**holes)
        with pytest.raises(IndexError):
            model(**invalid)
    model(**BATCH)
    assert computed(model) == DISTINCT


@pytest.mark.parametrize("hidden", [False, True])
def test_repeats_of_a_whole_example_get_their_own_draws_only_under_dropout(hidden):
    model = tiny_model("llama", num_hidden_layers=1, attention_dropout=0.0 if hidden else 0.1)
    if hidden:
        model.model.layers[0].mlp = Counting()
    twice = padded(FAMILY[:2] * 2)
    first, second = packing.autopack(model).train()(**twice).logits.chunk(2)
    assert error(first[:, :11], second[:, :11]) > 0.01 and computed(model) == 2 * distinct_tokens(FAMILY[:2])
    model.eval()(**twice)
    assert computed(model) == distinct_tokens(FAMILY[:2])


def test_every_model_in_a_wrapper_is_packed_and_counted():
    both = nn.ModuleDict({name: tiny_model("llama", num_hidden_layers=1) for name in ("teacher", "student")})
    both.forward = lambda **batch: (both.teacher(**batch), both.student(**batch))[1]
    packing.autopack(both)(**BATCH)
    assert [computed(model) for model in (both.teacher, both.student, both)] == [DISTINCT, DISTINCT, 2 * DISTINCT]
    assert packing.explain(both).totals.packed_calls == 2


@pytest.mark.sample("llama-bfloat16", "mixtral-bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "qwen3_next"])
def test_rounding_raises_no_false_alarm(architecture, dtype, quick_bf16):
    model = packing.autopack(tiny_model(architecture).to(getattr(torch, dtype))).train()
    for side in ("left", "right"):
        run_padded(model, make_family(3), side)
    run_packed(model, make_family(2))
    assert packing.explain(model).totals.packed_calls == 3


@pytest.mark.system
def test_ranks_that_check_hang_no_others():
    on_two_ranks("tests.packing.isolation.uneven_checks")


def test_a_hook_that_is_written_for_the_packed_row_still_runs():
    features = make_features([9, 5, 7])
    model, batch = packing.isolate(tiny_model("llama", num_hidden_layers=2)), packing.collate(features)
    model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden.view(1, 21, 64))
    with pytest.warns(packing.PackingWarning, match="written for the packed row"):
        assert model(**batch).loss.isfinite()
