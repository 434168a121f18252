"""The ways of batching that a benchmark compares, and how one training step of each is timed."""

import statistics
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import is_flash_attn_2_available

from ..core.batch import Batch, to_device
from ..core.collate import collate, pad
from ..core.errors import PackingError, brief
from ..core.labels import Feature
from ..core.segments import IGNORE, Segments
from ..isolation.install import isolate
from ..models import internals
from ..models.anatomy import context_length, ordinary_tokens
from ..models.devices import (
    free_memory,
    input_device,
    is_accelerator,
    is_out_of_memory,
    keeps_a_peak,
    peak_memory,
    wait,
)
from ..models.experiments import copy_sharing_weights
from ..recipes import RECIPES
from ..steps.api import autopack, explain, step
from .forecast import Batching, in_groups

RowFeatures = list[Feature]
StepRows = list[RowFeatures]


@dataclass(frozen=True)
class Arm:
    title: str
    batching: str  # "capacity", "longest", "grouped", "limit", "same memory", or the name of a recipe
    kernel: str | None = None  # for isolate and autopack, or "flash" for transformers' own flash attention
    autopacks: bool = False
    whole_steps: bool = False


ARMS = {
    "padded_to_capacity": Arm("Padded to capacity", "capacity"),
    "padded_to_longest": Arm("Padded to the longest", "longest"),
    "length_grouped": Arm("Length-grouped", "grouped"),
    "naive": Arm("Packed, naive", "naive"),
    "dense_mask": Arm("Packed, dense mask", "positions_no_cache"),  # transformers' own packed path
    "isolate": Arm("Packed, isolate", "isolate", "auto"),
    "autopack": Arm("autopack(model)", "longest", "auto", autopacks=True),
    "whole_step": Arm("autopack(trainer)", "longest", "auto", autopacks=True, whole_steps=True),
    "padded_same_memory": Arm("Padded, in a packed step's memory", "same memory"),
    "autopack_same_memory": Arm("autopack, in a packed step's memory", "same memory", "auto", autopacks=True),
    "limit": Arm("Limit: equal lengths", "limit"),
    "isolate_flash_attention_4": Arm("isolate, FlashAttention 4", "isolate", "flash_attention_4"),
    "isolate_flash_attention_3": Arm("isolate, FlashAttention 3", "isolate", "flash_attention_3"),
    "isolate_flash_attention_2": Arm("isolate, FlashAttention 2", "isolate", "flash_attention_2"),
    "isolate_torch_varlen": Arm("isolate, PyTorch varlen", "isolate", "torch_varlen"),
    "isolate_sdpa": Arm("isolate, SDPA", "isolate", "sdpa"),
    "transformers_flash": Arm("transformers, flash attention", "flattening_collator", "flash"),
}
MAIN_ARMS = tuple(ARMS)[:6]
JOB_ARMS = ("padded_to_longest", "isolate", "autopack", "whole_step")
BASELINE = "padded_to_longest"
NO_FUSED_KERNEL, OWN_LAYERS = "sdpa by segment", "own layers"


def set_up(model: Any, arm: Arm) -> Any:
    if arm.kernel == "flash":
        if not is_flash_attn_2_available():
            raise PackingError("flash-attn is not installed")
        model.set_attn_implementation("flash_attention_2")
    elif arm.kernel:
        (autopack if arm.autopacks else isolate)(model, kernel=arm.kernel)
    return model


def kernel_of(model: Any, arm: Arm) -> str:
    """The attention kernel of a model that has run in this arm."""
    if arm.kernel in (None, "flash"):
        return internals.attention_implementation(model.config) or ""
    return " + ".join(explain(model).kernels).replace("sdpa", NO_FUSED_KERNEL) or OWN_LAYERS


def batches_of(arm: Arm, steps: list[StepRows], capacity: int) -> list[Batch]:
    """Most arms make one batch of each step's examples. The others deal the same examples out in their own way."""
    if arm.batching in RECIPES:
        return [_packed(arm.batching, step) for step in steps]
    if arm.batching == "limit":
        return [_of_equal_lengths(_examples(step)) for step in steps]
    if arm.batching == "longest":
        return [pad(_examples(step)) for step in steps]

    features = [feature for step in steps for feature in _examples(step)]
    if arm.batching == "capacity":  # every such batch costs the same, so a few stand for all
        groups = in_groups(features, len(steps[0]))[: max(len(steps), 2)]
        return [pad(group, capacity) for group in groups]
    if arm.batching == "same memory":
        return [pad(group) for group in _groups_that_fit(arm, features, len(steps[0]) * capacity)]
    size = -(-len(features) // max(len(steps), 2))  # one batch alone would have nothing to group
    by_length = sorted(features, key=lambda feature: len(feature["input_ids"]))
    return [pad(group) for group in in_groups(by_length, size)]


def _groups_that_fit(arm: Arm, features: list[Feature], most_tokens: int) -> list[list[Feature]]:
    """The examples in order, in batches that send at most this many tokens through the layers."""
    groups: list[list[Feature]] = [[]]
    for feature in features:
        ids = [member["input_ids"] for member in (*groups[-1], feature)]
        computed = Segments.sharing(ids).distinct if arm.autopacks else len(ids) * max(map(len, ids))
        if computed > most_tokens:
            groups.append([])
        groups[-1].append(feature)
    return groups


def _examples(step: StepRows) -> list[Feature]:
    return [feature for row in step for feature in row]


def _packed(recipe: str, step: StepRows) -> Batch:
    """A recipe with offsets takes a step's rows joined into one. The others take them as rows, padded at the end."""
    if "boundaries" in RECIPES[recipe].inputs:
        return collate(_examples(step))
    rows = [RECIPES[recipe].collate(row) for row in step]
    batch = dict(rows[0])
    for name in filter(lambda name: torch.is_tensor(batch[name]), batch):
        filler = IGNORE if name == "labels" else 0
        batch[name] = pad_sequence([row[name][0] for row in rows], batch_first=True, padding_value=filler)
    return batch


def _of_equal_lengths(features: list[Feature]) -> Batch:
    """The same tokens, dealt into as many examples of one length."""
    tokens = collate(features)["input_ids"][0]
    even = tokens[: len(tokens) // len(features) * len(features)].view(len(features), -1)
    return {"input_ids": even, "labels": even, "use_cache": False}


def with_other_lengths(step: StepRows, shorter_by: int) -> StepRows:
    """The same rows, with each example `shorter_by` tokens shorter, but by at most a sixteenth of its length."""

    def shortened(feature: Feature) -> Feature:
        length = len(feature["input_ids"])
        kept = length - min(shorter_by, length // 16)
        return {name: values[:kept] for name, values in feature.items()}

    return [[shortened(feature) for feature in row] for row in step]


# Timing a step, on examples of a size that suits the model and its device.


OUT_OF_MEMORY = "out of memory"


def random_features(model: Any, lengths: Sequence[int]) -> list[dict[str, Any]]:
    random, tokens = np.random.default_rng(0), ordinary_tokens(model)
    return [{"input_ids": random.choice(tokens, length)} for length in lengths]


def seconds_for(model: Any, batches: list[Batch], job: Batching | None = None, whole_steps: bool = False) -> float:
    """Gradients add up over the job's accumulation. The model's own `.grad`s are left as they were."""
    job, device = job or Batching(), input_device(model)
    weights = list(model.parameters())
    before = [weight.grad for weight in weights]
    wait(device)
    start = time.perf_counter()
    try:
        for micro_batches in in_groups(batches, job.accumulation):
            model.zero_grad()
            with step(model, micro_batches, job.capacity) if whole_steps else nullcontext():
                for batch in micro_batches:
                    model(**batch).loss.backward()
        wait(device)
        return time.perf_counter() - start
    finally:
        for weight, gradient in zip(weights, before, strict=True):
            weight.grad = gradient


def what_the_peak_is(device: torch.device) -> str:
    return "peak memory" if keeps_a_peak(device) else "activations kept for the backward pass"


def why_it_failed(error: Exception) -> str:
    return OUT_OF_MEMORY if is_out_of_memory(error) else brief(error)


_LENGTH = 128  # of each example in the trial steps
_ON_A_CPU = 512  # tokens that keep one busy
_MOST_TOKENS = 65_536
_BUSY = 3  # a step that takes this many times as long as a tiny one is limited by the device
_LONG_STEP = 0.5  # seconds
SHARE_OF_MEMORY = 0.4  # that a benchmark plans to use. Past all of it, a laptop would swap and raise no error.


@dataclass(frozen=True)
class Pace:
    """Of training steps without padding."""

    busy_tokens: int  # a step of this many keeps the device busy, or is as large as time and memory allow
    rate: float  # tokens a second
    slots_in_memory: int  # a batch of this many would fill the free memory
    launch_seconds: float  # what a step takes however small it is; 0 on a CPU, which launches nothing

    def rows_in_a_step(self, lengths: Sequence[int], capacity: int) -> int:
        """Enough to keep the device busy, if the same examples still fit in memory when they are padded."""
        padded_row = capacity * max(lengths) / statistics.mean(lengths)
        return max(min(self.busy_tokens // capacity, int(SHARE_OF_MEMORY * self.slots_in_memory / padded_row)), 1)


def pace_of(model: Any) -> Pace:
    """How much work suits the model on its device.

    The host launches a step's operators one by one, which takes as long for ten tokens as for ten thousand. Until the
    device has more to do than that, a benchmark times only the launches.
    """
    device, runner = input_device(model), copy_sharing_weights(model).train()
    gradients = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    room, tokens = max(free_memory(device) - gradients, 0), 2 * _LENGTH
    seconds, activations = _trial_step(runner, tokens, gradients)
    if not is_accelerator(device):
        return Pace(_ON_A_CPU, tokens / seconds, room * tokens // activations, 0.0)

    launch_seconds, _ = _trial_step(runner, 8, gradients)
    while seconds < min(_BUSY * launch_seconds, _LONG_STEP) and tokens < _MOST_TOKENS:
        if 2 * activations > SHARE_OF_MEMORY * room:
            break
        tokens *= 2
        seconds, activations = _trial_step(runner, tokens, gradients)
    return Pace(tokens, tokens / seconds, room * tokens // activations, launch_seconds)


def _trial_step(model: Any, tokens: int, gradient_bytes: int) -> tuple[float, int]:
    """Its seconds, and the bytes of its activations."""
    device, length = input_device(model), min(tokens, _LENGTH, context_length(model.config) or _LENGTH)
    batch = to_device(pad(random_features(model, [length] * (tokens // length))), device)
    # A device's own peak includes gradients. In a second micro-batch all of them exist, so they can be taken off.
    repeats, included = (2, gradient_bytes) if keeps_a_peak(device) else (1, 0)
    with peak_memory(device, model.parameters()) as peak:
        first = seconds_for(model, [batch] * repeats, Batching(accumulation=repeats)) / repeats
    activations = max(peak() - included, 1)
    return min(first, seconds_for(model, [batch])), activations


PRESETS = {
    "gsm8k": "lognormal:145,0.35",  # fitted to GSM8K's training set in GPT-2 tokens
    "skewed": "lognormal:150,1.0",
    "short": "uniform:2,16",
}
FORMS = f"{', '.join(PRESETS)}, uniform:LOW,HIGH, lognormal:MEDIAN,SIGMA, or a CSV file of length,count"


def draw_lengths(spec: str, size: int, longest: int) -> NDArray[np.int64]:
    """A seeded draw, clipped to between 2 and `longest`.

    >>> draw_lengths("uniform:5,5", 3, longest=4)
    array([4, 4, 4])
    """
    random = np.random.default_rng(0)
    kind, _, numbers = PRESETS.get(spec, spec).partition(":")
    try:
        if Path(spec).is_file():
            lengths, counts = read_histogram(spec)
            drawn = random.choice(lengths, size, p=counts / counts.sum())
        elif kind == "uniform":
            low, high = map(int, numbers.split(","))
            drawn = random.integers(low, high, size, endpoint=True)
        elif kind == "lognormal":
            median, sigma = map(float, numbers.split(","))
            drawn = median * random.lognormal(0, sigma, size)
        else:
            raise ValueError("no such distribution or file")
    except ValueError as error:
        raise PackingError(f"Cannot draw lengths from {spec!r} ({error}). Use {FORMS}.") from None
    return drawn.round().clip(2, longest).astype(np.int64)


def read_histogram(path: str | Path) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    lengths, counts = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, ndmin=2).T
    return lengths, counts
