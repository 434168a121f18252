"""The set-up under test: a model, a collator, and the code that calls the model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...batch import Batch
from ...models.anatomy import model_inside
from ...models.state import reseed
from ...models.vocabulary import Vocabulary
from ..data.rows import Row

Collator = Callable[[list[Any]], Any]
# Runs a batch, and hands the output or the loss to the function that stands for the backward pass.
Step = Callable[[Batch, Callable[[Any], None]], None]


@dataclass(frozen=True)
class Subject:
    model: Any
    collate: Collator
    step: Step
    vocabulary: Vocabulary
    capacity: int | None = None  # it is known not to take longer rows
    equal_examples: bool = False  # its loss is meant to weigh examples equally
    has_labels: bool = True  # false if its loss is not about next tokens, as in DPO
    is_wide: bool = True  # it is run in fp32, whatever its own precision
    only_small_gradients: bool = False  # those of norms and biases, which are quick to compute

    @classmethod
    def of(
        cls,
        given: Any,
        collate: Collator,
        forward: Callable[[Any, Batch], Any],
        eos: int | None = None,
        tokenizer: Any = None,
    ) -> "Subject":
        model = model_inside(given)
        vocabulary = Vocabulary(model, getattr(collate, "tokenizer", tokenizer), eos)
        return cls(model, collate, lambda batch, backward: backward(forward(given, batch)), vocabulary)

    def batch(self, rows: list[Row]) -> Any:
        reseed(self.model, 0)
        return self.collate([copy.deepcopy(row.columns) for row in rows])


def call_model(model: Any, batch: Batch) -> Any:
    return model(**batch)
