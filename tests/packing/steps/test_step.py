"""`packing.step`: the gradients of the plain loop, with each distinct token computed once."""

import copy
import gc
import warnings
from contextlib import contextmanager

import numpy as np
import peft
import pytest
import torch

import packing
from packing.models.random_models import decoder_architectures, tiny_model
from packing.steps.passes import CachedTensor
from tests.harness.memory import peak_bytes
from tests.stand_ins import STAND_INS, pretend_gpu
from tests.support import distinct_tokens, error, make_features, padded

pytestmark = pytest.mark.filterwarnings("error::packing.PackingWarning")


def shuffled_groups(prompt=30, groups=2, answers=4):
    """As GRPO's: one system prompt, a few prompts, and answers that begin alike. One repeats, and one is a prefix."""
    system, *prompts = (each["input_ids"] for each in make_features([prompt // 3, *[prompt - prompt // 3] * groups]))
    tails = [each["input_ids"] for each in make_features([3 + n % 5 for n in range(groups * answers)], seed=1)]
    examples = [[*system, *prompts[n % groups], *[9] * (n % 3), *tail] for n, tail in enumerate(tails)]
    examples[-1], examples[-2] = examples[1], examples[0][:-6]
    return [{"input_ids": ids, "labels": ids} for ids in examples]


ATTEND_TWICE = ("diffllama", "dory", "hrm_text")
SHARE_NOTHING = ("bloom", "doge", "inkling2_loop_text", "inkling2_text", "kolibri1_1", "phimoe")
FEATURES = shuffled_groups()
DISTINCT, LONGEST = distinct_tokens(FEATURES), max(len(each["input_ids"]) for each in FEATURES)


def micro_batches(size=1, features=FEATURES, collate=padded):
    return [collate(features[start : start + size]) for start in range(0, len(features), size)]


def loop(model, batches):
    losses = []
    for batch in batches:
        losses.append(model(**batch).loss)
        losses[-1].backward()
    return torch.stack(losses).detach()


def taken_gradients(model):
    found = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    model.zero_grad()
    return torch.cat([each.flatten() for each in found])


def plain(model, batches):
    return loop(model, batches), taken_gradients(model)


def stepped(model, batches, capacity=None):
    with packing.step(model, batches, capacity):
        losses = loop(model, batches)
    return losses, taken_gradients(model)


@contextmanager
def passes_of(model):
    """The tokens of each pass, as the embeddings see them."""
    sizes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, args, __: sizes.append(args[0].numel())):
        yield sizes


@pytest.fixture(scope="module")
def originals():
    model = tiny_model("llama", num_hidden_layers=2).train()
    return model, packing.autopack(copy.deepcopy(model))


@pytest.fixture
def models(originals):
    """Untouched and autopacked."""
    return copy.deepcopy(originals)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("capacity", [None, 1000, 64, LONGEST, 20, 9])
def test_any_batch_size_and_capacity(models, size, capacity):
    untouched, model = models
    batches = micro_batches(size)
    with passes_of(model) as sizes:
        assert max(map(error, stepped(model, batches, capacity), plain(untouched, batches))) < 1e-4
    totals = packing.explain(model).totals
    assert totals.computed_tokens == sum(sizes) and max(sizes) <= (capacity or size * LONGEST)
    assert totals.real_tokens == sum(len(each["input_ids"]) for each in FEATURES)
    assert sum(sizes) == DISTINCT if capacity == 1000 else sum(sizes) <= 2 * DISTINCT


def test_a_prefix_is_computed_once_with_only_the_room_of_the_longest_example(models):
    [prompt] = make_features([100])
    answers = [[*prompt["input_ids"], *each["input_ids"]] for each in make_features([9, 10, 8, 10] * 2, seed=1)]
    features = [{"input_ids": ids, "labels": ids} for ids in answers]
    with passes_of(models[1]) as sizes:
        stepped(models[1], micro_batches(1, features))
    assert sum(sizes) <= distinct_tokens(features) + 2 and max(sizes) <= 110


@pytest.mark.parametrize(
    "collate", [lambda features: padded(features, "left"), packing.collate], ids=["left", "packed"]
)
def test_left_padding_and_packed_rows(collate):
    model = tiny_model("opt", num_hidden_layers=2)
    wanted = plain(model, micro_batches(2))
    assert max(map(error, stepped(model, micro_batches(2, collate=collate), 50), wanted)) < 1e-4
    assert packing.explain(model).totals.computed_tokens < 2 * DISTINCT


@pytest.mark.sample("mistral", "gpt_oss", "jamba", "bloom", "diffllama", "llama4_text", "doge", "gpt_neox_japanese")
@pytest.mark.parametrize("architecture", [name for name in decoder_architectures() if name != "cpmant"])
def test_each_architecture(architecture):
    model, batches = tiny_model(architecture), [each | {"use_cache": False} for each in micro_batches(1, FEATURES[:5])]
    wanted = plain(model, batches)
    with warnings.catch_warnings(record=True, action="always") as said:
        assert max(map(error, stepped(model, batches, 50), wanted)) < 3e-4
    how = packing.explain(model)
    if architecture in ATTEND_TWICE:
        assert any("runs twice" in str(warning.message) for warning in said)
        return
    if not how.per_segment:
        assert how.totals.computed_tokens < 0.9 * how.totals.real_tokens
        return
    # A module that is cut cannot read a KV cache, so such a model shares only within one pass.
    with warnings.catch_warnings(action="ignore"):
        assert max(map(error, stepped(model, batches, 1000), wanted)) < 3e-4
    in_one_pass = (packing.explain(model).totals - how.totals).computed_tokens
    assert in_one_pass == (how.totals.real_tokens if architecture in SHARE_NOTHING else distinct_tokens(FEATURES[:5]))


@pytest.mark.parametrize("capacity", [1000, 60])
def test_a_hybrid_shares_within_each_pass(capacity):
    model, batches = tiny_model("lfm2"), micro_batches(1, sorted(FEATURES, key=lambda each: each["input_ids"]))
    wanted = plain(model, batches)
    assert max(map(error, stepped(model, batches, capacity), wanted)) < 1e-4
    assert packing.explain(model).totals.computed_tokens <= (DISTINCT if capacity == 1000 else 1.5 * DISTINCT)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("capacity", [64, 20])
def test_lora_in_upper_layers_with_checkpointing(models, reentrant, capacity):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], layers_to_transform=[1], init_lora_weights=False)
    untouched, model = ((torch.manual_seed(0), peft.get_peft_model(each, config))[1] for each in models)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = micro_batches()
    assert max(map(error, stepped(model, batches, capacity), plain(untouched, batches))) < 1e-4
    assert packing.explain(model).totals.computed_tokens <= 2 * DISTINCT


@pytest.mark.parametrize("reentrant", [False, True])
def test_full_training_with_checkpointing(models, reentrant):
    models[1].gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert max(map(error, stepped(models[1], micro_batches(), 45), plain(models[0], micro_batches()))) < 1e-4


@pytest.mark.parametrize("capacity", [1000, 20])
def test_the_experts_auxiliary_loss_stays_that_of_each_micro_batch(capacity):
    model = tiny_model("mixtral", num_hidden_layers=2, output_router_logits=True, router_aux_loss_coef=1.0)
    wanted = plain(model, micro_batches(2))
    assert max(map(error, stepped(model, micro_batches(2), capacity), wanted)) < 1e-4
    assert packing.explain(model).totals.computed_tokens <= 2 * DISTINCT


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 1024.0)])
def test_autocast_and_loss_scaling_are_as_close_to_fp32_as_the_plain_loop(models, dtype, scale):
    def gradients(model):
        for batch in batches:
            with torch.autocast("cpu", dtype):
                loss = model(**batch).loss
            (loss * scale).backward()
        return taken_gradients(model) / scale

    batches = micro_batches()
    truth = plain(models[0], batches)[1]
    with packing.step(models[1], batches, 20):
        found = gradients(models[1])
    assert (found - truth).norm() < 2 * (gradients(models[0]) - truth).norm()


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("kernel", STAND_INS)
def test_fused_kernels_read_kept_keys_inside_a_window(monkeypatch, kernel):
    model = tiny_model("mistral", num_hidden_layers=2)
    wanted = plain(model, micro_batches())
    packing.autopack(model)
    pretend_gpu(monkeypatch, (9, 0), kernel)
    with torch.autocast("cpu", torch.float16):
        assert max(map(error, stepped(model, micro_batches(), 20), wanted)) < 0.01
    assert [*packing.explain(model).kernels] == [kernel]


def test_dropout_is_the_same_when_a_pass_is_rerun_and_a_repeat_has_its_own():
    model = packing.autopack(tiny_model("llama", attention_dropout=0.3, num_hidden_layers=1).double()).train()
    weight = model.model.layers[0].self_attn.v_proj.weight

    def losses():
        torch.manual_seed(0)
        with packing.step(model, micro_batches(), 20):
            return loop(model, micro_batches())

    before, direction = losses(), torch.randn_like(weight)
    slope = (weight.grad * direction).sum()
    weight.data += 1e-4 * direction
    assert float((losses().sum() - before.sum()) / 1e-4) == pytest.approx(float(slope), rel=0.03)
    assert before[1] != before[-1]


@pytest.mark.parametrize("capacity", [1000, 45, 20])
@pytest.mark.parametrize("order", [[7, 0, 3, 1, 6, 2, 5, 4], [0, 1, 1, 2], [0, 8, 1, 2, 3, 4, 5, 6, 7], []])
def test_calls_out_of_order_repeated_left_out_or_unforeseen(models, order, capacity):
    batches = [*micro_batches(), padded(shuffled_groups(20)[:2])]
    with packing.step(models[1], batches[:8], capacity):
        found = [loop(models[1], [batches[index]]) for index in order]
    if order:
        wanted = plain(models[0], [batches[index] for index in order])
        assert max(map(error, (torch.cat(found), taken_gradients(models[1])), wanted)) < 1e-4


@pytest.mark.parametrize("inside", [False, True])
def test_one_backward_pass_for_all_micro_batches(models, inside):
    batches = micro_batches()
    with packing.step(models[1], batches, 45):
        loss = sum(models[1](**batch).loss for batch in batches)
        if inside:
            loss.backward(retain_graph=True)
    if not inside:
        loss.backward(retain_graph=True)
    assert error(taken_gradients(models[1]), plain(models[0], batches)[1]) < 1e-4
    with pytest.raises(packing.PackingError, match="a step that has ended"):
        loss.backward()


def test_a_batch_that_is_changed_after_it_was_read(models):
    batches = micro_batches()
    with packing.step(models[1], batches, 45):
        batches[2]["input_ids"][0, 1] += 1
        found = loop(models[1], batches)
    assert max(map(error, (found, taken_gradients(models[1])), plain(models[0], batches))) < 1e-4


def scale_in_place(model):
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)


@pytest.mark.parametrize(
    "change",
    [
        scale_in_place,
        lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(2),
        lambda model: model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden * 2),
    ],
)
@torch.no_grad()
def test_a_model_that_changes_in_the_middle_is_not_served_from_stale_passes(models, change):
    def losses(model):
        return torch.stack(
            [(change(model) if n == 3 else None, model(**each).loss)[1] for n, each in enumerate(batches)]
        )

    batches = micro_batches()
    with packing.step(models[1], batches, 1000), warnings.catch_warnings(action="ignore"):
        assert error(losses(models[1]), losses(models[0])) < 1e-5


def test_weights_that_change_while_gradients_are_owed_are_refused(models):
    batches = micro_batches()
    with pytest.raises(packing.PackingError, match="weights changed"), packing.step(models[1], batches, 1000):
        loop(models[1], batches[:2])
        scale_in_place(models[1])


@pytest.mark.parametrize("every", [8, 3])
def test_an_optimiser_that_steps_inside_the_block(models, every):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for start in range(0, 8, every):
            loop(model, batches[start : start + every])
            optimizer.step()
            optimizer.zero_grad()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    batches = micro_batches()
    with warnings.catch_warnings(action="ignore"), packing.step(models[1], batches, 45):
        assert error(train(models[1]), train(models[0])) < 1e-5


def test_an_adapter_that_is_switched_off_has_passes_of_its_own(models):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    untouched, model = ((torch.manual_seed(0), peft.get_peft_model(each, config))[1] for each in models)

    @torch.no_grad()
    def both(model, batch):
        with model.disable_adapter():
            without = model(**batch).loss
        return torch.stack([model(**batch).loss, without])

    batches = micro_batches()
    with packing.step(model, batches, 1000):
        assert all(error(both(model, batch), both(untouched, batch)) < 1e-5 for batch in batches)
    assert packing.explain(model).totals.computed_tokens == 2 * DISTINCT


def test_nothing_is_left_after_a_step_or_an_exception(models):
    untouched, model = models
    batches = micro_batches()
    with pytest.raises(KeyError), packing.step(model, batches, 45):
        loop(model, batches[:3])
        raise KeyError
    model.zero_grad()
    assert max(map(error, plain(model, batches), plain(untouched, batches))) < 1e-4
    with packing.step(model, batches, 45):
        for batch in batches:
            (loss := model(**batch).loss).backward()
    assert loss.grad_fn and not [
        each for each in gc.get_objects() if type(each) is CachedTensor and each.value is not None
    ]


def test_with_nothing_to_share_nothing_is_regrouped(models):
    batches = micro_batches(2, make_features([30, 25, 28, 30, 27, 26]))
    with passes_of(models[1]) as sizes:
        stepped(models[1], batches)
    assert sizes == [55, 58, 53]


@pytest.fixture
def no_garbage_collector():
    """A tensor in a reference cycle then counts in every run, and not only when the collector comes late."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_by_default_it_needs_about_the_memory_of_the_plain_loop(checkpointing, no_garbage_collector):
    model = tiny_model("llama", hidden_size=128, intermediate_size=448, num_attention_heads=8, vocab_size=2048).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    batches, peaks = micro_batches(1, shuffled_groups(prompt=300, groups=4)), []
    for run in (plain, stepped):
        with peak_bytes(model.device) as peak:
            run(model, batches)
        peaks.append(peak())
    totals = packing.explain(model).totals
    assert peaks[1] <= 1.1 * peaks[0] and totals.computed_tokens < 0.8 * totals.real_tokens


@pytest.mark.parametrize(
    ("batches", "capacity", "words"),
    [
        (iter([]), None, "a list"),
        (padded(FEATURES), None, r"\[batch\]"),
        ([], 0, "whole number of tokens from 1"),
        ([], "8", "whole number of tokens from 1"),
    ],
)
def test_bad_arguments(originals, batches, capacity, words):
    with pytest.raises(packing.PackingError, match=words), packing.step(originals[1], batches, capacity):
        pass


def switch_adapter(model, number):
    model.set_adapter(["one", "two"][number % 2])


def freeze_a_layer(model, number):
    model.get_base_model().model.layers[0].self_attn.q_proj.lora_A.requires_grad_(number % 2 == 0)


def rescale_attention(model, number):
    model.get_base_model().model.layers[0].self_attn.scaling = 0.25 if number < 3 else 1.0


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("capacity", [None, 4096])
@pytest.mark.parametrize("change", [switch_adapter, freeze_a_layer, rescale_attention])
def test_each_pass_goes_back_under_the_settings_of_the_calls_that_it_served(models, change, capacity):
    def with_two_adapters(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config, "one")
        model.add_adapter("two", config)
        return model

    def gradients(model):
        for number, batch in enumerate(batches):
            change(model, number)
            model(**batch).loss.backward()

    (untouched, model), batches = map(with_two_adapters, models), micro_batches()
    gradients(untouched)
    with packing.step(model, batches, capacity):
        gradients(model)
    assert error(taken_gradients(model), taken_gradients(untouched)) < 1e-4


@pytest.mark.parametrize("form", [list, iter, set, lambda weights: dict(enumerate(weights)).values()])
def test_a_backward_pass_that_would_skip_the_layers_is_refused(models, form):
    batches, weights = micro_batches(), list(models[1].parameters())
    for take in (
        lambda loss: loss.backward(inputs=form(weights)),
        lambda loss: torch.autograd.backward(loss, None, None, False, None, form(weights)),
        lambda loss: torch.autograd.grad(loss, form(weights)),
    ):
        with pytest.raises(packing.PackingError, match="plain backward"), packing.step(models[1], batches):
            take(models[1](**batches[0]).loss)


def test_the_gradient_of_the_head_alone_can_be_taken(models):
    batches = micro_batches()
    with packing.step(models[1], batches):
        for model in models:
            model(**batches[0]).loss.backward(inputs=model.lm_head.parameters())
    assert error(models[1].lm_head.weight.grad, models[0].lm_head.weight.grad) < 1e-4


def test_after_an_exception_the_finished_micro_batches_have_their_whole_gradients(models):
    batches = micro_batches()
    with pytest.raises(KeyError), packing.step(models[1], batches, 4096):
        loop(models[1], batches[:3])
        raise KeyError
    assert error(taken_gradients(models[1]), plain(models[0], batches[:3])[1]) < 1e-4


def test_a_capacity_may_be_a_numpy_integer():
    model = tiny_model("llama", num_hidden_layers=1)
    wanted = plain(model, micro_batches(1))
    assert max(map(error, stepped(model, micro_batches(1), np.int64(50)), wanted)) < 1e-4
    assert type(packing.explain(model).capacity) is int and len(packing.plan_rows([30, 30], np.int64(50))) == 2


def test_an_isolated_model_keeps_its_options():
    model = packing.isolate(tiny_model("llama", num_hidden_layers=1), kernel="sdpa", check=False)
    with passes_of(model) as sizes:
        stepped(model, micro_batches(1), 1000)
    assert sizes[-1] == DISTINCT and sizes.count(DISTINCT) == 1  # a self-check would run that pass too
    assert packing.explain(model).kernels == {"sdpa": "it was asked for"}


class LeaksInRowsOfOneLength(torch.nn.Module):
    """No probe row has that length, and the first example of a row is as it is alone."""

    def forward(self, hidden):
        if hidden.shape[1] != 105:
            return hidden
        return torch.cat([hidden[:, :35], hidden[:, 35:] + hidden[:, :70]], 1)


def test_the_self_check_looks_past_the_first_micro_batch_of_a_pass():
    model, batches = tiny_model("llama", num_hidden_layers=1), micro_batches(1, make_features([35] * 3))
    model.model.layers[0].mlp = LeaksInRowsOfOneLength()
    wanted = plain(model, batches)
    assert error(stepped(packing.autopack(copy.deepcopy(model), check=False), batches, 1000)[0], wanted[0]) > 1e-3
    with pytest.warns(packing.PackingWarning, match="packing changes the model's"):
        assert max(map(error, stepped(model, batches, 1000), wanted)) < 1e-4
