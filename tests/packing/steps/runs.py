"""Three optimiser steps on the same examples, padded or packed. Also a script, for torchrun."""

import sys

import datasets
import torch
import transformers

import packing
from packing.core.collate import pad
from packing.models.random_models import tiny_model
from tests.support import make_features

FEATURES = make_features([30, 18, 5, 7, 12, 24, 40, 8, 16, 14, 9, 9])  # four rows of 48
OPTIONS = {"report_to": [], "use_cpu": True, "max_steps": 3, "optim": "sgd", "learning_rate": 0.1}
OPTIONS |= {"max_grad_norm": 0.0, "save_strategy": "no", "disable_tqdm": True, "lr_scheduler_type": "constant"}


class EqualTrainer(packing.EqualExampleWeight, transformers.Trainer):
    pass


def rows():
    return packing.pack_dataset(datasets.Dataset.from_list(FEATURES), 48)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def by_hand(architecture, equal=False):
    """The reference: one padded batch, or for equal weights each example alone, on the untouched model."""
    model = tiny_model(architecture).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    groups = [[feature] for feature in FEATURES] if equal else [FEATURES]
    for _ in range(3):
        optimizer.zero_grad()
        (sum(model(**pad(group)).loss for group in groups) / len(groups)).backward()
        optimizer.step()
    return weights(model)


def with_trainer(model, folder, accumulation, batch_size, equal=False, data=None, **options):
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    arguments = transformers.TrainingArguments(folder, **sizes, **OPTIONS, **options)
    kind = EqualTrainer if equal else transformers.Trainer
    return kind(model, arguments, data_collator=packing.collate, train_dataset=rows() if data is None else data)


def targets_evaluated(folder, rows, batch_size, equal=False):
    """How many targets reach `compute_metrics`, and the loss."""
    trainer = with_trainer(
        packing.isolate(tiny_model("llama")), folder, 1, 1, equal, per_device_eval_batch_size=batch_size
    )
    trainer.compute_metrics = lambda found: {"targets": int((found.label_ids != -100).sum())}
    metrics = trainer.evaluate(rows)
    return metrics["eval_targets"], metrics["eval_loss"]


if __name__ == "__main__":
    folder, results = sys.argv[1], {}
    options = {"ddp_backend": "gloo", "accelerator_config": {"dispatch_batches": False}}
    stream = packing.pack_dataset(datasets.Dataset.from_list(FEATURES).to_iterable_dataset(), 48)
    for name, case in {"tokens": {}, "examples": {"equal": True}, "stream": {"data": stream}}.items():
        trainer = with_trainer(packing.isolate(tiny_model("jamba")), folder, 2, 1, **case, **options)
        trainer.train()
        results[name] = weights(trainer.model)
    trainer = with_trainer(packing.isolate(tiny_model("llama")), folder, 1, 1, data=rows().select(range(3)), **options)
    results["odd"] = trainer.train().global_step
    results["verdict"] = packing.check_trainer(trainer).verdict
    batches = [packing.collate([row]) for row in rows()][: 2 + trainer.args.process_index]
    trainer.get_train_dataloader = lambda: batches
    results["uneven"] = [found.code for found in packing.check_trainer(trainer).findings]
    OPTIONS["ddp_backend"] = "gloo"
    results["evaluated"] = [targets_evaluated(folder, rows(), size) for size in (8, 3, 2, 1)]
    results["evaluated"].append(targets_evaluated(folder, rows(), 8, equal=True))
    torch.save(results, f"{folder}/{trainer.args.process_index}.pt")
