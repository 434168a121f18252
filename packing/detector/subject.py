"""The set-up under test: a model, a collator, and the code that calls the model."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..batch import Batch
from .cases import Example

Collator = Callable[[list[Any]], Any]
# Runs a batch, and hands the output or the loss to the function that stands for the backward pass.
Step = Callable[[Batch, Callable[[Any], None]], None]


@dataclass(frozen=True)
class Subject:
    model: Any
    collate: Callable[[list[Example]], Any]
    step: Step
    eos: int | None = None
    capacity: int | None = None  # it is known not to take longer rows
    equal_examples: bool = False  # its loss is meant to weigh examples equally
    prompts: bool = True  # its data has a way to mask them
    takes_probes: bool = True  # false if its collator needs more than token ids and labels
    token_loss: bool = True  # false if its loss is no sum over examples, as in DPO, and is checked elsewhere
    scales_loss: bool = False  # it makes up for the `num_items_in_batch` that it passes, as Trainer does

    @classmethod
    def of(cls, model: Any, collate: Collator, forward: Callable[[Any, Batch], Any], **options: Any) -> "Subject":
        return cls(
            model,
            lambda examples: collate([example.feature() for example in examples]),
            lambda batch, backward: backward(forward(model, batch)),
            **options,
        )

    def batch(self, examples: list[Example]) -> Any:
        reseed(self.model, 0)
        return self.collate(examples)


def call_model(model: Any, batch: Batch) -> Any:
    return model(**batch)


def reseed(model: Any, seed: int) -> None:
    """Without this, random layers and shuffling collators would look like leaks."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for index in {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}:
        torch.cuda.default_generators[index].manual_seed(seed)
