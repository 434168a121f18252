"""Each attention kernel inside a model, against the examples alone, forward and backward.

The truth is the alone run in fp32 on the CPU. In half precision, a kernel may lie twice as far from it as the alone
run on the device does.
"""

import copy
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import modeling_utils

from ..core.batch import to_device
from ..core.collate import pad
from ..core.segments import Segments
from ..isolation.attention.choose import KERNEL_NAMES, KERNELS, gpu_capability
from ..isolation.attention.kernel import LayerFacts
from ..isolation.attention.sdpa import without_cudnn
from ..models.devices import CPU, is_accelerator, pick_dtype
from ..models.random_models import tiny_model
from ..steps.api import autopack, explain
from .running import Checks, Outcome, Skipped
from .setup import Setup

ON_THE_HUB = ("kernels-community/flash-attn2", "kernels-community/flash-attn3")  # only if they are in the cache
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_HEADS, _HEAD_SIZE = 4, 64
_WINDOW = 40


def checks(setup: Setup) -> Checks:
    for kernel, precision in product([*KERNEL_NAMES, *ON_THE_HUB], DTYPES):
        name = f"{kernel.replace('kernels-community', 'Hub')}, {precision}"
        yield name, partial(check, kernel, DTYPES[precision], setup.device)


def check(kernel: str, dtype: torch.dtype, device: torch.device) -> Outcome:
    layer = LayerFacts(gpu_capability(device), dtype, _HEAD_SIZE, _HEAD_SIZE)
    if obstacle := KERNELS.get(kernel, KERNELS["torch_varlen"]).obstacle(layer):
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
