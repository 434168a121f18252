"""`autopack(trainer)` in transformers' own Trainer."""

import copy
import json

import datasets
import pytest
import torch
import transformers

import packing
from packing.isolation.state import is_isolated
from packing.models.random_models import tiny_model
from tests.packing.steps.runs import OPTIONS, weights
from tests.packing.steps.test_step import shuffled_groups
from tests.support import distinct_tokens, error, make_features, on_two_ranks, padded

pytestmark = pytest.mark.filterwarnings("error::packing.PackingWarning")

FEATURES = shuffled_groups(groups=2, answers=5)  # an epoch ends with a short step
MODEL = tiny_model("llama", num_hidden_layers=2)


def trainer_for(folder, data=FEATURES, callbacks=None, **options):
    options = OPTIONS | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 5} | options
    arguments = transformers.TrainingArguments(folder, **options | {"max_grad_norm": 1.0, "logging_steps": 1})
    return transformers.Trainer(copy.deepcopy(MODEL), arguments, padded, data, callbacks=callbacks)


def moved(trainer, **options):
    trainer.train(**options)
    return weights(trainer.model) - weights(MODEL)


def logged(trainer, name):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.sample("plain-None", "stream-4096", "smoothing-20")
@pytest.mark.parametrize("capacity", [None, 4096, 20])
@pytest.mark.parametrize("case", ["plain", "stream", "smoothing", "checkpointing", "adamw"])
def test_the_same_weights_losses_and_gradient_norms(tmp_path, case, capacity):
    options = {
        "stream": {"data": datasets.Dataset.from_list(FEATURES).to_iterable_dataset()},
        "smoothing": {"label_smoothing_factor": 0.1, "per_device_train_batch_size": 2},
        "checkpointing": {"gradient_checkpointing": True},
        "adamw": {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1},
    }.get(case, {})
    plain, packed = trainer_for(tmp_path, **options), trainer_for(tmp_path, **options)
    assert packing.autopack(packed, capacity=capacity) is packed
    assert error(moved(packed), moved(plain)) < 1e-3
    assert all(error(logged(packed, name), logged(plain, name)) < 1e-4 for name in ("loss", "grad_norm"))
    assert logged(packed, "computed_tokens")[-1] < 0.9 * logged(packed, "real_tokens")[-1]


def test_resuming_from_a_checkpoint(tmp_path):
    wanted = moved(trainer_for(tmp_path))
    moved(packing.autopack(trainer_for(tmp_path, max_steps=2, save_strategy="steps", save_steps=2)))
    resumed = packing.autopack(trainer_for(tmp_path))
    assert error(moved(resumed, resume_from_checkpoint=True), wanted) < 1e-3


def test_bf16_autocast_is_as_close_to_fp32_as_the_plain_job(tmp_path, fresh_accelerate):
    truth = moved(trainer_for(tmp_path))
    plain, found = moved(trainer_for(tmp_path, bf16=True)), moved(packing.autopack(trainer_for(tmp_path, bf16=True)))
    assert (found - truth).norm() < 2 * (plain - truth).norm()


def test_loss_scaling_skips_the_same_steps(tmp_path, fresh_accelerate):
    """Accelerate has no fp16 on a CPU, so the trainer is given its scaler by hand. The first scale overflows."""

    def scaled(trainer):
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-14)
        trainer.accelerator.state._mixed_precision = "fp16"
        return trainer

    plain, packed = trainer_for(tmp_path), packing.autopack(trainer_for(tmp_path), capacity=20)
    wanted, found = moved(scaled(plain)), moved(scaled(packed))
    assert packed.accelerator.scaler.get_scale() == plain.accelerator.scaler.get_scale() == 1024
    assert wanted.any() and (found - wanted).norm() < 0.02 * wanted.norm()


def test_the_user_sees_the_tokens_and_what_more_room_would_gain(tmp_path, capsys):
    trainer = packing.autopack(trainer_for(tmp_path, FEATURES[:8], gradient_accumulation_steps=8, max_steps=2))
    trainer.train()
    real, distinct = sum(len(each["input_ids"]) for each in FEATURES[:8]), distinct_tokens(FEATURES[:8])
    computed = int(logged(trainer, "computed_tokens")[-1])
    assert logged(trainer, "real_tokens").tolist() == [real, 2 * real]
    assert computed == packing.explain(trainer).totals.computed_tokens
    line = capsys.readouterr().out.splitlines()[-1]
    assert line.startswith(f"packing: computed {computed} tokens for {2 * real} real ones")
    assert "38 tokens, that of the largest micro-batch" in line and f"capacity={distinct}," in line
    assert f"capacity={distinct}," in str(packing.explain(trainer))
    packing.autopack(trainer, capacity=distinct).train()
    assert logged(trainer, "computed_tokens")[-1] == 2 * distinct and "would gain nothing" in capsys.readouterr().out


def test_a_job_that_gained_nothing_is_told_why(tmp_path, capsys):
    packing.autopack(trainer_for(tmp_path, make_features([30, 29, 28, 27]))).train()
    assert "gained nothing, because it has no padding and no shared prefix" in capsys.readouterr().out


class InTheMiddle(transformers.TrainerCallback):
    def __init__(self, act):
        self.act, self.count = act, 0

    def on_substep_end(self, args, state, control, **_):
        self.count += 1
        if self.count == 2:
            self.act(control)


def test_an_exception_in_the_middle_of_a_step_leaves_no_stale_state(tmp_path):
    trainer = packing.autopack(trainer_for(tmp_path, callbacks=[InTheMiddle(lambda _: 1 / 0)]), capacity=4096)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert trainer.model._packing_isolation.step is None
    assert error(moved(trainer), moved(trainer_for(tmp_path))) < 1e-3


def test_a_callback_that_ends_the_epoch_in_the_middle_of_a_step(tmp_path):
    def trainer():
        return trainer_for(
            tmp_path, callbacks=[InTheMiddle(lambda control: setattr(control, "should_epoch_stop", True))]
        )

    assert error(moved(packing.autopack(trainer(), capacity=4096)), moved(trainer())) < 1e-3


def test_restore_and_the_detector_take_the_trainer(tmp_path, capsys):
    data = make_features([30, 9, 17, 12])
    trainer = packing.autopack(packing.autopack(trainer_for(tmp_path, data)))
    assert packing.check_trainer(trainer).verdict == "exact"
    assert packing.restore(trainer) is trainer and type(trainer) is transformers.Trainer
    assert not is_isolated(trainer.model) and torch.equal(moved(trainer), moved(trainer_for(tmp_path, data)))
    assert "packing" not in capsys.readouterr().out


def test_a_capacity_needs_a_trainer():
    with pytest.raises(packing.PackingError, match="Pass the trainer"):
        packing.autopack(MODEL, capacity=64)


@pytest.mark.system
@pytest.mark.parametrize(
    "launcher", ["ddp", "fsdp2", *(pytest.param(f"zero{n}", marks=pytest.mark.slow) for n in (2, 3))]
)
def test_two_ranks_that_need_different_numbers_of_passes(tmp_path, launcher):
    on_two_ranks("tests.packing.steps.spread", tmp_path, launcher)
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(results) >= 4 and all(gap < 1e-3 and share < 0.95 for gap, share in results.values()), results


def test_a_training_step_that_masks_gradients_has_them_all(tmp_path):
    class OnlyNewTokens(transformers.Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            if (gradient := model.get_input_embeddings().weight.grad) is not None:
                gradient[:64] = 0
            return loss

    plain, packed = trainer_for(tmp_path), trainer_for(tmp_path)
    plain.__class__ = packed.__class__ = OnlyNewTokens
    with pytest.warns(packing.PackingWarning, match="gradients in the middle of a step"):
        assert error(moved(packing.autopack(packed)), moved(plain)) < 1e-4


@pytest.mark.filterwarnings("ignore::packing.PackingWarning")
@pytest.mark.parametrize("reason", ["NEFTune", "replaced on the instance"])
def test_the_last_line_tells_what_ran_and_not_what_was_planned(tmp_path, capsys, reason):
    trainer = trainer_for(tmp_path, neftune_noise_alpha=5 if reason == "NEFTune" else None)
    if reason != "NEFTune":
        trainer.training_step = trainer.training_step
    packing.autopack(trainer).train()
    last = capsys.readouterr().out.splitlines()[-1]
    assert reason in last and "capacity=" not in last and "computed 0 " not in last


def test_the_logs_count_no_tokens_of_evaluation(tmp_path):
    plain, evaluating = trainer_for(tmp_path), trainer_for(tmp_path)
    evaluating.eval_dataset, evaluating.args.eval_strategy, evaluating.args.eval_steps = FEATURES, "steps", 1
    for trainer in (plain, evaluating):
        packing.autopack(trainer).train()
    assert any("eval_loss" in entry for entry in evaluating.state.log_history)
    assert torch.equal(logged(evaluating, "real_tokens"), logged(plain, "real_tokens"))
