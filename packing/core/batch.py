"""Reading a batch back: which examples it holds, where each one is, and which of its labels count.

A *slot* is one cell of the batch, (B, T), and holds a real token or padding. The batch may come from any collator.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .errors import PackingError
from .segments import IGNORE, Segments

Batch = dict[str, Any]
BOUNDARY_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "seq_lengths")
PER_EXAMPLE = "per_example"  # one key for all such columns, since a name like `query` means something to a model

LABEL_NAMES = ("labels", "shift_labels")

_UNREADABLE_MASK = (
    "This packed batch has an attention_mask that is neither (rows, tokens) of whole numbers nor (rows, heads, "
    "tokens, tokens), so it cannot be divided among the examples. Remove it: the boundaries replace it."
)
_MEDIA = re.compile("pixel_values|input_features|input_values")
_MEDIA_IF_ARRAY = re.compile("image|video|audio")


@dataclass(frozen=True)
class BatchContents:
    """The examples in a batch of `shape`, in reading order."""

    shape: tuple[int, int]
    segments: Segments
    slots: NDArray[np.int64]  # of the examples' tokens; every other slot is padding
    packed: bool  # it marks boundaries; otherwise it is a padded batch, with one example in each row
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
    """Copies of a call's integer inputs on the CPU, as NumPy arrays. Fetching several at once waits for a GPU once."""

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


def read_contents(inputs: Mapping[str, Any], host: HostCopies | None = None) -> BatchContents | None:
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
        raise PackingError(_UNREADABLE_MASK)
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
    return BatchContents(shape, segments, slots, packed, own_positions, own_masks)


def refuse_boundaries_beside_own_mask(inputs: Mapping[str, Any], host: HostCopies) -> None:
    """For a batch that `read_contents` gave up on. Its positions or its `seq_idx` may still say that it is packed."""
    mask = inputs.get("attention_mask")
    axes = mask.ndim if torch.is_tensor(mask) else None
    if mask is None or axes == 4:  # `read_contents` has looked at the positions
        return
    contents = read_contents({**inputs, "attention_mask": mask != 0 if axes == 2 else None}, host)
    if contents is not None and contents.packed:
        # A 2D mask of weights cannot keep examples apart. A `BlockMask`, or a dict of masks, may do so in attention.
        raise (PackingError if axes == 2 else MaskMayLeak)(_UNREADABLE_MASK)


def _marks_tokens(mask: Tensor, host: HostCopies) -> bool:
    """Whether a 2D mask marks tokens. It does not if it is added to the scores, weighs tokens or is being learned."""
    values = host[mask]
    return not mask.requires_grad and bool(((values >= 0) & (values == values.round())).all())


def stated_offsets(inputs: Mapping[str, Any], host: HostCopies) -> NDArray | None:
    """Where each example starts, and where the last one ends, if the batch says so."""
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
    """For a batch without offsets: arrays that each give every real token the number of its example."""
    numberings = []
    if torch.is_tensor(seq_idx) and seq_idx.shape == shape:
        numberings.append(host[seq_idx].ravel()[slots])
    if positions is not None:
        # An image's time, height and width do not rise from token to token. Of four planes, the first is the text's.
        starts = (positions == 0).all(0) if len(positions) == 3 else restarts(positions[0])
        numberings.append(starts.cumsum())
    return numberings


def require_contents(batch: Mapping[str, Any]) -> BatchContents:
    contents = read_contents(batch)
    if contents is None:
        raise PackingError(
            "The batch does not show where its examples are. Pass the whole batch, with its input_ids and either "
            "its boundaries or a 2D attention_mask."
        )
    return contents


def unpack(tensor: Tensor, batch: Mapping[str, Any]) -> list[Tensor]:
    """Split a tensor that has a value for each token of `batch` into one tensor for each example, without padding.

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


def restarts(positions: NDArray) -> NDArray[np.bool_]:
    """True where the positions start again, whatever number the examples start at.

    That is where they fall. A repeat counts only straight after a start, where it is an example of one token.

    >>> restarts(np.array([2, 3, 3, 4, 2, 2, 3])).astype(int)
    array([1, 0, 0, 0, 1, 1, 0])
    """
    falls = np.append(True, positions[1:] < positions[:-1])
    changes = np.append(True, positions[1:] != positions[:-1])
    return falls[changes][changes.cumsum() - 1]


def is_media(name: str, value: Any) -> bool:
    """Whether it is a processor's output for images, video or audio. A file name or an id is not."""
    if value is None:
        return False
    return bool(_MEDIA.search(name) or (_MEDIA_IF_ARRAY.search(name) and getattr(value, "ndim", 0) >= 2))


def to_device(batch: Mapping[str, Any], device: torch.device | str) -> Batch:
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


# What a caller's own 4D attention mask says about padding and boundaries.


BLOCKED = -1e3  # a score that is lowered by this much gets no attention


class MaskMayLeak(PackingError):
    """The batch marks a boundary, and its own mask leaves that open or cannot be read."""


def is_binary_mask(mask: Tensor) -> bool:
    """Whether it allows with 1 and blocks with 0. An additive mask has 0 and a very negative number."""
    return not mask.requires_grad and bool(((mask == 0) | (mask == 1)).all() & mask.any())


def additive_mask(flags: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(flags, dtype=dtype).masked_fill(flags == 0, torch.finfo(dtype).min)


def allowed_by(mask: Tensor) -> Tensor:
    """(B, H, T, T) -> (B, T, T): true where some head may attend."""
    return (mask > BLOCKED if mask.is_floating_point() else mask != 0).any(1)


@dataclass(frozen=True)
class DenseMask:
    mask: Tensor  # as given, with one entry for each row of the batch
    real: NDArray[np.bool_]  # (B, T): the token may see itself, which padding may not
    blocks: NDArray[np.int64]  # (B, T): numbers the blocks along the diagonal, between which nothing is allowed

    @classmethod
    def read(cls, mask: Any, shape: tuple[int, int]) -> "DenseMask | None":
        rows, width = shape
        if not torch.is_tensor(mask) or mask.ndim != 4 or mask.shape[2:] != (width, width):
            return None
        mask = mask.expand(rows, -1, -1, -1)
        allowed = allowed_by(mask)
        real = allowed.diagonal(dim1=1, dim2=2)
        linked = (allowed | allowed.mT) & real[:, :, None] & real[:, None, :]
        index = torch.arange(width, device=mask.device)
        earliest = torch.where(real, linked.byte().argmax(2), width)  # the first token that each is linked with
        earliest_from_here = earliest.flip(1).cummin(1).values.flip(1)
        starts = earliest_from_here >= index
        return cls(mask, real.cpu().numpy(), starts.cumsum(1).cpu().numpy())

    def own_masks(self, segments: Segments, slots: NDArray) -> list[Tensor] | None:
        """Each example's block of the mask, or None if all of them are plainly causal."""
        numbers = self.blocks.ravel()[slots]
        rows, columns = np.divmod(slots, self.real.shape[1])
        later = segments.offsets[1:-1]
        if ((numbers[later] == numbers[later - 1]) & (rows[later] == rows[later - 1])).any():
            raise MaskMayLeak(
                "The batch marks boundaries between examples, but its 4D attention_mask lets tokens see across them. "
                "Remove the mask, or close those cells. An additive mask holds 0 and a very negative number."
            )
        own = []
        for span in segments.slices:
            index = torch.from_numpy(columns[span]).to(self.mask.device)
            own.append(self.mask[rows[span.start]][None, :, index[:, None], index])
        return None if all(map(_is_plainly_causal, own)) else own


def _is_plainly_causal(block: Tensor) -> bool:
    causal = torch.ones(block.shape[2:], dtype=torch.bool, device=block.device).tril()
    if block.is_floating_point():
        return bool(torch.where(causal, block == 0, block <= BLOCKED).all())
    return bool(((block != 0) == causal).all())


# Labels on padding and at boundaries. A label is scored against the output of one slot: the slot before it in
# next-token training, and otherwise its own.
#
#     if that slot is                   then the label
#     a token of the same example       counts. So does an EOS that the mask took for padding
#     padding after an example          counts, so a padded batch must run with its padding
#     padding before an example,        is *stray*. An example alone has no such label, so it is left out of the loss
#     or the example before it          and of its count
#
# A label outside the vocabulary is never touched: it is the caller's ignore index, or an error for the loss to raise.


_ON_PADDING = "Some padding before or between examples has labels. They are left out, as an example alone has none."
_INSIDE_AN_EXAMPLE = (
    "An example of this packed row has an attention_mask of 0 in its middle, and a label that this slot must predict. "
    "If the mask was made with ids.ne(pad), and pad is also EOS, make it from the examples' lengths instead."
)
_AT_A_BOUNDARY = (
    "A packed row has a label on the first token of an example, which would train the example before it to predict "
    "that token. Such labels are left out of the loss. packing.collate masks them."
)
_STILL_COUNTED = (
    "Labels on padding or on first tokens are left out of the loss, but num_items_in_batch may still count them, "
    "which makes the loss too small. Set those labels to -100 before you count."
)


@dataclass(frozen=True)
class LossKind:
    """What is known about the loss that will read the labels."""

    predicts_next: bool  # the output in one slot is scored against the label in the next
    classes: int
    is_known: bool  # it is transformers' own, so it ignores -100 unless the call names another index


@dataclass(frozen=True)
class _Labels:
    """One input that holds labels. Each array is (B, T), and true at the labels of one kind."""

    name: str
    ignore_index: int | None  # None if the loss may well ignore the one label that all the padding has
    counted: NDArray[np.bool_]
    from_padding_after: NDArray[np.bool_]
    from_padding_before: NDArray[np.bool_]
    across_a_boundary: NDArray[np.bool_]


def trains_on_padding(inputs: Mapping[str, Any], contents: BatchContents, host: HostCopies, loss: LossKind) -> bool:
    """Whether a padded batch has a label that only the output of its padding can be scored against."""
    return not contents.packed and any(
        each.from_padding_after.any() for each in _read_labels(inputs, contents, host, loss)
    )


def without_stray_labels(
    inputs: Mapping[str, Any], contents: BatchContents, host: HostCopies, loss: LossKind
) -> tuple[dict[str, Any], list[str]]:
    """The inputs that must change, and what to warn the user of."""
    changes: dict[str, Any] = {}
    warnings, counts = [], None
    for labels in _read_labels(inputs, contents, host, loss):
        if contents.packed and (labels.from_padding_after & _inside_examples(contents)).any():
            raise PackingError(_INSIDE_AN_EXAMPLE)
        stray = labels.from_padding_after | labels.from_padding_before | labels.across_a_boundary
        counts = None  # the last input decides, as a loss prefers shift_labels to labels
        if labels.ignore_index is None or not stray.any():
            continue
        given = inputs[labels.name]
        changes[labels.name] = given.masked_fill(torch.from_numpy(stray).to(given.device), labels.ignore_index)
        counts = int(labels.counted.sum()), int((labels.counted & ~stray).sum())
        warnings += [_ON_PADDING] if (stray & ~contents.real).any() else [_AT_A_BOUNDARY] if contents.packed else []

    items = inputs.get("num_items_in_batch")
    if counts is not None and items is not None:
        with_strays, without = counts
        if items == with_strays:
            changes["num_items_in_batch"] = items - (with_strays - without)
        elif items != without:  # it counts other micro-batches too
            warnings.append(_STILL_COUNTED)
    return changes, warnings


def _read_labels(
    inputs: Mapping[str, Any], contents: BatchContents, host: HostCopies, loss: LossKind
) -> Iterator[_Labels]:
    """Sort the labels of each input that has some, by the slot whose output they are scored against."""
    if len(contents.slots) == contents.size and not contents.packed:
        return
    ids = host[inputs["input_ids"]] if inputs.get("input_ids") is not None else None
    first_tokens = np.zeros(contents.size, bool)
    first_tokens[contents.slots[contents.segments.offsets[:-1]]] = True
    ends_at_a_boundary = contents.real & _from_the_right(first_tokens.reshape(contents.shape))

    for name in LABEL_NAMES:
        given = inputs.get(name)
        if not torch.is_tensor(given) or given.shape != contents.shape or given.is_floating_point():
            continue
        labels = host[given]
        ignore_index = _ignore_index(inputs, labels, contents, loss)
        counted = (labels >= 0) & (labels < loss.classes) & (labels != ignore_index)
        is_shifted = name == "shift_labels" or (ids is not None and are_shifted(np.where(counted, labels, IGNORE), ids))
        slots = [contents.padding_after, contents.padding_before, ends_at_a_boundary]
        if not loss.predicts_next:
            slots[-1] = np.zeros_like(counted)
        elif not is_shifted:
            counted[:, 0] = False  # the loss itself drops this column
            slots = [np.roll(each, 1, axis=1) for each in slots]
        elif ids is not None:  # a last token's shifted label is stray only if it is the next example's first token
            slots[-1] = ends_at_a_boundary & (labels == _from_the_right(ids))
        yield _Labels(name, ignore_index, counted, *(counted & each for each in slots))


def _from_the_right(values: NDArray) -> NDArray:
    """Shift each row one slot to the left, so that a slot holds the value of the next one."""
    return np.pad(values[:, 1:], ((0, 0), (0, 1)))


def _inside_examples(contents: BatchContents) -> NDArray[np.bool_]:
    """True from each example's second slot to its last, with any padding between them."""
    offsets, edges = contents.segments.offsets, np.zeros(contents.size + 1, np.int64)
    edges[contents.slots[offsets[:-1]] + 1] += 1
    edges[contents.slots[offsets[1:] - 1] + 1] -= 1
    return edges.cumsum()[:-1].reshape(contents.shape) > 0


def _ignore_index(inputs: Mapping[str, Any], labels: NDArray, contents: BatchContents, loss: LossKind) -> int | None:
    """The label that this loss skips. None if a custom loss may use the padding's label as its ignore index."""
    if inputs.get("ignore_index") is not None:
        return int(inputs["ignore_index"])
    if labels.min() < 0:
        return int(labels.min())
    return IGNORE if loss.is_known or len(np.unique(labels[~contents.real])) != 1 else None


def are_shifted(labels: NDArray, ids: NDArray) -> bool:
    """Whether each label has already been moved to the slot that predicts it. Labels below 0 do not count.

    >>> are_shifted(np.array([6, 7, -100]), np.array([5, 6, 7])), are_shifted(np.array([5, 6, 7]), np.array([5, 6, 7]))
    (True, False)
    """
    like_next_token = (labels[..., :-1] == ids[..., 1:]).sum()
    like_own_token = (labels == ids).sum()
    by_chance = (labels >= 0).sum() / 10  # labels that are not the text's own tokens resemble neither
    return bool(like_next_token > max(like_own_token, by_chance))
