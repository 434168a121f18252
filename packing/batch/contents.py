"""Reading a batch to learn which examples it holds, and where each one is."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import PackingError
from ..segments import Segments
from .dense_masks import DenseMask
from .features import restarts


@dataclass(frozen=True)
class Contents:
    """The examples in a batch of `shape`, in reading order. A *slot* is an index into the flattened batch."""

    shape: tuple[int, int]
    segments: Segments
    slots: NDArray[np.int64]  # of the examples' tokens; every other slot is padding
    packed: bool  # the batch marks boundaries, as opposed to holding one example in each row
    own_positions: bool = False  # the caller's position ids are not simply 0, 1, 2, ... in each example
    own_masks: list[Tensor] | None = None  # each example's block of a 4D mask that says more than the boundaries do

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @cached_property
    def real(self) -> NDArray[np.bool_]:
        """(B, T): true for the examples' tokens."""
        real = np.zeros(self.size, bool)
        real[self.slots] = True
        return real.reshape(self.shape)

    @cached_property
    def padding_before(self) -> NDArray[np.bool_]:
        """(B, T): true before each row's first token."""
        return ~np.logical_or.accumulate(self.real, axis=1)

    @cached_property
    def padding_after(self) -> NDArray[np.bool_]:
        """(B, T): true for all other padding."""
        return ~self.real & ~self.padding_before

    @cached_property
    def follows(self) -> NDArray[np.bool_]:
        """For each slot, whether the slot before it holds the previous token of the same example."""
        follows = np.zeros(self.size, bool)
        follows[self.slots[1:]] = (np.diff(self.slots) == 1) & (self.segments.position_ids[1:] > 0)
        return follows


class HostCopies:
    """Integer inputs as numpy arrays. Tensors that are fetched together cost one wait for the device."""

    def __init__(self, *needed_later: Any) -> None:
        self._needed_later = needed_later
        self._arrays: dict[int, tuple[Tensor, NDArray]] = {}  # by id; holding the tensor keeps its id unique

    def fetch(self, *values: Any) -> None:
        tensors = filter(torch.is_tensor, (*values, *self._needed_later))
        wanted = [tensor for tensor in tensors if id(tensor) not in self._arrays]
        integers = [tensor for tensor in wanted if not tensor.is_floating_point()]
        for device in {tensor.device for tensor in integers}:
            group = [tensor for tensor in integers if tensor.device == device]
            joined = torch.cat([tensor.flatten().long() for tensor in group]).cpu()
            for tensor, part in zip(group, joined.split([tensor.numel() for tensor in group]), strict=True):
                self._arrays[id(tensor)] = tensor, part.view(tensor.shape).numpy()

    def __getitem__(self, value: Any) -> NDArray:
        if not torch.is_tensor(value):
            return np.asarray(value)
        if value.is_floating_point() and id(value) not in self._arrays:
            self._arrays[id(value)] = value, value.detach().float().cpu().numpy()
        self.fetch(value)
        return self._arrays[id(value)][1]


def tokens_of(inputs: Mapping[str, Any]) -> Tensor | None:
    """The call's token ids or embeddings: (B, T) or (B, T, D)."""
    tokens = inputs.get("input_ids")
    if tokens is None:
        tokens = inputs.get("inputs_embeds")
    return tokens if torch.is_tensor(tokens) and tokens.ndim >= 2 else None


def read_contents(inputs: Mapping[str, Any], host: HostCopies | None = None) -> Contents | None:
    """The batch's examples, or None if it has no tokens, or a mask of its own that marks no boundaries.

    Boundaries are stated by `cu_seq_lens_q` or `seq_lengths`. Failing those, they are where the position ids start
    again, where `seq_idx` or a 2D mask steps to a new number, and between the blocks of a 4D mask.
    """
    tokens = tokens_of(inputs)
    if tokens is None:
        return None
    host = host or HostCopies()
    shape = (tokens.shape[0], tokens.shape[1])
    mask = inputs.get("attention_mask")
    flat_mask = mask if torch.is_tensor(mask) and mask.shape == shape else None
    host.fetch(flat_mask, *map(inputs.get, ("position_ids", "seq_idx", "cu_seq_lens_q", "seq_lengths")))
    offsets = stated_offsets(inputs, host)
    if offsets is not None:
        _require_offsets_to_cover(offsets, shape[0] * shape[1])

    if flat_mask is not None and not _marks_tokens(flat_mask, host):
        flat_mask = None
    dense = DenseMask.read(mask, shape)
    if mask is not None and flat_mask is None and dense is None:
        if offsets is None:
            return None
        raise PackingError(
            "This packed batch has an attention_mask that is neither (rows, tokens) of whole numbers nor (rows, heads, "
            "tokens, tokens), so it cannot be divided among the examples. Remove it: the boundaries replace it."
        )
    real = np.ones(shape, bool)
    if flat_mask is not None:
        real = host[flat_mask] != 0
    elif dense is not None:
        real = dense.real
    slots = np.flatnonzero(real)
    if len(slots) == 0:
        return None

    # A new example starts wherever any of these numberings of the tokens changes.
    rows = slots // shape[1]
    numberings = [rows]
    positions = _positions(inputs.get("position_ids"), shape, slots, host)
    if flat_mask is not None:
        numberings.append(host[flat_mask].ravel()[slots])
    if dense is not None:
        numberings.append(dense.blocks.ravel()[slots])
    if offsets is not None:
        numberings.append(np.searchsorted(offsets, slots, "right"))
    else:
        numberings += _inferred_numberings(inputs.get("seq_idx"), positions, shape, slots, host)
    starts = np.append(True, (np.diff(numberings) != 0).any(0))
    segments = Segments.from_starts(starts)
    packed = offsets is not None or len(segments) > len(np.unique(rows))

    if dense is not None and not packed:
        return None
    own_masks = None if dense is None else dense.own_masks(segments, slots)
    own_positions = positions is not None and bool((positions != segments.position_ids).any())
    return Contents(shape, segments, slots, packed, own_positions, own_masks)


def _marks_tokens(mask: Tensor, host: HostCopies) -> bool:
    """False for a 2D mask that is added to the scores, weighs the tokens or is being learned."""
    values = host[mask]
    return not mask.requires_grad and bool(((values >= 0) & (values == values.round())).all())


def stated_offsets(inputs: Mapping[str, Any], host: HostCopies) -> NDArray | None:
    if inputs.get("cu_seq_lens_q") is not None:
        offsets = host[inputs["cu_seq_lens_q"]].ravel()
        # Accelerate cuts each tensor of a stream's batch to the number of rows, which leaves the offsets [0].
        # The batch's `seq_idx` has one row, stays whole, and says the same.
        if offsets.tolist() == [0] and inputs.get("seq_idx") is not None:
            steps = np.diff(host[inputs["seq_idx"]].ravel(), prepend=-1) != 0
            return Segments.from_starts(steps).offsets
        return offsets
    if inputs.get("seq_lengths") is not None:
        return np.append(0, host[inputs["seq_lengths"]].cumsum())
    return None


def _require_offsets_to_cover(offsets: NDArray, total: int) -> None:
    """Equal neighbours are fine: TRL pads its offsets with empty segments."""
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != total or (np.diff(offsets) < 0).any():
        raise PackingError(
            f"cu_seq_lens_q or seq_lengths must mark offsets that rise from 0 to the batch's {total:,} tokens, but "
            f"gives {np.array2string(offsets, threshold=12)}. Build the batch with packing.collate, and do not "
            "truncate, pad or split it afterwards. Prompt tuning, nn.DataParallel and context parallelism do so: "
            "use LoRA, and torchrun with whole rows on each rank."
        )


def _positions(given: Any, shape: tuple[int, int], slots: NDArray, host: HostCopies) -> NDArray | None:
    """The real tokens' position ids, (planes, tokens). Qwen-VL has three or four planes, and other models one."""
    if not torch.is_tensor(given) or given.shape[-1] != shape[1] or given.ndim > 3:
        return None
    planes = len(given) if given.ndim == 3 else 1
    return np.broadcast_to(host[given], (planes, *shape)).reshape(planes, -1)[:, slots]


def _inferred_numberings(
    seq_idx: Any, positions: NDArray | None, shape: tuple[int, int], slots: NDArray, host: HostCopies
) -> list[NDArray]:
    numberings = []
    if torch.is_tensor(seq_idx) and seq_idx.shape == shape:
        numberings.append(host[seq_idx].ravel()[slots])
    if positions is not None:
        # An image's time, height and width do not rise from token to token. Of four planes, the first is the text's.
        starts = (positions == 0).all(0) if len(positions) == 3 else restarts(positions[0])
        numberings.append(starts.cumsum())
    return numberings


def require_contents(batch: Mapping[str, Any]) -> Contents:
    contents = read_contents(batch)
    if contents is None:
        raise PackingError(
            "The batch does not show where its examples are. Pass the whole batch, with its input_ids and either "
            "its boundaries or a 2D attention_mask."
        )
    return contents


def unpack(tensor: Tensor, batch: Mapping[str, Any]) -> list[Tensor]:
    """Cut a tensor that has a value for each token of `batch` into one tensor for each example, without padding.

    `tensor` is (rows, tokens, ...), or flat as (rows * tokens, ...). The batch may be packed or padded, and
    gradients flow through.

    >>> batch = {"input_ids": torch.tensor([[5, 6, 7, 8, 9]]), "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
    >>> unpack(batch["input_ids"], batch)
    [tensor([5, 6, 7]), tensor([8, 9])]
    """
    contents = require_contents(batch)
    if tensor.shape[:2] == contents.shape:
        tensor = tensor.flatten(0, 1)
    elif tensor.shape[:1] != (contents.size,):
        raise PackingError(
            f"A tensor of shape {tuple(tensor.shape)} does not have a value for each token of this batch, whose "
            f"shape is {contents.shape}. If it was shifted by one token, pad it back to the batch's width."
        )
    if len(contents.slots) < contents.size:
        tensor = tensor[torch.from_numpy(contents.slots).to(tensor.device)]
    return list(tensor.split(contents.segments.lengths.tolist()))
