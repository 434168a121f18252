"""Choosing the attention kernel for a layer, and testing a fused kernel before its first use."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ...core.errors import PackingError, brief
from ...core.segments import Segments
from ...models.devices import CPU, raise_if_out_of_memory, random_state_kept
from .flash import FlashAttention2, FlashAttention3, FlashAttention4, FusedKernel, TorchVarlen
from .kernel import AttentionOptions, AttentionPattern, Kernel, LayerFacts, Spans
from .sdpa import Sdpa, Stacks, plain_attention

_FASTEST_FIRST = (FlashAttention3, FlashAttention4, FlashAttention2, TorchVarlen, Sdpa)
KERNEL_NAMES = tuple(kind.name for kind in _FASTEST_FIRST)
KERNELS: dict[str, Kernel] = {kind.name: kind() for kind in _FASTEST_FIRST}  # those from the Hub are added when used

_ON_THE_HUB = re.compile(r"kernels-community/(?:vllm-)?flash-attn(?P<generation>[234]?)(?:@.+)?")
_GENERATIONS = {"": FlashAttention2, "2": FlashAttention2, "3": FlashAttention3, "4": FlashAttention4}


def choose_kernel(
    layer: LayerFacts, device: torch.device, wanted: str = "auto", loaded_with: str | None = None
) -> tuple[str, str]:
    """The name of a kernel in `KERNELS`, and why it was chosen.

    Args:
        wanted: the user's choice.
        loaded_with: the model's own `attn_implementation`. If that is a FlashAttention, it is tried first.
    """
    if wanted != "auto":
        if problem := KERNELS[wanted].obstacle(layer) or _fault_of(wanted, layer, device):
            raise PackingError(f"The {wanted} kernel cannot run here: {problem}. Use kernel='auto'.")
        return wanted, "it was asked for"

    own = _flash_attention_named(loaded_with or "")
    passed_over: dict[str, list[str]] = {}  # an obstacle -> the kernels that it stops
    for name in dict.fromkeys([own, *KERNEL_NAMES] if own else KERNEL_NAMES):
        problem = KERNELS[name].obstacle(layer)
        if problem is None and name == FlashAttention3.name != own and layer.gpu != (9, 0):
            problem = "it is faster only on a Hopper GPU"
        problem = problem or _fault_of(name, layer, device)
        if problem is None:
            break
        passed_over.setdefault(problem, []).append(name)
    if name == own:
        return name, "the model was loaded with it"
    why = "; ".join(f"not {' or '.join(names)}, as {problem}" for problem, names in passed_over.items())
    return name, why or "it is the fastest kernel, and it supports this layer"


def _fault_of(name: str, layer: LayerFacts, device: torch.device) -> str | None:
    return fault_of(KERNELS[name], layer, device) if isinstance(KERNELS[name], FusedKernel) else None


def _flash_attention_named(implementation: str) -> str | None:
    """The kernel behind one of transformers' names for attention, if that is a FlashAttention."""
    name = implementation.removeprefix("paged|")
    if name not in KERNELS and (match := _ON_THE_HUB.fullmatch(name)):
        KERNELS[name] = _GENERATIONS[match["generation"]](name)
    return name if "flash" in name and name in KERNELS else None


@cache
def gpu_capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


# The test of a fused kernel, whose build may not suit the card, or may ignore a window. It runs forward and backward
# on a small random row. Its error against fp32 attention on the CPU may be twice that of plain attention in its dtype.


_MARGIN = 2
_LENGTHS = [130, 1, 70]  # they cross the kernels' tiles of 64 and 128
_PREFIX = 40
_KEY_HEADS = 2
_SOFTCAP = 1.0  # low enough to change every score
_DROPOUT = 0.5
_RESULTS = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values")

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@cache
def fault_of(kernel: Kernel, layer: LayerFacts, device: torch.device) -> str | None:
    """What is wrong with the kernel for this layer, or None.

    The caller is in the middle of a forward pass. The test runs in a new thread, which is free of that pass's autocast,
    `no_grad`, checkpointing and compiler.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_find_fault, kernel, layer, device).result()


def _find_fault(kernel: Kernel, layer: LayerFacts, device: torch.device) -> str | None:
    torch.get_device_module(device).set_device(device)
    try:
        with torch.autograd.set_multithreading_enabled(False), random_state_kept([device]):
            test = _KernelTest(kernel, layer, device)
            return test.find_difference() or (test.find_fault_in_dropout() if layer.dropout else None)
    except Exception as error:  # a kernel may raise anything
        raise_if_out_of_memory(error)
        return f"it raises on this device ({brief(error)})"


class _KernelTest:
    def __init__(self, kernel: Kernel, layer: LayerFacts, device: torch.device) -> None:
        self.kernel, self.dtype, self.device = kernel, layer.dtype, device
        pattern = AttentionPattern(layer.causal, layer.window)
        self.spans = _row_for(pattern)
        self.options = AttentionOptions(layer.head_size**-0.5, pattern, softcap=_SOFTCAP if layer.softcap else None)

        of_queries = (int(self.spans.queries.sum()), _KEY_HEADS * layer.group_size, layer.head_size)
        of_keys = (self.spans.segments.distinct, _KEY_HEADS, layer.head_size)
        random = np.random.default_rng(0)
        drawn = [random.standard_normal(shape, np.float32) for shape in (of_queries, of_keys, of_keys, of_queries)]
        *self.inputs, self.output_gradient = (torch.from_numpy(each).to(layer.dtype) for each in drawn)

    def find_difference(self) -> str | None:
        truth = self._run(self._plainly, CPU, torch.float32)
        rounded = self._run(self._plainly, CPU, self.dtype)
        found = self._run_kernel(self.options)
        for name, own, plain, true in zip(_RESULTS, found, rounded, truth, strict=True):
            if not (own - true).norm() <= _MARGIN * (plain - true).norm():  # so that NaN fails
                return f"its {name} differs from that of plain attention on this device"
        return None

    def find_fault_in_dropout(self) -> str | None:
        """Its draws are its own, so they cannot be compared. But both passes must drop the same weights.

        The output is linear in the values, so then <output, its gradient> = <values, their gradient>.
        """
        output, _, _, value_gradient = self._run_kernel(self.options._replace(dropout=_DROPOUT))
        forward, backward = output * self.output_gradient, self.inputs[2] * value_gradient
        rounding = torch.finfo(self.dtype).eps * (forward.norm() + backward.norm())
        if not (forward.sum() - backward.sum()).abs() <= _MARGIN * rounding:
            return "its backward pass drops other weights than its forward pass"
        return "it ignores dropout" if torch.equal(output, self._run_kernel(self.options)[0]) else None

    def _plainly(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stacks = Stacks(self.spans)
        pieces = stacks.split(query, key, value)
        return stacks.join([plain_attention(q, k, v, stack.mask(CPU), self.options) for q, k, v, stack in pieces])

    def _run_kernel(self, options: AttentionOptions) -> list[Tensor]:
        return self._run(partial(self.kernel.attend, spans=self.spans, options=options), self.device, self.dtype)

    def _run(self, attend: Attend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """The `_RESULTS`, in fp32 on the CPU."""
        inputs = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in self.inputs]
        output = attend(*inputs)
        gradients = torch.autograd.grad(output, inputs, self.output_gradient.to(device, dtype))
        return [result.detach().to(CPU, torch.float32) for result in (output, *gradients)]


def _row_for(pattern: AttentionPattern) -> Spans:
    """Its first example outgrows the window. If it is causal, that much of it is a prefix, which needs no queries."""
    extra = pattern.window or _PREFIX
    lengths = [extra + _LENGTHS[0], *_LENGTHS[1:]]
    if not pattern.causal:
        return Spans(Segments(lengths), pattern)
    return Spans(Segments([extra, *lengths], shared=[0, extra, 0, 0]), pattern, prefixes=1)
