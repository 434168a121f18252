"""Timing real training steps, forward and backward, on the same examples batched in different ways.

Each arm is warmed up, and then the arms take turns, so that a drift in the machine's speed hits all alike.
The figure is real tokens a second: padding costs time and counts for nothing.
"""

import statistics
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import cycle
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils import is_flash_attn_2_available

from ..batch import Batch, Feature, collate, pad, to_device
from ..errors import PackingError, brief, require_choice
from ..isolation import explain, isolate
from ..models.checkpoints import device_name
from ..models.properties import input_device, ordinary_tokens
from ..models.state import twin, without_dropout
from ..planning import plan_rows
from ..recipes import RECIPES
from .divergence import is_noise, relative_error


@dataclass(frozen=True)
class Arm:
    title: str
    batching: str  # "capacity", "longest", "grouped", "limit", or the name of a recipe
    kernel: str | None = None  # for isolate, or "flash" for transformers' own flash attention


ARMS = {
    "padded_to_capacity": Arm("Padded to capacity", "capacity"),
    "padded_to_longest": Arm("Padded to the longest", "longest"),
    "length_grouped": Arm("Length-grouped", "grouped"),
    "naive": Arm("Packed, naive", "naive"),
    "dense_mask": Arm("Packed, dense mask", "positions_no_cache"),  # transformers' own packed path
    "isolate": Arm("Packed, isolate", "isolate", "auto"),
    "limit": Arm("Limit: equal lengths", "limit"),
    "isolate_flash_attention_3": Arm("isolate, FlashAttention 3", "isolate", "flash_attention_3"),
    "isolate_flash_attention_2": Arm("isolate, FlashAttention 2", "isolate", "flash_attention_2"),
    "isolate_torch_varlen": Arm("isolate, PyTorch varlen", "isolate", "torch_varlen"),
    "isolate_sdpa": Arm("isolate, per-segment SDPA", "isolate", "sdpa"),
    "transformers_flash": Arm("transformers, flash attention", "flattening_collator", "flash"),
}
MAIN_ARMS = tuple(ARMS)[:6]
BASELINE = "padded_to_longest"


@dataclass
class Timing:
    arm: str
    title: str
    tokens: int  # real ones
    slots: int  # real and padding
    kernel: str = ""
    error: float | None = None  # of its logits from those of the examples alone, relative to their spread
    correct: bool | None = None  # whether that is no more than noise
    peak_bytes: int | None = None
    seconds: list[float] = field(default_factory=list)
    skipped: str | None = None  # why it could not run

    @property
    def rates(self) -> list[float]:
        return [self.tokens / seconds for seconds in self.seconds]

    @property
    def rate(self) -> float | None:
        return statistics.median(self.rates) if self.seconds else None


@dataclass
class Race:
    """A benchmark so far."""

    device: str
    dtype: str
    memory: str  # what `peak_bytes` measures
    examples: int
    capacity: int
    timings: list[Timing]
    done: int = 0
    total: int = 0

    @property
    def baseline(self) -> Timing:
        ran = [timing for timing in self.timings if not timing.skipped] or self.timings
        return next((timing for timing in ran if timing.arm == BASELINE), ran[0])

    def predicted_gain(self, timing: Timing) -> float:
        """From token counts alone: as if every slot cost the same."""
        return (timing.tokens / timing.slots) / (self.baseline.tokens / self.baseline.slots)

    def measured_gain(self, timing: Timing) -> float | None:
        """The median of the ratios within each round."""
        ratios = [own / base for own, base in zip(timing.rates, self.baseline.rates, strict=False)]
        return statistics.median(ratios) if ratios else None

    def to_dict(self) -> dict[str, Any]:
        arms = [
            asdict(timing)
            | {"tokens_per_second": timing.rate, "predicted_gain": self.predicted_gain(timing)}
            | {"measured_gain": self.measured_gain(timing)}
            for timing in self.timings
        ]
        about = {name: getattr(self, name) for name in ("device", "dtype", "memory", "examples", "capacity")}
        about |= {"torch": str(torch.__version__), "transformers": transformers.__version__}
        return {"format": "packing-lab/bench", "version": 1, **about, "baseline": self.baseline.arm, "arms": arms}


def random_features(model: Any, lengths: Sequence[int]) -> list[dict[str, Any]]:
    random, tokens = np.random.default_rng(0), ordinary_tokens(model)
    return [{"input_ids": random.choice(tokens, length)} for length in lengths]


def fill_rows(lengths: Sequence[int], capacity: int, rows: int) -> list[int]:
    """Indices of a seeded draw of examples that fills `rows` rows. They repeat only if there are too few."""
    chosen, room, misses = [], capacity, 0
    for index in cycle(np.random.default_rng(0).permutation(len(lengths)).tolist()):
        if lengths[index] <= room:
            chosen.append(index)
            room -= lengths[index]
        elif (misses := misses + 1) > 8:
            rows, room, misses = rows - 1, capacity, 0
            if rows == 0:
                break
    return chosen


def trial_rate(model: Any) -> float:
    """Tokens a second in a short training step, by which to size a race."""
    ids = random_features(model, [128] * (16 if input_device(model).type == "cuda" else 2))
    runner, batch = twin(model).train(), to_device(pad(ids), input_device(model))
    return batch["labels"].numel() / min(_timed(runner, [batch]) for _ in range(2))


def race(
    model: Any,
    features: Sequence[Feature],
    capacity: int,
    *,
    arms: Sequence[str] = MAIN_ARMS,
    rounds: int = 5,
    rows_per_step: int = 1,
) -> Iterator[Race]:
    """Yield the results after every pass of one arm over `features`. Stop iterating to cancel.

    `model` must not be isolated. It is not changed: the arms share its weights through shallow copies.
    """
    for name in arms:
        require_choice("arm", name, ARMS)
    device = input_device(model)
    plan = plan_rows([len(feature["input_ids"]) for feature in features], capacity)
    starts = range(0, len(plan), rows_per_step)  # a step's rows are joined into one, as `collate` joins them
    rows = [[features[index] for row in plan[at : at + rows_per_step] for index in row] for at in starts]
    memory = "peak memory of a step" if device.type == "cuda" else "activations kept for the backward pass"
    dtype = str(model.dtype).removeprefix("torch.")
    result = Race(device_name(device), dtype, memory, len(features), capacity, [], total=len(arms) * (rounds + 1))
    work = []
    for name in arms:
        arm = ARMS[name]
        batches = [
            to_device(batch, device) for batch in _batches(arm.batching, features, rows, (rows_per_step, capacity))
        ]
        real = sum(int(b["attention_mask"].sum()) if "attention_mask" in b else b["labels"].numel() for b in batches)
        if arm.batching == "capacity":  # every such step costs the same, so a few stand for all
            real = round(
                sum(len(b["labels"]) for b in batches) * plan.efficiency * len(plan) * capacity / len(features)
            )
        result.timings.append(Timing(name, arm.title, real, sum(batch["labels"].numel() for batch in batches)))
        work.append(batches)
    yield result

    runners: list[Any] = []
    for timing, batches in zip(result.timings, work, strict=True):
        runners.append(None)
        with _skipped_on_failure(timing):
            runners[-1] = _warmed_up(model, ARMS[timing.arm], timing, batches)
        result.done += 1
        yield result
    for turn in range(rounds):
        for index in np.roll(range(len(arms)), -turn).tolist():
            if not (timing := result.timings[index]).skipped:
                with _skipped_on_failure(timing):
                    timing.seconds.append(_timed(runners[index], work[index]))
            result.done += 1
            yield result


def _batches(
    batching: str, features: Sequence[Feature], rows: list[list[Feature]], shape: tuple[int, int]
) -> list[Batch]:
    """A padded step has a packed one's mean number of examples, or its `shape` if padded to capacity."""
    if batching in RECIPES:
        return [RECIPES[batching].collate(row) for row in rows]
    size = -(-len(features) // len(rows))
    if batching == "capacity":
        starts = range(0, len(features), shape[0])[: max(len(rows), 2)]
        return [pad(features[start : start + shape[0]], shape[1]) for start in starts]
    if batching == "limit":  # each row's tokens, dealt into as many equal examples
        flat = [(collate(row)["input_ids"][0], len(row)) for row in rows]
        even = [ids[: len(ids) // count * count].view(count, -1) for ids, count in flat]
        return [{"input_ids": ids, "labels": ids, "use_cache": False} for ids in even]
    if batching == "grouped":
        features = sorted(features, key=lambda feature: len(feature["input_ids"]))
        size = min(size, -(-len(features) // 2))  # one batch alone would have nothing to group
    return [pad(features[start : start + size]) for start in range(0, len(features), size)]


def _warmed_up(model: Any, arm: Arm, timing: Timing, batches: list[Batch]) -> Any:
    runner = twin(model)
    if arm.kernel == "flash":
        if not is_flash_attn_2_available():
            raise PackingError("flash-attn is not installed")
        runner.set_attn_implementation("flash_attention_2")
    elif arm.kernel:
        isolate(runner, kernel=arm.kernel)
    if arm.batching != "limit":
        timing.error = _error(model, runner, arm)
        timing.correct = is_noise(timing.error, model.dtype)
    runner.train()
    with _peak_memory(runner) as peak:
        _timed(runner, [max(batches, key=lambda batch: batch["labels"].numel())])
    timing.peak_bytes = peak()
    isolated = explain(runner) if arm.batching == "isolate" else None
    timing.kernel = (
        (" + ".join(isolated.kernels) or "own layers").replace("sdpa", "per-segment sdpa")
        if isolated
        else runner.config._attn_implementation
    )
    return runner


@torch.no_grad()
def _error(model: Any, runner: Any, arm: Arm) -> float:
    """How far a short example's logits, batched this way behind another, are from those of it alone."""
    first, second = random_features(model, [24, 12])
    device = input_device(model)
    batch = _batches(arm.batching, [first, second], [[first, second]], (1, 36))
    with without_dropout(runner), without_dropout(model):
        alone = model(input_ids=torch.as_tensor(second["input_ids"], device=device)[None]).logits[0].float()
        holder = batch[0] if arm.batching in (*RECIPES, "grouped") else batch[-1]
        logits = runner(**to_device(holder, device)).logits[-1].float()
    return relative_error(logits[24:] if arm.batching in RECIPES else logits[:12], alone)


def _timed(model: Any, batches: list[Batch]) -> float:
    device = input_device(model)
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    wait(device)
    start = time.perf_counter()
    for batch in batches:
        torch.autograd.grad(model(**batch).loss, weights, allow_unused=True)  # leaves `.grad` alone
    wait(device)
    return time.perf_counter() - start


@contextmanager
def _peak_memory(model: Any) -> Iterator[Callable[[], int]]:
    """On a GPU the allocator's peak above the weights. On a CPU, which keeps none, what autograd saves."""
    device = input_device(model)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield lambda: torch.cuda.max_memory_allocated(device) - before
        return
    counted = weakref.WeakSet(parameter.untyped_storage() for parameter in model.parameters())
    sizes = []

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()) not in counted:
            counted.add(storage)
            sizes.append(storage.nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield lambda: sum(sizes)


@contextmanager
def _skipped_on_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        timing.skipped = "out of memory"
    except Exception as error:  # a kernel that is missing, or a model that refuses this arm's inputs
        timing.skipped = brief(error)
