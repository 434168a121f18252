"""What is known of a step ahead of its calls. It is only a hint: a call counts as foreseen if its tokens match."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...batch.contents import Contents, HostCopies, read_contents
from ...batch.features import is_media
from ...errors import PackingError
from ...planning.steps import StepTree
from ..running.choices import marked_by_repeat, why_rows_are_no_examples

_IDS = "input_ids"
_SHOW_THE_EXAMPLES = (_IDS, "attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx", "seq_lengths")


class Column:
    """The calls that one input of the batches leads to, such as `input_ids` or KTO's `KL_input_ids`."""

    def __init__(self, calls: list[tuple[Contents, NDArray]]) -> None:
        """Each call's examples, and its token ids."""
        self.largest = max(contents.size for contents, _ in calls)  # in slots
        self._places: dict[bytes, list[int]] = defaultdict(list)
        self._micro_batches = []
        for place, (contents, ids) in enumerate(calls):
            tokens = ids.ravel()[contents.slots]
            self._micro_batches.append([tokens[own] for own in contents.segments.slices])
            self._places[_signature(contents, ids)].append(place)
        self.examples = [example for batch in self._micro_batches for example in batch]
        self._trees: dict[bool, tuple[StepTree, list[NDArray]]] = {}

    def places_of(self, contents: Contents, ids: NDArray) -> list[int]:
        """The micro-batches that have just these examples."""
        return self._places.get(_signature(contents, ids), [])

    def tree(self, own_draws: bool) -> tuple[StepTree, list[NDArray]]:
        """And each example as the tree compares it. With `own_draws`, a repeat shares nothing with its original."""
        if own_draws not in self._trees:
            examples = marked_by_repeat(self.examples) if own_draws else self.examples
            rest = iter(examples)
            self._trees[own_draws] = StepTree([[next(rest) for _ in each] for each in self._micro_batches]), examples
        return self._trees[own_draws]

    @property
    def has_repeats(self) -> bool:
        return len({example.tobytes() for example in self.examples}) < len(self.examples)


def _signature(contents: Contents, ids: NDArray) -> bytes:
    return np.concatenate([contents.segments.lengths, [-1], ids.ravel()[contents.slots]]).tobytes()


def read_ahead(batches: Iterable[Any]) -> list[Column]:
    """A batch is a mapping with `input_ids`, or those ids alone. Whatever else it is, it gives no hint."""
    by_column = defaultdict(list)
    for batch in batches:
        batch = {_IDS: batch} if isinstance(batch, Tensor) else batch
        if not isinstance(batch, Mapping) or any(is_media(name, value) for name, value in batch.items()):
            continue
        for prefix in (name.removesuffix(_IDS) for name in batch if str(name).endswith(_IDS)):
            by_column[prefix].append({name: batch.get(prefix + name) for name in _SHOW_THE_EXAMPLES})

    host = HostCopies()
    everything = [value for calls in by_column.values() for inputs in calls for value in inputs.values()]
    host.fetch(*(value for value in everything if torch.is_tensor(value) and value.ndim <= 3))  # one wait for all
    columns = [[found for inputs in calls if (found := _read(inputs, host))] for calls in by_column.values()]
    return [Column(calls) for calls in columns if calls]


def _read(inputs: dict[str, Any], host: HostCopies) -> tuple[Contents, NDArray] | None:
    try:
        contents = read_contents(inputs, host)
    except PackingError:  # the call itself will raise it
        return None
    if contents is None or contents.own_positions or contents.own_masks:
        return None
    return (contents, host[inputs[_IDS]]) if contents.packed or not why_rows_are_no_examples(contents) else None
