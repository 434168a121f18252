"""What the layers get in place of the whole row's attention mask, which is never built."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    bidirectional_mask_function,
    causal_mask_function,
    sdpa_mask,
)

from ...models import internals
from ..attention.spans import AttentionPattern
from ..policy import MaskType
from .call import Row, UnsupportedOnPackedRow
from .checkpointing import UNFOLLOWED_CHECKPOINT
from .scopes import current_row

MaskKwargs = dict[str, Any]  # the keywords with which transformers asks for a mask


class DeferredMask:
    """The model's request for a mask, kept so that it can be answered for one example at a time.

    Any attempt to compute with it raises, so a layer with its own mask arithmetic cannot go unnoticed.
    """

    def __init__(self, request: MaskKwargs, pattern: AttentionPattern, conversions: tuple = ()) -> None:
        self._request, self.pattern, self._conversions = request, pattern, conversions

    def native(self, count: int, length: int) -> Any:
        """The mask that the model's own attention would get for `count` unpadded examples of this length."""
        build = ALL_MASK_ATTENTION_FUNCTIONS.get(internals.attention_implementation(self._request["config"]) or "eager")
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


def defer(request: MaskKwargs, row: Row) -> DeferredMask:
    request = {**request, "attention_mask": None, "q_offset": 0, "kv_offset": 0}
    function = request.get("mask_function", causal_mask_function)
    if function is causal_mask_function:
        return DeferredMask(request, AttentionPattern())
    if function is bidirectional_mask_function:
        return DeferredMask(request, AttentionPattern(causal=False))
    # A cached pattern needs no arithmetic, so it neither breaks a compiled graph nor waits for the device.
    cached = None if row.has_marked_tokens else row.patterns.get(_mask_type(request))
    return DeferredMask(request, cached or _measured_pattern(request, row))


def _mask_type(request: MaskKwargs) -> MaskType:
    return request.get("local_size") or 0, bool(request.get("use_vmap"))


@torch.compiler.disable
def _measured_pattern(request: MaskKwargs, row: Row) -> AttentionPattern:
    """Build a few lines of one example's mask, and see which of the known patterns they match."""
    size = request.get("local_size")
    holds_row_data = any(row.tokens in tensor.shape for tensor in _captured_tensors(request["mask_function"]))
    if holds_row_data and row.has_marked_tokens:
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
    if trial := row.isolation.trial:  # a pattern is cached only if every trial row shows the same one
        agrees = trial.patterns_found.get(_mask_type(request), pattern) == pattern
        trial.patterns_found[_mask_type(request)] = pattern if agrees and not holds_row_data else None
    return pattern


def _lines(request: MaskKwargs, first: int, count: int, length: int) -> Tensor:
    """Some lines of one example's boolean mask."""
    shape = {"batch_size": 1, "q_offset": first, "q_length": count, "kv_length": length}
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(**{**request, **shape, **never_skip})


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
