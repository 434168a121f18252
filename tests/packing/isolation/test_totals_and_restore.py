"""What `explain` adds up, and what `restore` leaves."""

import copy
import io
import pickletools
import warnings
import zipfile
from unittest import mock

import accelerate
import peft
import pytest
import torch
from transformers.integrations.neftune import activate_neftune

import packing
from packing.models.random_models import tiny_model
from tests.support import distinct_tokens, error, make_family, make_features, padded, run_alone, run_packed, run_padded

FAMILY = make_family()


def test_totals():
    model, batch = packing.autopack(tiny_model("llama")), padded(FAMILY)
    real = int(batch["attention_mask"].sum())
    with warnings.catch_warnings(action="ignore"):
        for more in ({}, {}, {"output_attentions": True}):
            model(**batch, **more)
    model.generate(batch["input_ids"][:1], max_new_tokens=5, pad_token_id=0)
    how = packing.explain(model)
    assert (how.totals.packed_calls, how.totals.slots, how.totals.real_tokens) == (2, 3 * 114, 3 * real)
    assert how.totals.computed_tokens == 2 * distinct_tokens(FAMILY) + 114
    assert how.totals.left_as_they_came == {"attention weights were asked for": 1, "it fills a cache": 1}
    assert "2 of 4 calls packed" in str(how) and "1 time, because attention weights" in str(how)


@pytest.mark.parametrize(
    ("prepare", "lengths", "more", "why"),
    [
        (packing.autopack, [9], {}, "it has no padding and no shared prefix"),
        (packing.autopack, [9, 4], {"use_cache": True}, "it fills a cache"),
        (packing.isolate, [9, 4], {}, "only autopack packs"),
    ],
)
def test_a_job_that_gains_nothing_is_told_once(prepare, lengths, more, why):
    model = prepare(tiny_model("llama", num_hidden_layers=1)).train()
    with pytest.warns(packing.PackingWarning, match=f"saved nothing.*{why}") as said:
        for _ in range(20):
            model(**padded(make_features(lengths)), **more)
    assert len(said) == 1


@pytest.mark.filterwarnings("error::packing.PackingWarning")
def test_a_job_on_packed_rows_is_not():
    model = packing.isolate(tiny_model("llama", num_hidden_layers=1)).train()
    for _ in range(10):
        model(**packing.collate(make_features([9, 4])))
    assert packing.explain(model).totals.packed_calls == 10


def attachments(model):
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs")
    return [
        ({name: type(value) for name, value in vars(module).items()}, [len(vars(module)[name]) for name in hooks])
        for module in model.modules()
    ]


def pickled_names(model):
    torch.save(model, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return " ".join(argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str))


@pytest.mark.filterwarnings("ignore::packing.PackingWarning")
@pytest.mark.parametrize("architecture", ["llama", "mpt", "bloom"])
@pytest.mark.parametrize("extras", [False, True])
def test_restore_leaves_nothing(architecture, extras):
    def used(model):
        if extras:
            target = {"llama": "q_proj", "mpt": "Wqkv", "bloom": "query_key_value"}[architecture]
            torch.manual_seed(0)
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[target], modules_to_save=["lm_head"]))
            model.gradient_checkpointing_enable()
            model.disable_input_require_grads()  # a hook that cannot be pickled
            activate_neftune(model, 5.0)
        run_padded(model.train(), FAMILY, "left"), run_packed(model, FAMILY)
        return model.eval()

    untouched, model = used(tiny_model(architecture)), used(packing.autopack(tiny_model(architecture)))
    assert "packing" in pickled_names(model)
    assert packing.restore(packing.restore(model)) is model
    assert attachments(model) == attachments(untouched) and "packing" not in pickled_names(model)
    assert all(map(torch.equal, run_padded(model, FAMILY, "left"), run_padded(untouched, FAMILY, "left")))
    assert all(map(torch.equal, run_packed(model, FAMILY), run_packed(untouched, FAMILY)))


@pytest.mark.parametrize("unwrap_first", [False, True])
def test_restore_beneath_accelerates_mixed_precision(fresh_accelerate, unwrap_first):
    untouched, accelerator = tiny_model("llama"), accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.prepare(packing.autopack(copy.deepcopy(untouched)))
    steps = [packing.restore, lambda model: accelerator.unwrap_model(model, keep_fp32_wrapper=False)]
    for step in steps[::-1] if unwrap_first else steps:
        step(model)
    assert all(map(torch.equal, run_padded(model, FAMILY, "left"), run_padded(untouched, FAMILY, "left")))
    assert "packing" not in pickled_names(model)


def test_an_interrupted_autopack_leaves_an_isolated_model_isolated():
    model, features = tiny_model("lfm2"), make_features([9, 5, 7])
    wanted = run_alone(model, features)
    packing.isolate(model)
    with (
        mock.patch.object(model.model.layers[0], "forward", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        packing.autopack(model)
    assert max(map(error, run_packed(model, features), wanted)) < 1e-4
    model(**padded(features))
    assert packing.explain(model).totals.packed_calls == 1
