"""Why logits differ from the alone run although nothing leaks. Each experiment gives its evidence, or None."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ...batch import Batch
from ...errors import count
from ...models.anatomy import config_of
from ..catalogue import finding
from ..data.reach import Threshold, thresholds
from ..data.rows import Example
from ..report import Finding
from ..running.trial import Effect, Trial
from .repair import attempt, has_wrong_positions, repaired, right_positions, with_rows


@dataclass(frozen=True)
class _Difference:
    trial: Trial
    effect: Effect
    thresholds: list[Threshold]

    @property
    def index(self) -> int:
        """Of the first example that differs."""
        return self.effect.tokens[0][0]

    @property
    def example(self) -> Example:
        return self.trial.examples[self.index]

    def is_reproduced_by(self, inputs: Batch) -> bool:
        """Whether the example alone, with these inputs, gets the wrong logits that it got in the batch."""
        alone, places = self.trial.alone, self.trial.found.intact(self.index)
        logits = alone.call(inputs).logits[: len(places)]
        return not alone.compare(self.trial.base.logits[places], logits, self.example).differs.any()


def explain_difference(trial: Trial, effect: Effect) -> Finding:
    evidence = f"Logits differ from the alone run by up to {effect.gap:.3g}, at {count(len(effect.tokens), 'token')}."
    layer = effect.first_layer(float(np.median(effect.comparison.tolerance)) / 2)
    difference = _Difference(trial, effect, thresholds(config_of(trial.subject.model)))
    for code, experiment in _EXPERIMENTS.items():
        if shown := attempt(lambda experiment=experiment: experiment(difference)):  # type: ignore[misc]
            return finding(code, f"{evidence} {shown}", layer, effect.tokens)
    return finding("logits_differ", evidence, layer, effect.tokens)


def _inputs_lost(difference: _Difference) -> str | None:
    trial, example = difference.trial, difference.example
    lost = sorted(name for name in example.extras if trial.base.inputs.get(name) is None)
    inputs = {name: value for name, value in example.as_inputs().items() if name not in lost}
    if lost and difference.is_reproduced_by(inputs):
        return f"They are the logits of the example without its {' and '.join(lost)}."
    return None


def _inner_special_token(difference: _Difference) -> str | None:
    trial, vocabulary, rows = difference.trial, difference.trial.subject.vocabulary, []
    for row in trial.case.rows:
        ids = np.array(row.columns["input_ids"])
        inside = np.concatenate([span[1:-1] for span in row.spans or []])
        ids[inside[vocabulary.is_special(ids[inside])]] = vocabulary.pool[0]
        rows.append(row.reader.read({**row.columns, "input_ids": ids.tolist()}))
    if [example.ids for row in rows for example in row.examples] == [example.ids for example in trial.examples]:
        return None
    return None if with_rows(trial, rows).diff() else "With ordinary tokens in their place the logits are right."


def _positions(difference: _Difference) -> str | None:
    trial, effect = difference.trial, difference.effect
    if not has_wrong_positions(trial):
        return None
    again = repaired(trial, [lambda inputs: {**inputs, "position_ids": right_positions(trial)}], Trial.diff)
    if again is not None and not again:
        return "With the right position ids they are right."
    if again is not None and len(again.tokens) < len(effect.tokens) and again.gap < effect.gap / 2:
        return "With the right position ids most of that goes."
    return None


def _window(difference: _Difference) -> str | None:
    windows = [threshold for threshold in difference.thresholds if threshold.kind == "window"]
    if not windows:
        return None
    size = len(difference.example)
    causal = torch.full((1, 1, size, size), torch.finfo(torch.float32).min).triu(1)
    if difference.is_reproduced_by({**difference.example.as_inputs(), "attention_mask": causal}):
        return f"They are the logits of the example under a plain causal mask, without {windows[0]}."
    return None


def _rope(difference: _Difference) -> str | None:
    trial = difference.trial
    longest = max(map(len, trial.examples))
    given = trial.base.inputs.get("position_ids")
    last = int(given.max()) if torch.is_tensor(given) else trial.found.width - 1
    crossed = [limit for limit in difference.thresholds if limit.kind == "rope" and limit.length <= last]
    if not crossed:
        return None
    # One more token at a far position cannot reach those before it, except by changing the frequencies.
    ids = torch.tensor([[*difference.example.ids, difference.example.ids[0]]])
    positions = torch.tensor([[*range(len(difference.example)), last]])
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids), "use_cache": False}
    if difference.is_reproduced_by(inputs):
        return f"The longest example has {longest:,} tokens, and the positions cross {crossed[-1]}."
    return None


def _row_index(difference: _Difference) -> str | None:
    trial, index = difference.trial, difference.index
    start = int(trial.found.places[index][0]) % trial.found.width
    rows = [row.only(example) for row in trial.case.rows for example in range(len(row.examples))]
    again = with_rows(trial, [rows.pop(index), *rows])
    moved_to_the_front = start > 0 and again.found.places[0][0] % again.found.width == 0
    if moved_to_the_front and all(example != 0 for example, _ in again.diff().tokens):
        return f"Example {index + 1} is wrong at index {start:,} of its row, and right at the start of it."
    return None


_EXPERIMENTS: dict[str, Callable[[_Difference], str | None]] = {
    "inputs_lost": _inputs_lost,
    "inner_special_token": _inner_special_token,
    "positions_not_reset": _positions,
    "window_lost": _window,
    "length_dependent_rope": _rope,
    "row_index": _row_index,
}
