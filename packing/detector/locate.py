"""Finding known examples in whatever batch a collator made of them: padded, reordered, cut or in several rows.

`core/batch` trusts the boundaries that a batch marks. Here those are under test, so examples are found by their tokens.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.batch import are_shifted
from ..core.errors import PackingError
from ..core.segments import IGNORE
from .rows import TokenisedExample

_CHANCE = 2  # a run of this many matching tokens may be a coincidence


@dataclass
class Located:
    """Where each token of each example is in a batch. Slots are numbered through all its rows."""

    key: str  # of the batch's token ids
    ids: np.ndarray  # (rows, width)
    slots: list[np.ndarray]  # for each example and token, its slot, or -1

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    @cached_property
    def owners(self) -> np.ndarray:
        """For each slot, its example or -1."""
        owners = np.full(self.ids.size, -1)
        for example, slots in enumerate(self.slots):
            owners[slots[slots >= 0]] = example
        return owners

    @cached_property
    def positions(self) -> np.ndarray:
        """For each slot, its position in its example, or 0."""
        positions = np.zeros(self.ids.size, np.int64)
        for slots in self.slots:
            positions[slots[slots >= 0]] = np.flatnonzero(slots >= 0)
        return positions

    def intact(self, example: int) -> np.ndarray:
        """The slots of the example's first tokens, as far as they run on in one row with nothing missing."""
        slots = self.slots[example]
        unbroken = (slots >= 0) & (slots // self.width == slots[0] // self.width)
        return slots[: _leading(unbroken)]

    @property
    def shares_rows(self) -> bool:
        return any(len(set(row.tolist()) - {-1}) > 1 for row in self.owners.reshape(self.ids.shape))

    @property
    def shares_tokens(self) -> bool:
        """Whether the collator laid down a common prefix only once."""
        return sum((slots >= 0).sum() for slots in self.slots) > (self.owners >= 0).sum()


def locate(batch: Any, examples: list[TokenisedExample]) -> Located:
    if not isinstance(batch, Mapping):
        raise PackingError(f"The collator returned a {type(batch).__name__}. It must return a dict of model inputs.")
    for key in sorted(batch, key=lambda key: key != "input_ids"):
        value = batch[key]
        if "label" in str(key) or not torch.is_tensor(value) or value.is_floating_point() or value.ndim not in (1, 2):
            continue
        ids = np.atleast_2d(value.cpu().numpy())
        slots = _TokenSearch(ids, batch).place_all(examples)
        matched = [int((found >= 0).sum()) for found in slots]
        if max(matched) > _CHANCE or (any(matched) and all((found[:-1] >= 0).all() for found in slots)):
            return Located(key, ids, slots)
    raise PackingError(
        f"The examples' tokens are in no tensor of the batch ({', '.join(map(str, batch))}). "
        "The collator must take features with input_ids and labels, and return token ids as a tensor."
    )


def labels_name(batch: Mapping[str, Any], slots: int) -> str | None:
    """Of the batch's labels, if it has one for each slot."""
    for name in sorted(batch, key=lambda name: (name != "shift_labels", name != "labels")):
        value = batch[name]
        is_whole = torch.is_tensor(value) and value.dtype in (torch.int32, torch.int64)
        if is_whole and value.numel() == slots and re.search("label|target|^y$", str(name)):
            return name
    return None


class _TokenSearch:
    def __init__(self, ids: np.ndarray, batch: Mapping[str, Any]) -> None:
        self.flat, self.width = ids.ravel().astype(np.int64), ids.shape[1]
        self.bytes = self.flat.tobytes()
        self.free = np.ones(ids.size, bool)
        name = labels_name(batch, ids.size)
        self.labels = self.flat if name is None else batch[name].cpu().numpy().ravel()

    def place_all(self, examples: list[TokenisedExample]) -> list[np.ndarray]:
        """A collator that shifts the labels has no use for an example's last token, and may leave it out."""
        whole = self._place([example.ids for example in examples], examples)
        if all((slots >= 0).all() for slots in whole):
            return whole
        self.free[:] = True
        short = self._place([example.ids[:-1] for example in examples], examples)
        return [np.append(slots, -1) for slots in short] if all((slots >= 0).all() for slots in short) else whole

    def _place(self, texts: list[tuple[int, ...]], examples: list[TokenisedExample]) -> list[np.ndarray]:
        if (in_order := self._in_order(texts, examples)) is not None:
            return in_order
        slots = {index: np.zeros(0, np.int64) for index, ids in enumerate(texts) if not ids}
        # The longest go first, so that a short example is not found inside a longer one that holds its tokens.
        waiting = sorted(set(range(len(texts))) - set(slots), key=lambda index: -len(texts[index]))
        tried = 0
        while tried < len(waiting):
            ids, placed = texts[waiting[tried]], {texts[index]: theirs for index, theirs in slots.items()}
            found = self._whole(ids, examples[waiting[tried]])
            if found is None and (found := self._branch(ids, placed)) is None:
                tried += 1
            else:
                slots[waiting.pop(tried)], tried = found, 0  # a longer one may branch off from it
        return [slots[index] if index in slots else self._pieces(np.array(ids)) for index, ids in enumerate(texts)]

    def _starts(self, tokens: Any, first: int = 0) -> Iterator[int]:
        """Where these tokens stand together in one row, on slots that no example has taken."""
        wanted, size = np.array(tokens, np.int64).tobytes(), self.flat.itemsize
        at = self.bytes.find(wanted, first * size)
        while at >= 0:
            start = at // size
            in_one_row = start % self.width + len(tokens) <= self.width
            if at % size == 0 and self.free[start] and in_one_row and self.free[start : start + len(tokens)].all():
                yield start
            at = self.bytes.find(wanted, at + 1)

    def _label_faults(self, example: TokenisedExample, start: int, length: int) -> int:
        """Whether the batch's labels are shifted or not."""
        own = np.array(example.labels[1:length])
        return min(int((self.labels[first : first + length - 1] != own).sum()) for first in (start, start + 1))

    def _in_order(self, texts: list[tuple[int, ...]], examples: list[TokenisedExample]) -> list[np.ndarray] | None:
        """The usual case, and the only one in which repeated examples cannot be mistaken for each other."""
        slots, end = [], 0
        for ids in texts:
            start = next(self._starts(ids, end), None) if ids else end
            if start is None:
                return None
            end = start + len(ids)
            slots.append(np.arange(start, end))
        # A collator may have swapped two examples that differ only in their labels.
        labellings = Counter(ids for ids, _ in {(example.ids, example.labels) for example in examples})
        for example, found in zip(examples, slots, strict=True):
            is_ambiguous = labellings[example.ids] > 1 and len(found) == len(example)
            if is_ambiguous and self._label_faults(example, found[0], len(found)):
                return None
        return slots

    def _whole(self, ids: tuple[int, ...], example: TokenisedExample) -> np.ndarray | None:
        """Of the slots with its tokens, the first whose labels fit best."""
        faults = {}
        for start in self._starts(ids):
            faults[start] = self._label_faults(example, start, len(ids))
            if not faults[start]:
                break
        return self._take(min(faults, key=faults.__getitem__), len(ids)) if faults else None

    def _branch(self, ids: tuple[int, ...], placed: dict[tuple[int, ...], np.ndarray]) -> np.ndarray | None:
        """The example as a prefix of one that is placed, and then a rest that stands later in the same row."""
        for shared, other in sorted(((len(commonprefix([ids, other])), other) for other in placed), reverse=True):
            theirs = placed[other]
            if shared == len(ids):
                return theirs[:shared]
            for fork in range(shared, 0, -1):  # it may share less than it could, such as only the prompt
                start = next(self._starts(ids[fork:], theirs[fork - 1]), None)
                if start is not None and start // self.width == theirs[0] // self.width:
                    return np.append(theirs[:fork], self._take(start, len(ids) - fork))
        return None

    def _pieces(self, tokens: np.ndarray) -> np.ndarray:
        """Match the longest run that is left, again and again."""
        slots, done = np.full(len(tokens), -1), 0
        while done < len(tokens):
            best_start, best = 0, 0
            for start in np.flatnonzero((self.flat == tokens[done]) & self.free).tolist():
                span = slice(start, start + min(len(tokens) - done, self.width - start % self.width))
                run = _leading((self.flat[span] == tokens[done : done + span.stop - start]) & self.free[span])
                # A short run may be chance, unless the edge of a row explains it.
                opens = done == 0 and (start + run) % self.width == 0
                continues = done > 0 and start % self.width == 0 and slots[done - 1] % self.width == self.width - 1
                if run > best and (run > _CHANCE or opens or continues):
                    best_start, best = start, run
            slots[done : done + best] = self._take(best_start, best)
            done += max(best, 1)
        return slots

    def _take(self, start: int, length: int) -> np.ndarray:
        self.free[start : start + length] = False
        return np.arange(start, start + length)


def _leading(flags: np.ndarray) -> int:
    """How many are true before the first false one."""
    return int(np.append(flags, False).argmin())


class BatchTargets:
    """What each slot of a batch should predict, and what the batch's own labels say.

    A set of targets is an array of (2, n): slots of the flattened batch, and the token that each is to predict.
    """

    def __init__(self, batch: Mapping[str, Any], found: Located, examples: list[TokenisedExample]) -> None:
        self._found, self._examples = found, examples
        self.wanted, self.owners = self._of([example.labels for example in examples])

        self.given: NDArray | None = None  # for each slot; None if the batch has no labels that we can read
        self.name = labels_name(batch, found.ids.size)
        self.come_shifted = self.name == "shift_labels"
        if self.name is not None:
            labels = batch[self.name].cpu().numpy().reshape(found.ids.shape)
            labels = np.where(labels < 0, IGNORE, labels)
            self.come_shifted |= are_shifted(labels, found.ids)
            self.given = labels.ravel() if self.come_shifted else _shifted(labels)

    @property
    def readings(self) -> dict[str, NDArray]:
        """The targets that a loss might use: the "wanted" ones, the "given" ones, and known mistakes by code."""
        readings = {"wanted": self.wanted, "prompt_mask_lost": self._of([each.ids for each in self._examples])[0]}
        if self.given is None:
            return readings
        rows = self.given.reshape(self._found.ids.shape)
        mistake = {"double_shift": _shifted(rows)} if self.come_shifted else {"no_shift": np.roll(rows, 1, 1).ravel()}
        for name, tokens in {"given": self.given, **mistake}.items():
            readings[name] = np.stack([np.flatnonzero(tokens != IGNORE), tokens[tokens != IGNORE]])
        return readings

    def _of(self, labels: list[tuple[int, ...]]) -> tuple[NDArray, NDArray]:
        """The targets, and the example of each. A slot that several examples share has one for each of them."""
        parts = []
        for index, (slots, own) in enumerate(zip(self._found.slots, labels, strict=True)):
            part = np.stack([slots[:-1], np.array(own[1:], np.int64), np.full(len(slots) - 1, index)])
            parts.append(part[:, (part[0] >= 0) & (part[1] != IGNORE)])
        joined = np.concatenate(parts, 1)
        return joined[:2], joined[2]


def _shifted(labels: NDArray) -> NDArray:
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE).ravel()
