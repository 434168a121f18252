"""Whatever the padding, the wrapper and the loop, a job gets the plain job's gradients or is refused."""

import copy
import random
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import packing
from packing import PackingError
from packing.models.random_models import tiny_model
from tests.support import error

pytestmark = pytest.mark.filterwarnings("ignore")
EOS, PAD, POISON = 2, 0, 9
WRAPPERS = {
    "none": None,
    "lora": peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
LOOPS = ["plain", "clip", "clamp", "zero", "spike", "not finite", "hook", "gradient hook"]


def llama(wrapper="none"):
    model = tiny_model("llama", num_hidden_layers=2, pad_token_id=None)
    return (peft.get_peft_model(model, WRAPPERS[wrapper]) if WRAPPERS[wrapper] else model).train()


def examples(count, seed=0):
    choose = random.Random(seed)
    prefix = [choose.randint(10, 90) for _ in range(30)]
    return [torch.tensor([*prefix, *choose.sample(range(10, 90), 2 + 3 * index), EOS]) for index in range(count)]


def padded(rows, side="right", pad=PAD, mask_by_id=False, labels_on_padding=False):
    def stack(values, filler):
        return pad_sequence(values, True, filler, side)

    ids = stack(rows, pad)
    mask = ids.ne(pad).long() if mask_by_id else stack(list(map(torch.ones_like, rows)), 0)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids if labels_on_padding else stack(rows, -100)}


def gradients(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in trained])


def run(model, micro_batches, loop, step=nullcontext):
    """`micro_batches` are lists of batches, whose summed losses are added."""
    state, weights = {"is_on": False}, [each for each in model.parameters() if each.requires_grad]
    layer = next(module for name, module in model.named_modules() if name.endswith("layers.0.mlp"))
    if loop == "hook":
        layer.register_forward_hook(lambda _, __, output: 2 * output if state["is_on"] else None)
    if loop == "gradient hook":
        weights[1 % len(weights)].register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    if loop == "not finite":
        model.get_input_embeddings().weight.data[POISON] = torch.inf
    with step():
        for number, batches in enumerate(micro_batches):
            state["is_on"] = number == 2
            loss = sum(model(**batch, num_items_in_batch=1).loss for batch in batches)
            if loss.isfinite():
                loss.backward()
            if loop == "clip":
                torch.nn.utils.clip_grad_norm_(weights, 0.5)
            if loop == "clamp":
                for weight in weights:
                    weight.grad.data.clamp_(-0.1, 0.1)
            if (loop == "zero" and number == 1) or (loop == "spike" and number == 2 and gradients(model).norm() > 0):
                model.zero_grad()
    return gradients(model)


@pytest.mark.parametrize("seed", range(32))
def test_a_drawn_job_gets_the_plain_jobs_gradients(seed):
    choose, loop = random.Random(seed), LOOPS[seed % len(LOOPS)]
    wrapper, side = choose.choice(["none", "none", "lora", "lora", "prompt"]), choose.choice(["right", "right", "left"])
    form = {"pad": choose.choice([PAD, EOS]), "mask_by_id": choose.random() < 0.5}
    form["labels_on_padding"] = choose.random() < 0.25
    if wrapper == "prompt":  # which puts its own tokens before any padding
        side, loop = "right", "clip" if loop == "not finite" else loop
    rows = examples(8, seed)
    rows[3][-2] = POISON if loop == "not finite" else rows[3][-2]
    groups = [rows[start : start + 2] for start in range(0, 8, 2)]
    batches = [padded(group, side, **form) for group in groups]

    model = llama(wrapper)
    alone = [[padded([row]) for row in group] for group in groups]
    wanted = run(copy.deepcopy(model), alone if side == "left" else [[batch] for batch in batches], loop)
    capacity = choose.choice([None, 64, 1000])
    found = run(model, [[batch] for batch in batches], loop, lambda: packing.step(model, batches, capacity))
    assert error(found, wanted) < 1e-4, (loop, wrapper, side, form, capacity)


def test_a_masked_eos_costs_no_packing_and_labelled_padding_runs_as_it_came():
    model = packing.autopack(llama())
    model(**padded(examples(3), pad=EOS, mask_by_id=True))
    assert packing.explain(model).totals.packed_calls == 1
    with pytest.warns(packing.PackingWarning, match="its padding has labels"):
        model(**padded(examples(3), labels_on_padding=True))


@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}])
@pytest.mark.parametrize("form", [{"mask_by_id": True}, {"labels_on_padding": True}])
def test_a_trainer_whose_pad_is_eos_gets_the_plain_jobs_weights(tmp_path, form, options):
    def trained(change):
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1, "optim": "sgd"}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=1, use_cpu=True, **sizes, **options)
        trainer = transformers.Trainer(llama(), arguments, lambda rows: padded(rows, pad=EOS, **form), examples(4))
        return change(trainer).train().training_loss, trainer.model.lm_head.weight

    (loss, weight), (wanted_loss, wanted_weight) = trained(packing.autopack), trained(lambda trainer: trainer)
    assert loss == pytest.approx(wanted_loss, rel=1e-5) and error(weight, wanted_weight) < 1e-5


def test_a_loss_of_ones_own_that_trains_on_padding_is_refused_before_any_gradient():
    model, batch = packing.autopack(llama()), padded(examples(3), labels_on_padding=True)
    labels = batch.pop("labels")
    loss = cross_entropy(model(**batch).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    with pytest.raises(PackingError, match="depends on the padding after an example"):
        loss.backward()
    assert not gradients(model).any()


def test_collate_keeps_each_eos_that_the_mask_took_for_padding():
    ids = [7, EOS, 8, 9, EOS, EOS]
    feature = {"input_ids": ids, "attention_mask": [1, 0, 1, 1, 0, 0], "labels": [-100, -100, 8, 9, EOS, -100]}
    batch = packing.collate([feature])
    assert batch["input_ids"].tolist() == [ids[:5]] and batch["labels"].tolist() == [feature["labels"][:5]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 5]


@pytest.mark.parametrize("isolated_first", [False, True])
@pytest.mark.parametrize("marks", ["positions", "positions and ones", "numbered mask"])
@pytest.mark.parametrize("wrapper", ["prompt", "prefix"])
def test_a_wrapper_that_drops_the_boundaries_is_refused(wrapper, marks, isolated_first):
    model = packing.isolate(llama()) if isolated_first else llama()
    model = peft.get_peft_model(model, WRAPPERS[wrapper])
    model = model if isolated_first else packing.isolate(model)
    batch = packing.collate([{"input_ids": each} for each in examples(2)])
    inputs = {
        "positions": {"position_ids": batch["position_ids"]},
        "positions and ones": {"position_ids": batch["position_ids"], "attention_mask": batch["seq_idx"] * 0 + 1},
        "numbered mask": {"attention_mask": batch["seq_idx"] + 1},
    }
    with pytest.raises(PackingError, match="LoRA"):
        model(input_ids=batch["input_ids"], **inputs[marks])
    assert model(**padded(examples(2))).loss.isfinite()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.long])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_4d_mask_of_flags_means_what_it_says(attention, dtype, count):
    model, rows = llama().eval(), examples(count)
    model.set_attn_implementation(attention)
    wanted = torch.cat([model(row[None]).logits[0] for row in rows])
    mask = torch.block_diag(*(torch.ones(len(row), len(row)).tril() for row in rows)).to(dtype)
    found = packing.isolate(model)(input_ids=torch.cat(rows)[None], attention_mask=mask[None, None]).logits[0]
    assert error(found, wanted) < 1e-4


@pytest.mark.parametrize("value", [0.5, -1.0])
def test_a_2d_mask_of_weights_or_biases_does_not_hide_that_a_row_is_packed(value):
    batch = packing.collate([{"input_ids": row} for row in examples(2)])
    inputs = {name: batch[name] for name in ("input_ids", "position_ids")}
    with pytest.raises(PackingError, match="cannot be divided among the examples"):
        packing.isolate(llama())(**inputs, attention_mask=torch.full(batch["input_ids"].shape, value))


@pytest.mark.parametrize("architecture", ["qwen3", "lfm2"])
def test_a_mask_for_each_kind_of_layer_is_trusted_only_where_attention_alone_mixes_tokens(architecture):
    model, rows = tiny_model(architecture), examples(2)
    wanted = torch.cat([model(row[None]).logits[0] for row in rows])
    mask = torch.block_diag(*(torch.ones(len(row), len(row)).tril() for row in rows)).bool()[None, None]
    batch = packing.collate([{"input_ids": row} for row in rows])
    inputs = {name: batch[name] for name in ("input_ids", "position_ids")}
    refusal = pytest.raises(PackingError, match="cannot be divided among the examples")
    with refusal if architecture == "lfm2" else nullcontext():
        found = packing.isolate(model)(**inputs, attention_mask={"full_attention": mask, "conv": None})
        assert error(found.logits[0], wanted) < 1e-4


def test_a_loop_that_always_clips_is_regrouped_ever_more_rarely():
    model, batches = llama(), [padded([row]) for row in examples(4)]
    regrouped = []
    for _ in range(7):
        before = packing.explain(packing.autopack(model) if not regrouped else model).totals.packed_calls
        run(model, [[batch] for batch in batches], "clip", lambda: packing.step(model, batches, 1000))
        regrouped.append(packing.explain(model).totals.packed_calls > before)
    assert regrouped == [True, True, False, True, False, False, False]
    assert "grad" not in vars(torch.nn.Parameter)
