"""What `packing-lab gpu` checks and times of the library: its kernels, a training step and a trainer."""

import contextlib
import copy
import io
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import profile
from transformers import modeling_utils

from ..core.batch import Batch, to_device
from ..core.collate import pad
from ..core.segments import Segments
from ..isolation.attention import choose
from ..isolation.attention.choose import KERNEL_NAMES
from ..isolation.attention.kernel import LayerFacts
from ..isolation.attention.sdpa import without_cudnn
from ..models.devices import CPU, is_accelerator, pick_dtype, release_memory, wait
from ..models.experiments import copy_sharing_weights
from ..models.random_models import tiny_model
from ..reference import is_same_number
from ..steps.api import autopack, explain
from .arms import OUT_OF_MEMORY, pace_of, seconds_for
from .curve import CURVE_ARMS, curve, first_row_length
from .machine import Checks, Outcome, Setup, Skipped, against_target
from .throughput import Race, made_up_features, race

# Each attention kernel inside a model. Against the alone run in fp32 on the CPU, its error in half precision may be
# twice that of the alone run on the device.


ON_THE_HUB = ("kernels-community/flash-attn2", "kernels-community/flash-attn3")  # only if they are in the cache
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_HEADS, _HEAD_SIZE = 4, 64
_WINDOW = 40


def kernel_checks(setup: Setup) -> Checks:
    for kernel, precision in product([*choose.KERNEL_NAMES, *ON_THE_HUB], HALF_DTYPES):
        name = f"{kernel.replace('kernels-community', 'Hub')}, {precision}"
        yield name, partial(check_kernel, kernel, HALF_DTYPES[precision], setup.device)


def check_kernel(kernel: str, dtype: torch.dtype, device: torch.device) -> Outcome:
    layer = LayerFacts(choose.gpu_capability(device), dtype, _HEAD_SIZE, _HEAD_SIZE)
    if obstacle := choose.KERNELS.get(kernel, choose.KERNELS["torch_varlen"]).obstacle(layer):
        raise Skipped(obstacle)
    if dtype == torch.bfloat16 and is_accelerator(device) and pick_dtype("auto", device) != dtype:
        raise Skipped("bf16 is not known to be native on this device")

    ratios = {}
    for window, key_heads in product([None, _WINDOW], [_HEADS, _HEADS // 2]):
        model = _with_kernel(copy.deepcopy(_model(window, key_heads, device)).to(dtype), kernel)
        for shared in (False, True):
            examples = _examples(shared)
            found = _run(model, [examples])
            how = explain(model)
            assert [*how.kernels] == [kernel] and how.computed_tokens == Segments.sharing(examples).distinct, how

            truth = _alone(window, key_heads, shared, torch.float32, CPU)
            alone = _alone(window, key_heads, shared, dtype, device)
            case = f"window {window}, {key_heads} key heads, {'shared prefixes' if shared else 'nothing shared'}"
            ratios[case] = {
                name: float((found[name] - truth[name]).norm() / (alone[name] - truth[name]).norm()) for name in truth
            }
    worst = np.max([ratio for case in ratios.values() for ratio in case.values()])  # NaN if any is
    summary = f"{len(ratios)} cases, with up to {worst:.2f}x the alone run's error"
    return bool(worst <= 2), summary, {"error_over_the_alone_runs": ratios}


@cache
def _model(window: int | None, key_heads: int, device: torch.device) -> Any:
    heads: dict[str, Any] = {"num_attention_heads": _HEADS, "num_key_value_heads": key_heads, "head_dim": _HEAD_SIZE}
    return tiny_model("mistral", num_hidden_layers=1, sliding_window=window, **heads).to(device)


def _with_kernel(model: Any, kernel: str) -> Any:
    """Without the self-check, which would step around a wrong kernel before its error is measured here."""
    if kernel not in ON_THE_HUB:
        return autopack(model, kernel=kernel, check=False)
    try:
        model.set_attn_implementation(kernel)
        modeling_utils.ALL_ATTENTION_FUNCTIONS[kernel]  # after one failure, the name is accepted but not loaded
    except (ImportError, OSError, ValueError, KeyError):
        raise Skipped("it needs the package `kernels`, and must be in the Hub's cache") from None
    return autopack(model, check=False)


def _examples(shared: bool) -> list[np.ndarray]:
    """Their lengths cross the kernels' tiles of 64 and 128."""
    random = np.random.default_rng(0)
    lengths = [257, 19, 1, 130, 64]
    long, short, single, middle, other = (random.integers(10, 100, length) for length in lengths)
    if not shared:
        return [long, short, single, middle, other]
    late_fork = np.append(long[:-20], middle)
    fork_of_a_fork = np.append(late_fork[:-5], single)
    early_fork = np.append(long[:11], short)
    return [long, late_fork, other, long[:5], fork_of_a_fork, early_fork, long]


@cache
def _alone(window: int | None, key_heads: int, shared: bool, dtype: torch.dtype, device: torch.device) -> Any:
    model = copy.deepcopy(_model(window, key_heads, device)).to(dtype)
    with without_cudnn(device):
        return _run(model, [[example] for example in _examples(shared)])


def _run(model: Any, batches: list[list[np.ndarray]]) -> dict[str, Tensor]:
    """The real tokens' logits, and the gradients of their summed loss for the attention's three projections."""
    attention = model.model.layers[0].self_attn
    weights = {name: getattr(attention, f"{name[0]}_proj").weight for name in ("queries", "keys", "values")}
    logits, losses = [], []
    for examples in batches:
        batch = to_device(pad({"input_ids": ids} for ids in examples), model.device)
        output = model(**batch, num_items_in_batch=1)
        logits.append(output.logits[batch["attention_mask"].bool()].detach())
        losses.append(output.loss)
    gradients = torch.autograd.grad(losses, list(weights.values()))
    results = {"logits": torch.cat(logits), **dict(zip(weights, gradients, strict=True))}
    return {name: result.to(CPU, torch.float32) for name, result in results.items()}


# Training steps in several ways, in a size that suits the device.


# The shape of a file of 86 conversations with tools: one system prompt, and a short exchange after it.
TOOL_CALLS: dict[str, Any] = {"spec": "uniform:25,84", "prefix": 238, "group": 1 << 16, "rows": 1}
_CONVERSATIONS, _LONGEST = 86, 512
_OVER_PADDING, _OVER_ISOLATE = 1.5, 2.5  # the targets


class Work:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.model = setup, setup.load()
        self.pace = pace_of(self.model)
        self.rounds = 5 if self.pace.busy_tokens / self.pace.rate < 0.5 and not setup.is_rehearsal else 1

    def unrelated(self, tokens: int) -> list[Any]:
        return made_up_features(self.model, "gsm8k", tokens, rows=1)

    def step_tokens(self) -> int:
        lengths = [len(feature["input_ids"]) for feature in self.unrelated(1 << 15)]
        return _LONGEST * max(self.pace.rows_in_a_step(lengths, _LONGEST), 2)

    def tool_calls(self) -> list[Any]:
        """All of the file if the device can take it."""
        examples = min(_CONVERSATIONS, 4 * self.pace.busy_tokens // 300, self.pace.slots_in_memory // 2 // 322)
        return made_up_features(self.model, capacity=_LONGEST, examples=max(examples, 2), **TOOL_CALLS)

    def race(self, features: list[Any], arms: list[str]) -> Race:
        """On one batch of them all."""
        tokens = sum(len(feature["input_ids"]) for feature in features)
        *_, result = race(self.model, features, tokens, arms=arms, rounds=self.rounds, pace=self.pace)
        return result


def step_checks(setup: Setup) -> Checks:
    work = Work(setup)
    yield "each kernel against padding", partial(_each_kernel, work)
    yield "sharing against isolate", partial(_sharing, work)
    yield "ever longer rows", partial(_curve, work)
    yield "profile of the sharing step", partial(_profile, work)


def _each_kernel(work: Work) -> Outcome:
    arms = ["padded_to_longest", *(f"isolate_{kernel}" for kernel in KERNEL_NAMES), "autopack"]
    result = work.race(work.unrelated(work.step_tokens()), arms)
    result.timings = [timing for timing in result.timings if "cannot run here" not in (timing.skipped or "")]
    gains = {timing.kernel: result.measured_gain(timing) for timing in result.timings[1:-1]}
    return _outcome(work, result, gains, _OVER_PADDING)


def _sharing(work: Work) -> Outcome:
    result = work.race(work.tool_calls(), ["isolate", "autopack"])
    return _outcome(work, result, {"autopack": result.measured_gain(result.timings[1])}, _OVER_ISOLATE)


def _outcome(work: Work, result: Race, gains: dict[str, Any], target: float) -> Outcome:
    figures = {"model": work.setup.model_name, **result.to_dict()}
    if any(timing.skipped == OUT_OF_MEMORY for timing in result.timings):
        raise Skipped("this device has too little memory")
    if broken := [timing for timing in result.timings if timing.correct is False or timing.skipped]:
        return False, f"{broken[0].arm}: {broken[0].skipped or 'not as the examples alone'}", figures
    said = ", ".join(f"{name} {gain:.2f}x" for name, gain in gains.items())
    verdict = against_target(min(gains.values()), target, work.setup)
    return True, f"{said} on {result.baseline.tokens:,} tokens; {verdict}", figures


def _curve(work: Work) -> Outcome:
    seconds = 2 if work.setup.is_rehearsal else 20
    *_, result = curve(work.model, work.unrelated, first_row_length(work.model, _LONGEST), work.pace, seconds)
    ends = [
        f"{CURVE_ARMS[line.arm]} to {line.points[-1].row_length:,}" if line.points else f"{line.arm}: {line.stopped}"
        for line in result.lines
    ]
    has_run = all(line.stopped in (None, OUT_OF_MEMORY) for line in result.lines)
    return has_run, ", ".join(ends), {"model": work.setup.model_name, **result.to_dict()}


def _profile(work: Work) -> Outcome:
    model = autopack(copy_sharing_weights(work.model)).train()
    figures = profile_step(model, to_device(pad(work.tool_calls()), model.device))
    how = explain(model)
    figures |= {"real_tokens": how.real_tokens, "computed_tokens": how.computed_tokens, "kernels": how.kernels}
    busy = f", of which the device works {figures['device_ms']:.0f} ms" if figures["device_ms"] else ""
    summary = f"{figures['step_ms']:.0f} ms{busy}, {' + '.join(how.kernels)}"
    return how.computed_tokens < how.real_tokens, summary, figures


_TOP = 15


def profile_step(model: Any, batch: Batch) -> dict[str, Any]:
    """If the device works for much less than the step takes, the host is the limit. Not every device tells."""
    step_seconds = min(seconds_for(model, [batch]) for _ in range(3))  # apart, as the profiler slows the host down
    with profile() as profiler:
        seconds_for(model, [batch])
    events = profiler.key_averages()
    operators = [event for event in events if event.device_type == DeviceType.CPU]
    kernels = [event for event in events if event.device_type != DeviceType.CPU]
    return {
        "step_ms": 1000 * step_seconds,
        "device_ms": sum(kernel.self_device_time_total for kernel in kernels) / 1000 or None,
        "top_on_host": _top(operators, "self_cpu_time_total"),
        "top_on_device": _top(operators, "self_device_time_total") if kernels else None,
    }


def _top(operators: list[Any], microseconds: str) -> list[dict[str, Any]]:
    costliest = sorted(operators, key=lambda operator: -getattr(operator, microseconds))[:_TOP]
    return [{"name": each.key, "calls": each.count, "ms": getattr(each, microseconds) / 1000} for each in costliest]


# Fine-tuning in transformers' Trainer at a batch of 1 x 16, with and without `autopack(trainer)`.


_FIRST_STEPS = 2
_SLOW = 1000  # tokens a second, below which the job is made smaller


@dataclass
class _Log(transformers.TrainerCallback):
    device: torch.device
    ends: list[float] = field(default_factory=list)  # of each step
    losses: list[float] = field(default_factory=list)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        wait(self.device)
        self.ends.append(time.perf_counter())

    @property
    def step_seconds(self) -> float:
        steady = self.ends[_FIRST_STEPS - 1 :]
        return statistics.median(end - start for start, end in pairwise(steady))


class _OnOneDevice(transformers.TrainingArguments):
    """By itself, Trainer would take every GPU of the machine."""

    n_gpu = 1

    @property
    def device(self) -> torch.device:
        super().device  # noqa: B018 - reading it sets Accelerate up
        return torch.device(os.environ["ACCELERATE_TORCH_DEVICE"])


def trainer_checks(setup: Setup) -> Checks:
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(setup.device)  # this part has a process of its own
    model = setup.load("float32")
    is_slow = setup.is_rehearsal or pace_of(model).rate < _SLOW
    accumulation, steps = (2, 3) if is_slow else (16, 8)
    shapes = {"GSM8K's lengths": {"spec": "gsm8k", "rows": 1}, "tool calls": TOOL_CALLS}
    for name, shape in shapes.items():
        features = made_up_features(model, capacity=512, examples=accumulation * steps, **shape)
        yield f"{name} at 1 x {accumulation}", partial(_check_trainer, model, features, accumulation)


def _check_trainer(model: Any, features: list[Any], accumulation: int) -> Outcome:
    dtype = pick_dtype("auto", model.device)
    plain, _ = _train(model, features, accumulation, dtype, packs=False)
    packed, how = _train(model, features, accumulation, dtype, packs=True)
    is_right = all(is_same_number(*pair, dtype) for pair in zip(packed.losses, plain.losses, strict=True))
    speed, losses = plain.step_seconds / packed.step_seconds, "the same" if is_right else "OTHER"
    figures = {"speed": speed, "losses": packed.losses, "plain_losses": plain.losses, "explain": str(how)}
    figures |= {"step_seconds": packed.step_seconds, "plain_step_seconds": plain.step_seconds}
    return is_right, f"{speed:.2f}x the plain job, with {losses} losses, at a capacity of {how.capacity:,}", figures


def _train(model: Any, features: list[Any], accumulation: int, dtype: torch.dtype, packs: bool) -> tuple[_Log, Any]:
    release_memory()
    log = _Log(model.device)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation, "num_train_epochs": 1}
        place = {"use_cpu": model.device.type == "cpu", "bf16": dtype == torch.bfloat16, "dataloader_pin_memory": False}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "logging_steps": 1}
        options = _OnOneDevice(folder, **sizes, **place, **quiet)
        trainer = transformers.Trainer(copy.deepcopy(model), options, pad, features, callbacks=[log])
        (autopack(trainer) if packs else trainer).train()
    log.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return log, explain(trainer) if packs else None
