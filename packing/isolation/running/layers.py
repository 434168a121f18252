"""What the layers do with a packed row.

Attention goes to a kernel, a cut module runs once per segment, and NEFTune's noise is scaled for each example.
`torch.compile` traces this file, so its usual paths read only the row's tensors and constants.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ...batch import BOUNDARY_NAMES
from ...devices import autocast_dtype, send
from ...errors import PackingError
from ...models import internals
from ..attention import choosing, operator
from ..attention.flash import FusedKernel
from ..attention.kernel import AttentionOptions, Layer
from ..attention.spans import AttentionPattern, Offsets
from ..patch import Patch
from ..policy import CUT, Cut, cut_of
from .call import Row, UnsupportedOnPackedRow
from .checkpointing import UNFOLLOWED_CHECKPOINT
from .masks import DeferredMask, defer
from .per_segment import run_per_segment
from .scopes import current_row, current_scope

_IMPLEMENTATION = "packing"  # our name in transformers' AttentionInterface
_NOT_FOR_ATTENTION = ("position_ids", "cache_position", "layer_idx", *BOUNDARY_NAMES)


# Attention. transformers asks the config which attention to call. That getter is patched for the whole process, and
# names ours only to a thread that is in a row.


def register_attention() -> None:
    AttentionInterface.register(_IMPLEMENTATION, packed_attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, lambda **request: defer(request, _row()))
    internals.override_attention_implementation(_implementation_for)


def _implementation_for(config: Any) -> str | None:
    scope = current_scope()
    if isinstance(scope, Row):
        for own in scope.configs:
            if own is config:
                return _IMPLEMENTATION
    return None


def packed_attention(
    module: nn.Module,
    query: Tensor,  # (1, H, T, D)
    key: Tensor,  # (1, H_kv, T, D)
    value: Tensor,  # (1, H_kv, T, D_v)
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    """Each token attends to its own example, a shared prefix included (see `Spans`). Gives (1, T, H, D_v)."""
    row = _row()
    for name, given in other.items():  # refuse what would otherwise be ignored
        is_harmless = name in _NOT_FOR_ATTENTION or name in row.input_names
        if given is not None and not isinstance(given, bool) and not is_harmless:
            raise UnsupportedOnPackedRow(f"its attention takes `{name}`")
    if not (query.shape[0] == 1 and query.shape[2] == key.shape[2] == row.tokens):
        raise UnsupportedOnPackedRow("its attention does not have one query and one key for each token")
    if isinstance(attention_mask, DeferredMask):
        pattern = attention_mask.pattern
    elif attention_mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        pattern = AttentionPattern(window=sliding_window)
    else:
        raise UnsupportedOnPackedRow("it builds its own attention mask")
    if row.shares and (pattern.custom or not pattern.causal):
        raise UnsupportedOnPackedRow("its attention is not plainly causal")

    device = query.device
    dtype = autocast_dtype(device) or value.dtype
    query = query.to(dtype).squeeze(0).transpose(0, 1)  # (T, H, D)
    key = key.to(dtype).squeeze(0).transpose(0, 1)
    value = value.to(dtype).squeeze(0).transpose(0, 1)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    mask = attention_mask.allowed if pattern.custom else None
    options = AttentionOptions(scale, pattern, dropout, softcap, s_aux, mask)

    sizes = (int(query.shape[-1]), int(value.shape[-1]))
    extras = (bool(dropout), bool(softcap), s_aux is not None, pattern.custom, pattern.causal, pattern.window)
    kernel = _choose(row.kernel, row.loaded_with, device, dtype, *sizes, *extras, int(query.shape[1] // key.shape[1]))
    if row.exchange is not None:
        return _attend_in_a_step(kernel, module, query, key, value, options, row).unsqueeze(0), None
    attend = _attend_compiled if torch.compiler.is_compiling() else _attend
    return attend(kernel, query, key, value, options, row).unsqueeze(0), None


def _attend(name: str, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, row: Row) -> Tensor:
    return choosing.KERNELS[name].attend(query, key, value, row.spans(options.pattern), options)


_attend_outside_the_graph = torch.compiler.disable(_attend)


@torch.compiler.disable
def _attend_in_a_step(
    name: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, row: Row
) -> Tensor:
    assert row.exchange is not None
    return _attend(name, query, *row.exchange(module, key, value), options, row)


def _attend_compiled(
    name: str, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, row: Row
) -> Tensor:
    kernel = choosing.KERNELS[name]
    if options.pattern.custom:
        return _attend_outside_the_graph(name, query, key, value, options, row)
    if isinstance(kernel, FusedKernel) and kernel.can_be_compiled and not (row.shares or options.pattern.chunk):
        offsets = row.offsets.to(query.device)  # each example is one span
        return kernel.varlen(query, key, value, Offsets(offsets, offsets, row.longest, row.longest), options)
    return operator.attend(name, query, key, value, row.encoded, options)


@torch.compiler.assume_constant_result
def _choose(wanted: str, loaded_with: str | None, device: torch.device, *facts: Any) -> str:
    """The kernel's name, chosen once in a row for each kind of layer. Compiled code asks only while it is traced."""
    chosen = _row().kernels
    if (device, facts) not in chosen:
        layer = Layer(choosing.gpu_capability(device), *facts)
        chosen[device, facts] = choosing.choose(layer, device, wanted, loaded_with)
    return chosen[device, facts][0]


def _row() -> Row:
    row = current_row()
    if row is None:
        raise PackingError(UNFOLLOWED_CHECKPOINT)
    return row


# Other modules that mix tokens.


class PerSegment(Patch):
    """On a cut module. In a packed row it runs once per segment, and otherwise as ever."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cut, row = cut_of(self.module), current_row()
        if cut is None or row is None or (cut.takes_boundaries and row.passes_boundaries):
            return self.__wrapped__(*args, **kwargs)
        return run_per_segment(cut, self.__wrapped__, args, kwargs, row, row.lockstep.get(self.module))


def set_cut(module: nn.Module, cut: Cut | None) -> None:
    """Keep the cut on the module, so that a copy of the module has it too, and patch or unpatch it to match."""
    vars(module)[CUT] = cut or False  # not None, which `preserved` would put back after a new decision
    patch = PerSegment.on(module)
    if cut is not None and patch is None:
        PerSegment(module)
    elif cut is None and patch is not None:
        patch.remove()


def set_cuts(model: nn.Module, cuts: Any) -> None:
    """`cuts` goes by the modules' names. Every other module is marked as examined and not cut."""
    for name, module in model.named_modules():
        set_cut(module, cuts.get(name))


# NEFTune.


class NoisePerExample:
    """NEFTune's hook on the embeddings. It scales its noise by the input's length, which must be the example's."""

    def __init__(self, hook: Callable[..., Tensor]) -> None:
        self.hook = hook

    @torch.compiler.disable
    def __call__(self, module: Any, inputs: Any, output: Tensor) -> Tensor:
        row = current_row()
        if row is None or not module.training or output.shape[:2] != (1, row.segments.total):
            return self.hook(module, inputs, output)
        lengths = torch.from_numpy(row.segments.lengths[row.segments.segment_ids])
        sizes = module.neftune_noise_alpha * (lengths * output.shape[2]).rsqrt()
        sizes = send(sizes.to(output.dtype), output.device)
        return output + torch.empty_like(output).uniform_(-1, 1) * sizes[:, None]


def adds_neftune_noise(model: Any) -> bool:
    embeddings = model.get_input_embeddings()
    hooks = internals.forward_hooks(embeddings).values()
    return embeddings.training and any(isinstance(hook, NoisePerExample) for hook in hooks)
