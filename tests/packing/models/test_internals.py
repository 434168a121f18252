"""A private name that torch, transformers or TRL no longer has turns off only its own feature, and says so."""

import subprocess
import sys
import warnings
from pkgutil import resolve_name

import pytest
import torch
import transformers

import packing
from packing.models import internals
from packing.models.random_models import tiny_model
from tests.support import distinct_tokens, error, make_family, padded, run_alone, run_packed, run_padded

FAMILY = make_family()
NAMES = sorted({name for capability in internals.Capability for name in capability.value[1:]})


class Without:
    """A module or a class without one of its names, at any depth."""

    def __init__(self, real, path):
        self._real, self._path = real, path

    def __getattr__(self, name):
        if [name] == self._path:
            raise AttributeError(name)
        value = getattr(self._real, name)
        return Without(value, self._path[1:]) if name == self._path[0] else value


@pytest.fixture
def hide(monkeypatch):
    """Hides a name from us alone. torch and transformers themselves still need theirs."""

    def hide(name):
        def resolve(wanted):
            if wanted == name:
                raise AttributeError(name)
            return resolve_name(wanted)

        monkeypatch.setattr(internals, "resolve_name", resolve)
        path = name.split(".")
        for alias, prefix in {"torch": ["torch"], "nn": ["torch", "nn"], "Tensor": ["torch", "Tensor"]}.items():
            if path[: len(prefix)] == prefix:
                monkeypatch.setattr(internals, alias, Without(getattr(internals, alias), path[len(prefix) :]))
        internals.why_missing.cache_clear()

    yield hide
    internals.why_missing.cache_clear()


def test_none_is_missing_here():
    assert internals.missing_capabilities() == []


@pytest.mark.parametrize("name", NAMES)
def test_without_each_name_packing_is_still_exact_and_says_what_is_off(name, hide):
    model = tiny_model("llama", num_hidden_layers=1).train()
    model.gradient_checkpointing_enable()
    wanted = run_alone(model, FAMILY)
    hide(name)
    with pytest.warns(packing.PackingWarning, match=f"not supported, because {name} is missing") as said:
        packing.autopack(model)
    assert f"transformers {transformers.__version__}" in str(said[0].message)

    with warnings.catch_warnings(action="error", category=packing.PackingWarning):
        assert max(map(error, run_packed(model, FAMILY), wanted)) < 1e-4
        assert max(map(error, run_padded(model, FAMILY), wanted)) < 1e-4
    assert packing.explain(model).computed_tokens == distinct_tokens(FAMILY)

    batches, targets = [padded([each]) for each in FAMILY], int((padded(FAMILY)["labels"][:, 1:] >= 0).sum())
    with warnings.catch_warnings(action="ignore"), packing.step(model, batches):
        for batch in batches:
            model(**batch, num_items_in_batch=targets).loss.backward()
    assert error(torch.cat([weight.grad.flatten() for weight in model.parameters()]), wanted[2]) < 1e-4
    assert packing.check(model, max_length=32).verdict == "exact"


@pytest.mark.parametrize("name", ["_remove_unused_columns", "_get_collator_with_removed_columns"])
def test_without_a_method_of_trainers_only_the_check_of_a_trainer_is_off(name, monkeypatch, tmp_path, fresh_accelerate):
    import datasets

    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    rows = datasets.Dataset.from_list(FAMILY)
    trainer = transformers.Trainer(packing.isolate(tiny_model("llama")), args, packing.collate, rows)
    monkeypatch.delattr(transformers.Trainer, name)
    report = packing.check_trainer(trainer)
    assert report.verdict == "inconclusive" and f"{name} is missing (torch {torch.__version__}" in str(
        report.findings[0]
    )


@pytest.mark.system
def test_names_that_are_gone_before_the_library_is_imported():
    code = """
import torch, transformers, transformers.loss.loss_utils as losses, transformers.modeling_flash_attention_utils as flash
from transformers import Trainer, LlamaForCausalLM
import transformers.integrations.neftune as neftune, transformers.models.auto.modeling_auto as auto
del Trainer._get_num_items_in_batch, losses.ForCausalLMLoss, losses.LOSS_MAPPING, flash.lazy_import_flash_attention
del neftune.activate_neftune, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, torch.utils.checkpoint._StopRecomputationError
del torch._dynamo.maybe_mark_dynamic, torch._C._SetExcludeDispatchKeyGuard
import packing, packing.models.checkpoints
from packing.models.random_models import tiny_model
from tests.support import assert_exact, make_features
[getattr(packing, name) for name in packing.__all__]
assert_exact(tiny_model("llama"), make_features([5, 9]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "is not supported, because" in done.stderr, done.stderr[-2000:]


@pytest.mark.system
def test_restore_takes_the_global_patches_off_with_the_last_model():
    code = """
import copy, packing, transformers
from packing.models.random_models import tiny_model
from tests.support import error, make_features, run_alone, run_packed
classes = transformers.PreTrainedConfig, transformers.PreTrainedModel, transformers.Trainer
state = lambda: [{name: value for name, value in vars(each).items() if name != "__slotnames__"} for each in classes]
first, features = tiny_model("llama"), make_features([5, 9])
wanted, before = run_alone(first, features), state()
second = copy.deepcopy(packing.isolate(first))
packing.isolate(tiny_model("gpt2"))  # which is dropped, and never restored
packing.restore(first)
assert all(now != then for now, then in zip(state(), before))
assert max(map(error, run_packed(second, features), wanted)) < 1e-4
packing.restore(second)
assert state() == before
assert max(map(error, run_packed(packing.isolate(first), features), wanted)) < 1e-4
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
