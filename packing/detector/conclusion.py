"""The evidence of an examination, and the report that is made of it."""

import platform
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ..devices import device_name, dtype_name
from ..isolation import explain, is_isolated
from ..models import internals
from ..models.anatomy import config_of, embeddings_of
from ..models.properties import input_device
from ..version import __version__
from .data.reach import thresholds
from .report import Report
from .results import Result, findings_of, outcomes, verdict_of
from .running.trial import Trial


@dataclass
class Evidence:
    model: Any
    wanted_row: float = 0  # in tokens: how far the user would like it to look
    results: list[Result] = field(default_factory=list)
    reach: Counter[str] = field(default_factory=Counter)
    unreached: list[str] = field(default_factory=list)
    autocast: torch.dtype | None = None
    loss_scale: str | None = None  # "mean" or "sum", if the loss was explained

    def add_batch(self, trial: Trial, has_gradients: bool) -> None:
        found, is_real = trial.found, trial.case.is_real
        row = int((found.owners.reshape(found.ids.shape) >= 0).sum(1).max())
        longest = max(len(found.intact(index)) for index in range(len(trial.examples)))
        sizes = {"examples": len(trial.examples), "rows": len(found.ids), "tokens": trial.case.tokens}
        self.reach.update(batches=1, real_batches=int(is_real))
        for name, size in {**sizes, "example_tokens": longest, "row_tokens": row}.items():
            self.reach[name] = max(size, self.reach[name])
        if has_gradients:
            self.reach.update(real_gradient_batches=int(is_real))
            self.reach["gradient_row_tokens"] = max(row, self.reach["gradient_row_tokens"])

    def report(self, **more_environment: str) -> Report:
        findings = findings_of(self.results)
        return Report(
            verdict_of(findings),
            findings,
            notes=list(dict.fromkeys(note for result in self.results for note in result.notes)),
            unreached=self._unreached(),
            environment=self._environment() | more_environment,
            measurements=self._measurements(),
            reach=dict(self.reach),
            checks=outcomes(self.results),
        )

    def _measurements(self) -> dict[str, Any]:
        """The first of each, but those of a check that failed go before all, and of gradient errors the largest."""
        results = sorted(self.results, key=lambda result: result.passed)
        measured = {name: value for result in reversed(results) for name, value in result.measured.items()}
        errors = [result.measured["gradient_error"] for result in results if "gradient_error" in result.measured]
        return measured | ({"gradient_error": max(errors)} if errors else {})

    def _unreached(self) -> list[str]:
        longest = self.reach["example_tokens"]
        unreached = [str(limit) for limit in thresholds(config_of(self.model)) if limit.length >= longest]
        if 0 < self.reach["tokens"] < self.wanted_row:
            return [
                *unreached,
                *dict.fromkeys(self.unreached),
                f"rows of more than {self.reach['row_tokens']:,} tokens",
            ]
        return [*unreached, *dict.fromkeys(self.unreached)]

    def _environment(self) -> dict[str, str]:
        model, config = self.model, config_of(self.model)
        kernel = str(internals.attention_implementation(config) or "its own")
        if is_isolated(model):
            how = explain(model)
            used = [*how.kernels, *["own layers, per segment"] * bool(how.per_segment)]
            kernel = f"isolate ({', '.join(used)}) over {kernel}" if used else kernel
        return {
            "model": getattr(model, "name_or_path", "") or type(model).__name__,
            "architecture": config.model_type or "not from transformers",
            "mode": "train" if model.training else "eval",
            "device": device_name(input_device(model)),
            "dtype": dtype_name(next(embeddings_of(model).parameters()).dtype),
            **({"autocast": dtype_name(self.autocast)} if self.autocast else {}),
            "kernel": kernel,
            "packing": __version__,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "python": platform.python_version(),
        }
