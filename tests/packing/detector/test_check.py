import copy
import random

import numpy as np
import peft
import pytest
import torch
import transformers

import packing
from packing.core.collate import pad
from packing.detector.examination import Detector
from packing.detector.job import Job, call_model
from packing.models.random_models import tiny_model
from packing.recipes import RECIPES
from tests.packing.detector.support import block, changed, check, codes, llama, naive, positions, segments, shift

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 48}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}


def one_open_cell(batch, features):
    mask = batch["attention_mask"].clone()
    mask[..., len(features[0]["input_ids"]) :, 3] = 0
    return mask


def open_far_away(batch, _):
    index = torch.arange(batch["input_ids"].shape[1])
    return batch["attention_mask"].masked_fill(index[:, None] - index > 150, 0)


def with_separator(features):
    """A trailing token that is in no example, and is trained on."""
    batch = positions(features)
    added = {"input_ids": 9, "labels": 9, "position_ids": 0}
    return batch | {name: torch.nn.functional.pad(batch[name], (0, 1), value=value) for name, value in added.items()}


def first_two_joined(batch, features):
    joined = sum(len(feature["input_ids"]) for feature in features[:2])
    return torch.cat([torch.arange(joined)[None], batch["position_ids"][:, joined:]], 1)


def wrapped(features):
    batch = packing.collate(features)
    rows = {name: batch[name][0, : batch[name].shape[1] // 2 * 2].view(2, -1) for name in ("input_ids", "labels")}
    return rows


def truncating(features):
    return packing.collate([{name: values[:16] for name, values in feature.items()} for feature in features])


def shuffled_padded_rows(features):
    """Correct, and as awkward as can be."""
    random.shuffle(features)
    rows = [packing.collate(part) for part in (features[:2], features[2:]) if part]
    width = max(row["labels"].shape[1] for row in rows) + 3
    fill = {"input_ids": 2, "labels": -100, "position_ids": 0}
    padded = {
        name: torch.cat([torch.nn.functional.pad(r[name], (0, width - r[name].shape[1]), value=value) for r in rows])
        for name, value in fill.items()
    }
    return {**padded, "use_cache": False}


def eager(model):
    model.set_attn_implementation("eager")
    return model


FAULTS = {
    "EOS only": (llama, naive, "leaks", "no_boundaries"),
    "ones mask": (llama, RECIPES["positions_ones_mask"].collate, "leaks", "mask_2d"),
    "default cache": (llama, changed(positions, use_cache=None), "leaks", "cache"),
    "segment ids": (
        llama,
        changed(positions, attention_mask=lambda _, f: torch.from_numpy(segments(f).segment_ids + 1)[None]),
        "leaks",
        "segment_ids_as_mask",
    ),
    "bool mask, eager": (
        lambda: eager(llama()),
        changed(block, attention_mask=lambda b, _: b["attention_mask"] == 0),
        "leaks",
        "mask_not_additive",
    ),
    "0/1 mask": (
        llama,
        changed(block, attention_mask=lambda b, _: (b["attention_mask"] == 0).float()),
        "leaks",
        "mask_not_additive",
    ),
    "one leaked key": (llama, changed(block, attention_mask=one_open_cell), "leaks", "mask_open"),
    "far leak": (llama, changed(block, attention_mask=open_far_away), "leaks", "mask_open"),
    "quiet mamba": (
        lambda: tiny_model("mamba", num_hidden_layers=2, loud=False),
        positions,
        "leaks",
        "recurrent_state",
    ),
    "quiet bf16 jamba": (
        lambda: tiny_model("jamba", loud=False, num_hidden_layers=2).bfloat16(),
        positions,
        "leaks",
        "recurrent_state",
    ),
    "convolution": (lambda: tiny_model("lfm2"), positions, "leaks", "recurrent_state"),
    "alibi": (lambda: tiny_model("bloom", n_layer=2), positions, "leaks", "positions_ignored"),
    "kwargs ignored": (llama, changed(packing.collate, position_ids=None), "leaks", "boundaries_dropped"),
    "positions": (
        lambda: tiny_model("gpt2", n_layer=2),
        RECIPES["mask_only"].collate,
        "differs",
        "positions_not_reset",
    ),
    "window": (lambda: tiny_model("mistral", sliding_window=40), block, "differs", "window_lost"),
    "dynamic rope": (
        lambda: llama(max_position_embeddings=48, rope_parameters={"rope_type": "dynamic", "factor": 4.0}),
        positions,
        "differs",
        "length_dependent_rope",
    ),
    "longrope": (lambda: llama(rope_parameters=dict(LONGROPE)), positions, "differs", "length_dependent_rope"),
    "temperature": (
        lambda: tiny_model("llama4_text", floor_scale=115, attention_chunk_size=512),
        positions,
        "differs",
        "row_index",
    ),
    "short offsets": (
        llama,
        changed(packing.collate, cu_seq_lens_q=lambda b, _: b["cu_seq_lens_q"][:-1]),
        "differs",
        "offsets",
    ),
    "boundary label": (llama, changed(positions, labels=lambda _, f: naive(f)["labels"]), "differs", "boundary_target"),
    "double shift": (llama, changed(positions, labels=shift), "differs", "double_shift"),
    "prompt mask": (
        llama,
        changed(positions, labels=lambda b, _: b["input_ids"].masked_fill(b["position_ids"] == 0, -100)),
        "differs",
        "prompt_mask_lost",
    ),
    "eos as padding": (
        llama,
        changed(positions, labels=lambda b, _: b["labels"].masked_fill(b["input_ids"] == 2, -100)),
        "differs",
        "eos_masked",
    ),
    "separator": (llama, with_separator, "differs", "extra_targets"),
    "no labels left": (llama, changed(positions, labels=lambda b, _: b["labels"] * 0 - 100), "differs", "no_targets"),
    "short max_length": (llama, changed(packing.collate, max_length_q=lambda *_: 8), "differs", "offsets"),
    "missed boundary": (llama, changed(positions, position_ids=first_two_joined), "leaks", "boundary_missing"),
    "truncation": (llama, truncating, "differs", "tokens_lost"),
    "dropped example": (llama, lambda features: packing.collate(features[:-1]), "differs", "tokens_lost"),
}


@pytest.mark.sample(every=4)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_its_verdict_its_cause_and_a_fix(fault):
    build, collate, verdict, code = FAULTS[fault]
    model = build()
    max_length = {"far leak": 200, "temperature": 120}.get(fault, 64)
    report = check(model, collate, max_length=max_length)
    assert report.verdict == verdict and code in codes(report), str(report)
    assert fault == "no labels left" or codes(report)[0] == code, str(report)
    assert report.fix


@pytest.mark.sample("ones mask")
@pytest.mark.parametrize("fault", ["EOS only", "ones mask", "convolution"])
def test_each_kind_of_fix_works_as_it_is_written(fault):
    build, collate, _, _ = FAULTS[fault]
    model = build()
    report = check(model, collate)
    names = {"model": model, "collate": collate}
    if "batch" in report.fix:

        def mended(features):
            exec(report.fix, scope := {"batch": collate(features)})
            return scope["batch"]

        names["collate"] = mended
    else:
        exec(report.fix, names)
    assert check(names["model"], names["collate"]).verdict == "exact"


def test_wrapped_rows_split_examples():
    assert {"no_boundaries", "example_split"} <= {found.code for found in check(llama(), wrapped).findings}


def test_a_leak_is_traced_to_its_first_layer_and_tokens():
    model = tiny_model("jamba", attn_layer_offset=0, num_hidden_layers=2)
    (found,) = check(model, positions).findings
    assert (found.layer, found.tokens[0]) == ("model.layers.1.mamba", (1, 0))


def test_a_mask_that_sees_the_future_is_a_leak():
    def square(batch, features):
        owner = torch.from_numpy(segments(features).segment_ids)
        return (owner[:, None] != owner)[None, None] * -1e30

    report = check(llama(), changed(block, attention_mask=square))
    assert (report.verdict, [found.code for found in report.findings]) == ("leaks", ["future_tokens"])


def test_a_loss_that_weighs_examples_wrongly_differs():
    def forward(model, batch):
        logits = model(**batch).logits
        return {"logits": logits, "loss": packing.example_losses(logits, batch)[0].mean()}

    report = check(llama(), forward=forward)
    assert [found.code for found in report.findings] == ["loss_weighting"]
    assert "def forward" in report.fix


def with_lora(model):
    config = peft.LoraConfig(
        target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config).train()


def checkpointed():
    model = llama().train()
    model.gradient_checkpointing_enable()
    return model


def own_shift(model, batch):
    labels = batch.pop("labels")
    logits = model(**batch).logits
    return torch.nn.functional.cross_entropy(logits[0], labels[0]), logits


def mend_labels(model, batch):
    return model(**batch | {"labels": batch["labels"].masked_fill(batch["position_ids"] == 0, -100)})


def one_by_one(model, batch):
    parts = batch["input_ids"].split(batch["cu_seq_lens_q"].diff().tolist(), 1)
    logits = torch.cat([model(part).logits for part in parts], 1)
    return torch.nn.functional.cross_entropy(logits[0, :-1], batch["labels"][0, 1:]), logits


def tree(features):
    """One row that holds each common prefix of four tokens or more only once."""
    places, tokens, paths = {}, [], []
    for index, feature in enumerate(features):
        ids = feature["input_ids"]
        owner = tuple(ids[:4]) if len(ids) > 4 else index
        keys = [(owner, *ids[: end + 1]) for end in range(len(ids))]
        for key in keys:
            if places.setdefault(key, len(tokens)) == len(tokens):
                tokens.append((key[-1], len(key) - 2))
        paths.append([places[key] for key in keys])
    mask = torch.full((len(tokens), len(tokens)), -1e30)
    for path in paths:
        for end, place in enumerate(path):
            mask[place, path[: end + 1]] = 0
    ids, position_ids = torch.tensor(tokens).T[:, None]
    targets = [
        pair for path, f in zip(paths, features, strict=True) for pair in zip(path, f["labels"][1:], strict=False)
    ]
    return {"input_ids": ids, "position_ids": position_ids, "attention_mask": mask[None, None], "targets": targets}


def tree_loss(model, batch):
    places, labels = torch.tensor(batch.pop("targets")).T
    logits = model(**batch, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0, places], labels), logits


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(**batch)


CORRECT = {
    "fp32": (llama, None, None),
    "bf16": (lambda: llama().bfloat16(), None, None),
    "autocast": (llama, None, under_autocast),
    "experts": (lambda: tiny_model("mixtral", num_hidden_layers=2), None, None),
    "experts in bf16": (lambda: tiny_model("qwen3_moe", num_hidden_layers=2).bfloat16(), None, None),
    "experts with aux loss": (
        lambda: tiny_model("mixtral", num_hidden_layers=2, output_router_logits=True, router_jitter_noise=0.1).train(),
        None,
        None,
    ),
    "isolated experts with aux loss": (
        lambda: packing.isolate(tiny_model("mixtral", num_hidden_layers=2, output_router_logits=True)),
        None,
        None,
    ),
    "dropout": (lambda: tiny_model("gpt2", n_layer=2).train(), None, None),
    "lora": (lambda: with_lora(llama()), None, None),
    "isolated hybrid": (lambda: packing.isolate(tiny_model("qwen3_next").bfloat16()), None, None),
    "cache off by checkpointing": (checkpointed, changed(positions, use_cache=None), None),
    "rope needs no reset": (llama, RECIPES["mask_only"].collate, None),
    "padding": (llama, pad, None),
    "shuffled rows": (llama, shuffled_padded_rows, None),
    "flattening collator": (
        llama,
        changed(transformers.DataCollatorWithFlattening(), use_cache=lambda *_: False),
        None,
    ),
    "labels mended in the call": (llama, changed(positions, labels=lambda _, f: naive(f)["labels"]), mend_labels),
    "one call for each example": (llama, None, one_by_one),
    "loss over a whole step": (llama, None, lambda model, batch: model(**batch, num_items_in_batch=1000)),
    "no loss": (llama, changed(positions, labels=None), None),
    "frozen": (lambda: llama().requires_grad_(False), None, None),
    "shared prefixes in a tree": (llama, tree, tree_loss),
    "shifted once": (llama, changed(positions, labels=shift), own_shift),
}


@pytest.mark.sample("fp32", "bf16", "experts", "dropout", "padding")
@pytest.mark.parametrize("case", CORRECT)
def test_no_false_alarm(case):
    build, collate, forward = CORRECT[case]
    report = check(build(), collate, forward)
    assert (report.verdict, report.findings, report.fix, report.unreached) == ("exact", [], None, []), str(report)


def test_a_model_that_cannot_leak_makes_the_check_inconclusive():
    model = llama()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    report = check(model)
    assert (report.verdict, report.findings[0].code) == ("inconclusive", "blind")


def test_a_collator_that_raises_makes_it_inconclusive():
    report = check(llama(), lambda features: features[0]["text"])
    assert report.verdict == "inconclusive" and "looks for a field 'text'" in report.findings[0].evidence


def test_a_threshold_out_of_reach_is_named():
    report = check(tiny_model("mistral", sliding_window=4096), block, max_length=300)
    assert (report.verdict, report.unreached) == ("exact", ["sliding_window = 4,096"])
    assert "sliding_window = 4,096" in str(report)


def test_everything_is_left_as_it_was():
    model = tiny_model("gpt2", n_layer=2).train()
    model.transformer.h[0].eval()
    model(input_ids=(ids := torch.tensor([[5, 6, 7]])), labels=ids).loss.backward()

    def state():
        return (
            [(m.training, getattr(m, "p", None), "forward" in vars(m), len(m._forward_hooks)) for m in model.modules()],
            [(p.tolist(), p.grad.tolist()) for p in model.parameters()],
            copy.deepcopy(model.config.to_dict()),
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        )

    before = state()
    assert check(model, naive).fix
    assert state() == before


def test_a_survey_says_which_recipes_are_safe():
    verdicts = {name: report.verdict for name, report in packing.survey(tiny_model("mistral"), max_length=64).items()}
    assert verdicts == {
        "naive": "leaks",
        "positions_ones_mask": "leaks",
        "positions_default_cache": "leaks",
        "mask_only": "differs",
        "positions_4d_mask": "differs",
        "positions_no_cache": "exact",
        "flattening_collator": "exact",
        "isolate": "exact",
    }


def test_labels_that_are_never_shifted():
    def forward(model, batch):
        logits = model(**batch).logits
        return torch.nn.functional.cross_entropy(logits[0], batch["labels"][0]), logits

    assert codes(check(llama(), forward=forward)) == ["no_shift"]


def test_flash_attention_finds_boundaries_only_in_a_single_row():
    """The stand-in kernel has flash attention's rule, and no mask."""

    def attend(module, query, key, value, _mask, position_ids=None, **_):
        segment = (position_ids == 0).cumsum(1) * (len(query) == 1)
        allowed = (segment[:, :, None] == segment[:, None]).tril()[:, None]
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed, enable_gqa=True)
        return output.transpose(1, 2), None

    transformers.AttentionInterface.register("flash_stand_in", attend)
    model = llama()
    model.config._attn_implementation = "flash_stand_in"
    assert codes(check(model, shuffled_padded_rows)) == ["flash_rows"]
    assert check(model, positions).verdict == "exact"


@pytest.mark.parametrize(
    ("collate", "words"),
    [
        (block, "cannot take a 4D mask"),
        (changed(packing.collate, cu_seq_lens_k=lambda b, _: b["cu_seq_lens_k"] + 5), "outside"),
    ],
)
def test_inputs_that_would_take_a_gpu_down_never_reach_flash_attention(collate, words):
    calls = []
    transformers.AttentionInterface.register("flash_spy", lambda *_, **__: calls.append(1))
    model = llama()
    model.config._attn_implementation = "flash_spy"
    report = Detector(64).examine(Job.of(model, collate, call_model)).report()
    assert report.verdict != "exact" and words in str(report.findings[-1]) and not calls


@pytest.mark.slow
def test_no_row_outgrows_a_table_of_positions_and_no_token_the_vocabulary():
    model, rows = tiny_model("gpt2", n_positions=300), []
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: rows.append(int(args[0].max())))
    packing.survey(model, recipes=["mask_only"], max_length=4096)
    assert max(rows) == 299
    report = check(llama(), features=[{"input_ids": [5, 6, 50_000]}])
    assert report.verdict == "inconclusive" and "Use the model's own tokenizer" in str(report.findings[0])


@pytest.mark.parametrize("change", ["logits", "leak"])
def test_no_cause_is_invented(change):
    """The batch and the model offer the usual suspects, and none of them is to blame."""
    model = tiny_model("mistral", num_hidden_layers=2)
    tamper = {"logits": lambda hidden: hidden * 1.1, "leak": lambda hidden: hidden + hidden.roll(1, 1)}[change]

    def forward(model, batch):
        with model.model.layers[0].register_forward_hook(lambda _, __, hidden: tamper(hidden)):
            return model(**batch)

    found = check(model, forward=forward).findings[0]
    assert found.code == {"logits": "logits_differ", "leak": "leak"}[change]
    assert "The cause is unknown" in found.cause and found.layer.startswith("model.layers.1")


def test_a_bidirectional_model_is_no_leak_once_it_is_isolated():
    model = llama(is_causal=False)
    assert codes(check(model, naive))[0] == "no_boundaries"
    report = check(packing.isolate(model))
    assert report.verdict == "exact" and "bidirectional" in report.notes[0], str(report)


def test_fp32_settles_a_model_that_is_too_noisy_in_its_own_precision():
    model = llama()
    model.lm_head = torch.nn.Linear(64, 128)
    model.lm_head.bias.data.fill_(1000)  # as in Pythia: one step of bf16 is more than the logits' spread
    report = check(model.bfloat16())
    assert report.verdict == "exact" and "only a gross fault would show" in report.notes[-1]
    model.float().lm_head.bias.data.fill_(1e7)
    assert codes(check(model)) == ["blind"]
