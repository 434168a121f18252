"""`show`: a batch's rows, labels and masks, as a picture in a notebook and as text elsewhere."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from . import display
from .batch import BatchContents, DenseMask, HostCopies, allowed_by, require_contents
from .display import Html, element
from .errors import PackingError, count
from .segments import IGNORE

_MOST_ROWS = 4
_MOST_TOKENS = 512  # of a row that are spelled out
_MOST_CELLS = 256  # along a side of the mask; a longer row is sampled
_MOST_IN_TEXT = 48
_PADDING = -1


@dataclass(frozen=True)
class _Row:
    """Each array has one value for each slot."""

    words: list[str]  # of the first slots
    examples: NDArray
    positions: NDArray
    labels: NDArray | None
    own_mask: NDArray | None  # (T, T), if the batch has a 4D mask

    def mask(self, slots: NDArray) -> tuple[NDArray, NDArray]:
        """Among these slots: the open cells, and those of them that leak."""
        examples = self.examples[slots]
        is_real = examples != _PADDING
        same_example = examples[:, None] == examples
        is_open = same_example & (slots[:, None] >= slots)
        if self.own_mask is not None:
            is_open = self.own_mask[np.ix_(slots, slots)]
        return is_open & is_real[:, None], is_open & is_real[:, None] & ~same_example


def show(batch: Mapping[str, Any], tokenizer: Any = None) -> None:
    """Draw a packed or padded batch: each token with its position and label, and who may read whom.

    The mask is the batch's 4D mask, or else the one that its boundaries ask for. `check` says if a model obeys it.

    >>> show({"input_ids": torch.tensor([[5, 6, 7]]), "position_ids": torch.tensor([[0, 1, 0]])})
    Row 1: 2 examples in 3 slots. The mask is the one that the batch's boundaries ask for.
    example  position  label  token  reads
          1         0         5      #..
          1         1         6      ##.
          2         0         7      ..#
    """
    if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("input_ids")):
        raise PackingError(
            "show takes a batch with a tensor of input_ids. To make one, call packing.collate(features)."
        )
    rows = _rows_of(batch, tokenizer)
    left_out = len(batch["input_ids"]) - len(rows)
    more = [f"And {count(left_out, 'more row')}."] if left_out else []
    notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
    if notebook:
        picture = element("div", *(_as_html(number, row) for number, row in enumerate(rows, 1)), *more)
        sys.modules["IPython"].display.display_html(picture, raw=True)
    else:
        print("\n\n".join([*(_as_text(number, row) for number, row in enumerate(rows, 1)), *more]))


def _rows_of(batch: Mapping[str, Any], tokenizer: Any) -> list[_Row]:
    host, mask = HostCopies(), batch.get("attention_mask")
    dense = DenseMask.read(mask, batch["input_ids"].shape[:2]) if batch["input_ids"].ndim == 2 else None
    contents = require_contents(batch) if dense is None else _beside_a_4d_mask(batch, dense)
    examples, positions = np.full((2, contents.size), _PADDING)
    examples[contents.slots] = contents.segments.segment_ids
    positions[contents.slots] = contents.segments.position_ids
    examples, positions = examples.reshape(contents.shape), positions.reshape(contents.shape)
    if batch.get("position_ids") is not None and batch["position_ids"].ndim == 2:
        positions = np.broadcast_to(host[batch["position_ids"]], contents.shape)
    elif contents.packed:  # a model that is given none counts on
        positions = np.broadcast_to(np.arange(contents.shape[1]), contents.shape)

    rows = []
    for index, ids in enumerate(host[batch["input_ids"]][:_MOST_ROWS]):
        words = [tokenizer.decode([token]) if tokenizer else str(token) for token in ids[:_MOST_TOKENS].tolist()]
        words = [word.replace("\n", "↵") if word.replace("\n", "").isprintable() else ascii(word) for word in words]
        labels = None if batch.get("labels") is None else host[batch["labels"]][index]
        own_mask = None if dense is None else allowed_by(dense.mask[index : index + 1])[0].cpu().numpy()
        rows.append(_Row(words, examples[index], positions[index], labels, own_mask))
    return rows


def _beside_a_4d_mask(batch: Mapping[str, Any], dense: DenseMask) -> BatchContents:
    """The mask may be wrong, so it says where the examples are only if nothing else does."""
    without_it = require_contents({**batch, "attention_mask": None})
    if without_it.packed:
        return without_it
    return require_contents({**batch, "attention_mask": torch.from_numpy(dense.blocks * dense.real)})


def _title(number: int, row: _Row) -> str:
    examples = len(np.unique(row.examples[row.examples != _PADDING]))
    whose = "the one that the batch's boundaries ask for" if row.own_mask is None else "the batch's own"
    return f"Row {number}: {count(examples, 'example')} in {count(len(row.examples), 'slot')}. The mask is {whose}."


def _as_text(number: int, row: _Row) -> str:
    slots = np.arange(min(len(row.examples), _MOST_IN_TEXT))
    is_open, leaks = row.mask(slots)
    width = max(len("token"), *(len(row.words[slot]) for slot in slots))
    lines = [_title(number, row), f"example  position  label  {'token':<{width}}  reads"]
    for slot in slots:
        example = "pad" if row.examples[slot] == _PADDING else row.examples[slot] + 1
        label = "" if row.labels is None else row.labels[slot]
        reads = "".join(np.where(leaks[slot], "!", np.where(is_open[slot], "#", ".")))
        lines.append(f"{example:>7}  {row.positions[slot]:>8}  {label:>5}  {row.words[slot]:<{width}}  {reads}")
    left_out = len(row.examples) - len(slots)
    return "\n".join(lines + [f"And {count(left_out, 'more slot')}."] * bool(left_out))


def _as_html(number: int, row: _Row) -> Html:
    tokens = element("div", *(_token(row, slot) for slot in range(len(row.words))), style="line-height: 1.3")
    caption = "Under each token are its position and its label; -100 has no loss. A filled cell lets the token of its "
    caption += "line read the token of its column, and red is a leak."
    caption += f" Only the first {len(row.words):,} tokens are spelled out." * (len(row.words) < len(row.examples))
    return element("div", element("p", element("b", _title(number, row))), tokens, _mask(row), element("p", caption))


def _token(row: _Row, slot: int) -> Html:
    tone = "#8883" if row.examples[slot] == _PADDING else f"{display.colour(row.examples[slot])}66"
    under = [element("div", row.positions[slot], style="font-size: 75%")]
    if row.labels is not None:
        style = f"font-size: 75%; color: {display.LEAK}" if row.labels[slot] == IGNORE else "font-size: 75%"
        under.append(element("div", row.labels[slot], style=style))
    style = f"display: inline-block; margin: 1px; padding: 1px 4px; text-align: center; background: {tone}"
    return element("div", element("div", row.words[slot], style="white-space: pre"), *under, style=style)


def _mask(row: _Row) -> Html:
    slots = np.arange(0, len(row.examples), -(-len(row.examples) // _MOST_CELLS))
    is_open, leaks = row.mask(slots)
    shapes = []
    for line, slot in enumerate(slots):
        tones = np.where(leaks[line], display.LEAK, np.where(is_open[line], display.colour(row.examples[slot]), ""))
        start = 0
        for tone, cells in groupby(tones):
            width = len(list(cells))
            if tone:
                shapes.append(f'<rect x="{start}" y="{line}" width="{width}" height="1" fill="{tone}"/>')
            start += width
    return display.square_svg(len(slots), shapes, "The mask")
