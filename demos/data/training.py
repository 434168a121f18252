"""The visitor's training job, and the one figure for it that every view gives."""

import threading
from dataclasses import dataclass, replace

from packing.lab import Batching, Forecast, PackingError

from ..checkpoints.checkpoint import chosen
from ..checkpoints.inspecting import context_of
from ..server.forgetting import forgettable
from ..server.hosting import Hosting
from ..state.settings import Settings
from .examples import Data, data_of

_COUNTING = threading.Lock()  # several panels ask at once


@dataclass(frozen=True)
class Training:
    trainer: str  # "sft", "dpo", "grpo" or "loop"
    data: Data
    forecast: Forecast
    context: int | None  # the model's

    @property
    def job(self) -> Batching:
        """With the capacity of the forecast."""
        return replace(self.forecast.job, capacity=self.forecast.pass_capacity)


def training_of(settings: Settings, hosting: Hosting) -> Training:
    checkpoint = chosen(settings, hosting)
    data = data_of(settings, checkpoint)
    trainer = settings.choice("trainer") or ("dpo" if data.has_pairs else "sft")
    if trainer == "dpo" and not data.has_pairs:
        raise PackingError("DPO needs both answers of preference pairs, and these are none. Choose another trainer.")
    if trainer != "dpo" and data.has_pairs:
        raise PackingError("Only DPO takes both answers of a pair. Choose DPO, or set “Answers of pairs” to Automatic.")
    context = context_of(checkpoint)
    max_length = context if context and data.lengths.max() > context else None
    job = replace(settings.job, capacity=settings.number_or_none("pass_capacity"), max_length=max_length)
    with _COUNTING:
        return Training(trainer, data, _forecast(data, job.for_grpo() if trainer == "grpo" else job), context)


@forgettable(8)
def _forecast(data: Data, job: Batching) -> Forecast:
    return data.forecast(job)
