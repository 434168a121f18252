"""A trainer's own rows: what they show by themselves, and probes made to look like them."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from ...errors import count
from ...examples.labels import MASKS, PER_TOKEN, masked_labels
from ...segments import IGNORE, Segments
from ..causes.catalogue import finding
from ..probes import Probe
from ..report import Finding

_SAMPLE = 256


class Rows:
    """The first rows of a dataset, and their habits."""

    def __init__(self, dataset: Any, eos: int | None) -> None:
        self.eos, names = eos, (*PER_TOKEN, "seq_lengths")
        given = (row for row in islice(() if dataset is None else dataset, _SAMPLE) if "input_ids" in row)
        self.rows = rows = [{n: np.asarray(row[n]) for n in names if row.get(n) is not None} for row in given]
        self.columns = set(rows[0]) if rows else {"labels"}
        self.labelled = [row for row in rows if "labels" in row and len(row["labels"]) == len(row["input_ids"])]
        self.restarts = any((row["position_ids"][1:] == 0).any() for row in rows if "position_ids" in row)
        self.numbered = any((row["attention_mask"] > 1).any() for row in rows if "attention_mask" in row)
        self.marked = "seq_lengths" in self.columns or self.restarts or self.numbered
        own, following = (
            sum((row["labels"][:-1] == row["input_ids"][part]).sum() for row in self.labelled)
            for part in (slice(-1), slice(1, None))
        )
        self.shifted = following > own
        self.firsts_masked = self.restarts and all(
            (row["labels"][row["position_ids"][: len(row["labels"])] == 0] == IGNORE).all() for row in self.labelled
        )
        self.masks_say_more = any((masked_labels(row) != row.get("labels", row["input_ids"])).any() for row in rows)
        # In a conversation the template fixes what follows an EOS. In joined texts, anything can.
        self.after_eos = [b for row in rows for a, b in pairwise(row["input_ids"][:-1].tolist()) if a == eos != b]
        self.joined = not self.marked and (len(set(self.after_eos)) > 5 or self._are_blocks())

    @property
    def can_mask_prompts(self) -> bool:
        return bool(self.columns & {"labels", *MASKS})

    def like(self, probes: list[Probe], several: bool) -> list[dict[str, Any]]:
        """The probes as this dataset would hold them. Joined ones take two rows if `several` are wanted."""
        parts = (probes[:3], probes[3:]) if several else (probes,)
        return [self._row(part) for part in (parts if self.marked or self.joined else ([p] for p in probes)) if part]

    def _row(self, probes: list[Probe]) -> dict[str, Any]:
        segments = Segments([len(probe["input_ids"]) for probe in probes])
        ids, labels = (np.concatenate([probe[name] for probe in probes]) for name in ("input_ids", "labels"))
        values = dict.fromkeys(MASKS, (labels != IGNORE).astype(int))
        labels = ids.copy() if self.masks_say_more else labels
        if self.firsts_masked or self.shifted:
            labels[segments.offsets[:-1]] = IGNORE
        values |= {
            "labels": np.roll(labels, -1) if self.shifted else labels,
            "seq_lengths": segments.lengths,
            "position_ids": segments.position_ids if self.restarts else np.arange(len(ids)),
            "attention_mask": segments.segment_ids * self.numbered + 1,
        }
        return {"input_ids": ids.tolist(), **{name: values[name].tolist() for name in self.columns & set(values)}}

    def _are_blocks(self) -> bool:
        """Text that was joined and cut into blocks: rows of one length that run on past an EOS and end anywhere."""
        ids = [row["input_ids"].tolist() for row in self.rows]
        if len(ids) < 2 or len({len(row) for row in ids[:-1]}) > 1:
            return False
        return (
            sum(self.eos in row[:-2] and self.eos not in row[-2:] and row[-1] != row[-2] for row in ids) > len(ids) / 4
        )

    def audit(self, longest: int | None, notes: list[str]) -> Iterator[Finding]:
        rows, eos = self.rows, self.eos
        read = f"of the first {count(len(rows), 'row')} of the dataset"
        if empty := sum((row["labels"][1:] == IGNORE).all() for row in self.labelled):
            yield finding("no_targets", f"{empty} {read} have none.")
        if cut := sum(row["seq_lengths"].sum() != len(row["input_ids"]) for row in rows if "seq_lengths" in row):
            yield finding(
                "tokens_lost", f"{cut} {read} are shorter than their seq_lengths. With TRL, set max_length=None."
            )
        ending = [eos in row["input_ids"][-2:].tolist() for row in rows]
        full = [len(row["input_ids"]) == longest and len(row.get("seq_lengths", [0])) == 1 for row in rows]
        if any(ending) and not self.joined and (cut := sum(f and not e for f, e in zip(full, ending, strict=True))):
            yield finding(
                "tokens_lost", f"{cut} {read} stop at max_length = {longest:,} with no EOS. Raise max_length."
            )
        has_eos = [row for row in self.labelled if eos in row["input_ids"].tolist()]
        if has_eos and not any(eos in row["labels"].tolist() for row in self.labelled) and not empty:
            yield finding("eos_masked", f"{len(has_eos)} {read} hold an EOS, and none has it among its labels.")
        if self.after_eos and not (self.marked or self.joined):
            notes.append(
                "Rows of the dataset run on past an EOS and mark no boundaries. They were taken for conversations; "
                "if they are joined examples, those leak."
            )
