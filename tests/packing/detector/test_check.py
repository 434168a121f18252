import copy
import json
import random
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers

import packing
from packing.batch import pad
from packing.detector import render
from packing.models.tiny import tiny_model
from packing.recipes import RECIPES
from packing.segments import Segments

naive, positions, block = (RECIPES[name].collate for name in ("naive", "positions_no_cache", "positions_4d_mask"))
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 48}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}


def segments(features):
    return Segments([len(feature["input_ids"]) for feature in features])


def changed(base, **changes):
    """A collator: `base`, with each named input replaced by `change(batch, features)`, or removed by None."""

    def collate(features):
        batch = base(features)
        batch.update({name: change and change(batch, features) for name, change in changes.items()})
        return {name: value for name, value in batch.items() if value is not None}

    return collate


def one_open_cell(batch, features):
    mask = batch["attention_mask"].clone()
    mask[..., len(features[0]["input_ids"]) :, 3] = 0
    return mask


def open_far_away(batch, _):
    index = torch.arange(batch["input_ids"].shape[1])
    return batch["attention_mask"].masked_fill(index[:, None] - index > 150, 0)


def shift(batch, _):
    return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)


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


def llama(**options):
    return tiny_model("llama", **options)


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
    "mamba": (lambda: tiny_model("mamba"), packing.collate, "leaks", "recurrent_state"),
    "quiet mamba": (lambda: tiny_model("mamba", loud=False), positions, "leaks", "recurrent_state"),
    "quiet bf16 jamba": (lambda: tiny_model("jamba", loud=False).bfloat16(), positions, "leaks", "recurrent_state"),
    "convolution": (lambda: tiny_model("lfm2"), positions, "leaks", "recurrent_state"),
    "alibi": (lambda: tiny_model("bloom"), positions, "leaks", "positions_ignored"),
    "kwargs ignored": (llama, changed(packing.collate, position_ids=None), "leaks", "boundaries_dropped"),
    "positions": (lambda: tiny_model("gpt2"), RECIPES["mask_only"].collate, "differs", "positions_not_reset"),
    "window": (lambda: tiny_model("mistral", sliding_window=40), block, "differs", "window_lost"),
    "dynamic rope": (
        lambda: llama(max_position_embeddings=48, rope_parameters={"rope_type": "dynamic", "factor": 4.0}),
        positions,
        "differs",
        "length_dependent_rope",
    ),
    "longrope": (lambda: llama(rope_parameters=dict(LONGROPE)), positions, "differs", "length_dependent_rope"),
    "temperature": (
        lambda: tiny_model("llama4_text", floor_scale=300, attention_chunk_size=512),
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
    "truncation": (llama, truncating, "differs", "tokens_lost"),
    "dropped example": (llama, lambda features: packing.collate(features[:-1]), "differs", "tokens_lost"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_its_verdict_its_cause_and_a_fix_that_works(fault):
    build, collate, verdict, code = FAULTS[fault]
    model = build()
    report = packing.check(model, collate)
    assert (report.verdict, report.findings[0].code) == (verdict, code), str(report)

    names = {"model": model, "collate": collate}
    if "batch" in report.fix:

        def mended(features):
            exec(report.fix, scope := {"batch": collate(features)})
            return scope["batch"]

        names["collate"] = mended
    else:
        exec(report.fix, names)
    assert packing.check(names["model"], names["collate"]).verdict == "exact"


def test_wrapped_rows_split_examples():
    assert {"no_boundaries", "example_split"} <= {found.code for found in packing.check(llama(), wrapped).findings}


def test_a_leak_is_traced_to_its_first_layer_and_tokens():
    model = tiny_model("jamba", attn_layer_offset=0)
    (found,) = packing.check(model, positions).findings
    assert (found.layer, found.tokens[0]) == ("model.layers.1.mamba", (1, 0))


def test_a_mask_that_sees_the_future_is_a_leak():
    def square(batch, features):
        owner = torch.from_numpy(segments(features).segment_ids)
        return (owner[:, None] != owner)[None, None] * -1e30

    report = packing.check(llama(), changed(block, attention_mask=square))
    assert (report.verdict, [found.code for found in report.findings]) == ("leaks", ["future_tokens"])


def test_a_loss_that_weighs_examples_wrongly_differs():
    def forward(model, batch):
        logits = model(**batch).logits
        return {"logits": logits, "loss": packing.example_losses(logits, batch)[0].mean()}

    report = packing.check(llama(), forward=forward)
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


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(**batch)


CORRECT = {
    "fp32": (llama, None, None),
    "bf16": (lambda: llama().bfloat16(), None, None),
    "autocast": (llama, None, under_autocast),
    "experts": (lambda: tiny_model("mixtral"), None, None),
    "experts in bf16": (lambda: tiny_model("qwen3_moe").bfloat16(), None, None),
    "experts with aux loss": (
        lambda: tiny_model("mixtral", output_router_logits=True, router_jitter_noise=0.1).train(),
        None,
        None,
    ),
    "dropout": (lambda: tiny_model("gpt2").train(), None, None),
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
    "shifted once": (llama, changed(positions, labels=shift), own_shift),
}


@pytest.mark.parametrize("case", CORRECT)
def test_no_false_alarm(case):
    build, collate, forward = CORRECT[case]
    report = packing.check(build(), collate, forward)
    assert (report.verdict, report.findings, report.fix) == ("exact", [], None), str(report)


def test_a_model_that_cannot_leak_makes_the_check_inconclusive():
    model = llama()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    report = packing.check(model)
    assert (report.verdict, report.findings[0].code) == ("inconclusive", "blind")


def test_a_collator_that_raises_makes_it_inconclusive():
    report = packing.check(llama(), lambda features: features[0]["text"])
    assert report.verdict == "inconclusive" and "KeyError" in report.findings[0].evidence


def test_a_threshold_out_of_reach_is_named():
    report = packing.check(tiny_model("mistral", sliding_window=4096), block, max_length=300)
    assert (report.verdict, report.unreached) == ("exact", ["sliding_window = 4,096"])
    assert "sliding_window = 4,096" in str(report)


def test_everything_is_left_as_it_was():
    model = tiny_model("gpt2").train()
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
    assert packing.check(model, naive).fix
    assert state() == before


def test_a_survey_says_which_recipes_are_safe():
    verdicts = {name: report.verdict for name, report in packing.survey(tiny_model("mistral")).items()}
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


def test_reports_are_versioned_json_and_inert_html():
    model = llama()
    model.name_or_path = "<script>alert(1)</script>"
    report = packing.check(model, naive)
    stored = json.loads(json.dumps(report.to_dict()))
    assert stored == report.to_dict() and (stored["format"], stored["version"]) == ("packing-lab/report", 1)
    assert set(stored) >= {"verdict", "findings", "fix", "notes", "unreached", "environment", "measurements", "scope"}
    assert set(stored["findings"][0]) >= {"code", "verdict", "cause", "evidence", "layer", "tokens"}
    page = render.as_html({"": report})
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_smollm(smollm, tokenizer, dtype):
    features = packing.tokenize(["The secret password is banana.", "The secret password is"], tokenizer)
    check = partial(packing.survey, smollm.to(dtype), features=features)
    reports = check(recipes=["naive", "isolate"])
    assert [report.verdict for report in reports.values()] == ["leaks", "exact"]
    leaking, exact = (report.measurements["impact"]["max_kl"] for report in reports.values())
    assert leaking > 1 and exact < 0.05
