"""What the layers do with a packed row: attention goes to a kernel that knows the boundaries, and no mask is built.

transformers asks a model's config which attention function to call. Inside a packed row the config names ours.
`torch.compile` traces this file, so its usual paths read only the row's tensors and constants.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ..core.batch import BOUNDARY_NAMES
from ..core.errors import PackingError
from ..models import internals
from ..models.devices import autocast_dtype, send
from .attention import choose, operator
from .attention.flash import FusedKernel
from .attention.kernel import AttentionOptions, AttentionPattern, LayerFacts, Offsets
from .call import UNFOLLOWED_CHECKPOINT, PackedRow, UnsupportedOnPackedRow, current_row, current_scope
from .state import MaskType

_IMPLEMENTATION = "packing"  # our name in transformers' AttentionInterface
_NOT_FOR_ATTENTION = ("position_ids", "cache_position", "layer_idx", *BOUNDARY_NAMES)


def register_attention() -> None:
    AttentionInterface.register(_IMPLEMENTATION, packed_attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, lambda **request: defer(request, _row()))


def attention_name(config: Any) -> str | None:
    """The attention function that the config names now: ours in a packed row, and otherwise its own."""
    scope = current_scope()
    if isinstance(scope, PackedRow):
        for own in scope.configs:
            if own is config:
                return _IMPLEMENTATION
    return internals.own_attention_implementation(config)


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
    if row.kv_cache is not None:
        return _attend_in_a_step(kernel, module, query, key, value, options, row).unsqueeze(0), None
    attend = _attend_compiled if torch.compiler.is_compiling() else _attend
    return attend(kernel, query, key, value, options, row).unsqueeze(0), None


def _attend(name: str, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, row: PackedRow) -> Tensor:
    return choose.KERNELS[name].attend(query, key, value, row.spans(options.pattern), options)


_attend_outside_the_graph = torch.compiler.disable(_attend)


@torch.compiler.disable
def _attend_in_a_step(
    name: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, row: PackedRow
) -> Tensor:
    key, value = row.kv_cache(module, key, value)
    return _attend(name, query, key, value, options, row)


def _attend_compiled(
    name: str, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, row: PackedRow
) -> Tensor:
    kernel = choose.KERNELS[name]
    if options.pattern.custom:
        return _attend_outside_the_graph(name, query, key, value, options, row)
    if isinstance(kernel, FusedKernel) and kernel.can_be_compiled and not (row.shares or options.pattern.chunk):
        offsets = row.offsets.to(query.device)  # each example is one span
        return kernel.varlen(query, key, value, Offsets(offsets, offsets, row.longest, row.longest), options)
    return operator.attend(name, query, key, value, row.encoded, options)


@torch.compiler.assume_constant_result
def _choose(wanted: str, loaded_with: str | None, device: torch.device, *facts: Any) -> str:
    """The kernel's name, chosen once for each kind of layer. Compiled code asks only while it is traced."""
    row, key = _row(), (wanted, loaded_with, device, facts)
    if key not in row.isolation.kernels:
        layer = LayerFacts(choose.gpu_capability(device), *facts)
        row.isolation.kernels[key] = choose.choose_kernel(layer, device, wanted, loaded_with)
    name, why = row.isolation.kernels[key]
    row.kernels[name] = why
    return name


def _row() -> PackedRow:
    row = current_row()
    if row is None:
        raise PackingError(UNFOLLOWED_CHECKPOINT)
    return row


class NoisePerExample:
    """Wraps NEFTune's hook, which scales its noise by the input's length. That must be the example's length."""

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


# What the layers get in place of the row's attention mask.


MaskKwargs = dict[str, Any]  # the keywords with which transformers asks for a mask


class DeferredMask:
    """The model's request for a mask, kept so that it can be answered for one example at a time.

    Any attempt to compute with it raises, so a layer with its own mask arithmetic cannot go unnoticed.
    """

    def __init__(self, request: MaskKwargs, pattern: AttentionPattern, conversions: tuple = ()) -> None:
        self._request, self.pattern, self._conversions = request, pattern, conversions

    def native(self, count: int, length: int) -> Any:
        """The mask that the model's own attention would get for `count` unpadded examples of this length."""
        build = AttentionMaskInterface().get(internals.attention_implementation(self._request["config"]) or "eager")
        if build is None:
            return None
        mask = build(**{**self._request, "batch_size": count, "q_length": length, "kv_length": length})
        if mask is not None:
            for args, kwargs in self._conversions:
                mask = mask.to(*args, **kwargs)
        return mask

    def allowed(self, length: int) -> Tensor:
        """The boolean mask of one example, (1, 1, length, length)."""
        return _lines(self._request, 0, length, length)

    def __getattr__(self, name: str) -> Any:
        raise _misuse()

    def to(self, *args: Any, **kwargs: Any) -> "DeferredMask":
        return DeferredMask(self._request, self.pattern, (*self._conversions, (args, kwargs)))

    def __getitem__(self, index: Any) -> "DeferredMask":
        whole = (slice(None), slice(0, None))
        if isinstance(index, tuple) and all(isinstance(part, slice) and part in whole for part in index):
            return self
        raise _misuse()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise _misuse()


def _misuse() -> UnsupportedOnPackedRow:
    return UnsupportedOnPackedRow("it works on the attention mask itself" if current_row() else UNFOLLOWED_CHECKPOINT)


def defer(request: MaskKwargs, row: PackedRow) -> DeferredMask:
    """What transformers gets when it asks for the mask of a packed row."""
    request = {**request, "attention_mask": None, "q_offset": 0, "kv_offset": 0}
    function = request.get("mask_function")
    if function is None or function is getattr(masking_utils, "causal_mask_function", None):
        return DeferredMask(request, AttentionPattern())
    if function is getattr(masking_utils, "bidirectional_mask_function", None):
        return DeferredMask(request, AttentionPattern(causal=False))
    # A cached pattern needs no arithmetic, so it neither breaks a compiled graph nor waits for the device.
    cached = None if row.has_flagged_tokens else row.patterns.get(_mask_type(request))
    return DeferredMask(request, cached or _measured_pattern(request, row))


def _mask_type(request: MaskKwargs) -> MaskType:
    return request.get("local_size") or 0, bool(request.get("use_vmap"))


@torch.compiler.disable
def _measured_pattern(request: MaskKwargs, row: PackedRow) -> AttentionPattern:
    """Build a few lines of one example's mask, and see which known pattern they match."""
    size = request.get("local_size")
    holds_row_data = any(row.tokens in tensor.shape for tensor in _captured_tensors(request["mask_function"]))
    if holds_row_data and row.has_flagged_tokens:
        raise UnsupportedOnPackedRow("its mask depends on an input that marks single tokens, such as token_type_ids")
    # A mask without data of this row can be built for any length. Take one that shows where its window ends.
    length = row.segments.longest if holds_row_data else max(row.segments.longest, 2 * (size or 0) + 2)
    edges = [size - 1, size, size + 1, 2 * size - 1, 2 * size] if size else []
    queries = sorted({query for query in [0, 1, length // 2, length - 1, *edges] if query < length})
    seen = torch.cat([_lines(request, query, 1, length)[0, 0] for query in queries]).cpu()

    query, key = torch.tensor(queries)[:, None], torch.arange(length)
    candidates = {AttentionPattern(): key <= query, AttentionPattern(causal=False): (key - query).abs() < length}
    if size:
        candidates[AttentionPattern(window=size)] = (key <= query) & (query - key < size)
        candidates[AttentionPattern(chunk=size)] = (key <= query) & (key // size == query // size)
        candidates[AttentionPattern(causal=False, window=size + 1)] = (key - query).abs() <= size
    fits = [pattern for pattern, mask in candidates.items() if torch.equal(mask, seen)]
    pattern = fits[0] if fits and not request.get("use_vmap") else AttentionPattern(custom=True)
    if candidate := row.isolation.candidate:  # a pattern is cached only if every probe row shows the same one
        agrees = candidate.patterns_found.get(_mask_type(request), pattern) == pattern
        candidate.patterns_found[_mask_type(request)] = pattern if agrees and not holds_row_data else None
    return pattern


def _lines(request: MaskKwargs, first: int, count: int, length: int) -> Tensor:
    """`count` lines of the boolean mask of an example of `length` tokens, from line `first` on."""
    shape = {"batch_size": 1, "q_offset": first, "q_length": count, "kv_length": length}
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return AttentionMaskInterface()["sdpa"](**{**request, **shape, **never_skip})


def _captured_tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in a mask function's closure, and in those of the functions that it combines."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _captured_tensors(item)
    else:
        for cell in getattr(value, "__closure__", None) or ():
            yield from _captured_tensors(cell.cell_contents)
