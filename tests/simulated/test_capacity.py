"""The default capacity on an accelerator, for a job at a batch of 1 x 16 on GSM8K's lengths."""

import copy
import gc

import pytest
import torch
import transformers
from torch.optim.optimizer import _global_optimizer_post_hooks

import packing
from packing.core.batch import to_device
from packing.core.collate import pad
from packing.measure.forecast import in_groups
from packing.measure.throughput import made_up_features
from packing.models.random_models import tiny_model
from tests.packing.steps.runs import weights
from tests.packing.steps.test_step import loop, passes_of
from tests.support import error, on_two_ranks

pytestmark = pytest.mark.filterwarnings("error::packing.PackingWarning")


def steps_of(model, number, lengths="gsm8k", prefix=0):
    features = made_up_features(model, lengths, 2048, 1, prefix, group=16, examples=16 * number)
    return in_groups([to_device(pad([each]), model.device) for each in features], 16)


def train(model, steps, capacity=None, packs=True, optimizer=None):
    """Gives the number of passes in each step."""
    optimizer, passes = optimizer or torch.optim.AdamW(model.parameters()), []
    for batches in steps:
        if packs:
            with packing.step(model, batches, capacity), passes_of(model) as sizes:
                loop(model, batches)
            passes.append(len(sizes))
        else:
            loop(model, batches)
        optimizer.step()
        optimizer.zero_grad()
    return passes


def new_model(**options):
    return tiny_model("llama", **{"num_hidden_layers": 1} | options).to("sim").train()


def test_with_room_to_spare_a_step_takes_one_pass_after_the_first(either_kind):
    model = packing.autopack(new_model(), check=False)
    first, *later = train(model, steps_of(model, 3))
    assert first >= 7 and later == [1, 1]
    how = packing.explain(model)
    assert how.capacity > 4096 and f"The capacity was {how.capacity:,} tokens, raised to take" in str(how)
    assert not _global_optimizer_post_hooks


def test_it_waits_for_an_optimiser_step_and_leaves_a_chosen_capacity_and_the_cpu_alone():
    model = packing.autopack(new_model(), check=False)
    for batches in steps_of(model, 2):  # as when loss scaling skips the first steps
        with packing.step(model, batches):
            loop(model, batches)
    assert packing.explain(model).capacity < 512 and "until an optimiser step" in str(packing.explain(model))
    train(model, steps_of(model, 2), capacity=600)
    assert "600 tokens, as was asked for" in str(packing.explain(model))
    on_cpu = tiny_model("llama", num_hidden_layers=1).train()
    train(on_cpu, steps_of(on_cpu, 2, prefix=100))
    assert packing.explain(on_cpu).capacity_reason == "that of the largest micro-batch"
    assert not _global_optimizer_post_hooks


@pytest.mark.parametrize("room", [1.1, 2, 6])
@pytest.mark.parametrize("job", ["plain", "checkpointing", "a long shared prompt"])
def test_a_job_that_fits_unpacked_still_fits(sim, job, room):
    """`room` times the memory that the plain job needs. Without a peak of its own, a Mac is the harder case."""
    sim.behave_like("mps")
    data = {"lengths": "uniform:4,12", "prefix": 400} if "prompt" in job else {}

    def peak_of_training(packs):
        gc.collect()
        sim.peak = start = sim.allocated
        model = new_model(num_hidden_layers=3, vocab_size=1024)
        if job == "checkpointing":
            model.gradient_checkpointing_enable()
        train(model, steps_of(model, 2, **data), packs=packs)
        return start, sim.peak - start

    start, needed = peak_of_training(packs=False)
    sim.limit = start + int(room * needed)
    assert peak_of_training(packs=True)[1] <= room * needed


def test_a_job_that_changes_is_measured_again():
    model = packing.autopack(new_model(), check=False)
    model.model.embed_tokens.requires_grad_(False)
    assert train(model, steps_of(model, 2))[-1] == 1
    model.requires_grad_(True)
    first, second = train(model, steps_of(model, 2))
    assert first >= 7 and second == 1


def test_a_trainer_gets_the_weights_of_the_plain_job_on_a_cpu(tmp_path, fresh_accelerate, capsys):
    model = tiny_model("llama", num_hidden_layers=1).train()
    features = made_up_features(model, "gsm8k", 2048, 1, examples=16)
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "max_steps": 3}
    plain_sgd = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
    options = transformers.TrainingArguments(tmp_path, **sizes, **plain_sgd, dataloader_pin_memory=False)
    trainer = packing.autopack(transformers.Trainer(copy.deepcopy(model), options, pad, features))
    trainer.train()

    train(model, [[pad(features)]] * 3, packs=False, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    assert trainer.model.device.type == "sim" and error(weights(trainer.model).cpu(), weights(model)) < 1e-5
    assert packing.explain(trainer).capacity > 4096 and "raised to take" in capsys.readouterr().out


def test_ranks_agree_on_the_capacity_of_the_one_with_the_least_room():
    on_two_ranks("tests.simulated.two_ranks")
