"""A fused kernel proves itself before its first use: on the user's device, forward and backward, for one kind of layer.

Its build may not suit the card, or may ignore a window. So it runs on a small random row, and the truth is plain
attention in fp32 on the CPU. It may lie twice as far from that as plain attention in its own dtype does.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ...devices import CPU, raise_if_out_of_memory, random_state_kept
from ...errors import brief
from ...segments import Segments
from .kernel import AttentionOptions, Kernel, Layer
from .sdpa import plain_attention
from .spans import AttentionPattern, Spans
from .stacks import Stacks

_MARGIN = 2
_LENGTHS = [130, 1, 70]  # they cross the kernels' tiles of 64 and 128
_PREFIX = 40
_KEY_HEADS = 2
_SOFTCAP = 1.0  # low enough to change every score
_DROPOUT = 0.5
_RESULTS = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values")

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@cache
def fault_of(kernel: Kernel, layer: Layer, device: torch.device) -> str | None:
    """What is wrong with the kernel for this layer, or None.

    The caller is in the middle of a model's forward pass. A new thread is free of its autocast, its `no_grad`, its
    gradient checkpointing and its compiler.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_find_fault, kernel, layer, device).result()


def _find_fault(kernel: Kernel, layer: Layer, device: torch.device) -> str | None:
    torch.get_device_module(device).set_device(device)
    try:
        with torch.autograd.set_multithreading_enabled(False), random_state_kept([device]):
            proof = _Proof(kernel, layer, device)
            return proof.find_difference() or (proof.find_fault_in_dropout() if layer.dropout else None)
    except Exception as error:  # a kernel may raise anything
        raise_if_out_of_memory(error)
        return f"it raises on this device ({brief(error)})"


class _Proof:
    def __init__(self, kernel: Kernel, layer: Layer, device: torch.device) -> None:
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
