"""Learning from a dataset's first rows how to read it, and the faults that those rows show by themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from ...errors import count
from ...labels import MASKS
from ...models.vocabulary import Vocabulary
from ..catalogue import finding
from ..results import Result
from .rows import Reader, array, is_tokenised

SAMPLE = 256  # rows


class Sample:
    """
    Args:
        reader: what the job's settings say about its rows.
        was_packed: the job's settings say that it joined examples.
    """

    def __init__(self, rows: Sequence[Any], vocabulary: Vocabulary, reader: Reader, was_packed: bool = False) -> None:
        self.columns: list[Mapping[str, Any]] = [row for row in rows if is_tokenised(row)]
        self.has_labels = any(row.get(name) is not None for row in self.columns for name in ("labels", *MASKS))
        self._vocabulary = vocabulary
        widths = {len(row["input_ids"]) for row in self.columns}
        is_padded = len(self.columns) > 1 and len(widths) == 1 and self.columns[0].get("attention_mask") is not None
        reader = replace(reader, shifted=self._labels_are_shifted(), width=widths.pop() if is_padded else None)

        self._rows = [reader.read(row) for row in self.columns]
        self._texts = [example.ids for row in self._rows for example in row.examples]
        self._after_eos = {b for ids in self._texts for a, b in pairwise(ids[:-1]) if a == vocabulary.eos != b}
        is_marked = any(len(row.examples) > 1 or "seq_lengths" in row.columns for row in self._rows)
        self.is_joined = bool(self._after_eos) and ((was_packed and not is_marked) or not self._are_conversations())
        self.reader = replace(reader, ends_examples=vocabulary.eos if self.is_joined else None)

    def _labels_are_shifted(self) -> bool:
        pairs = [
            (array(row["input_ids"]), array(row["labels"])) for row in self.columns if row.get("labels") is not None
        ]
        pairs = [(ids, labels[:-1]) for ids, labels in pairs if labels.shape == ids.shape]
        like_next = sum((labels == ids[1:]).sum() for ids, labels in pairs)
        return like_next > sum((labels == ids[:-1]).sum() for ids, labels in pairs)

    def _are_conversations(self) -> bool:
        """An EOS ends an example, unless a chat template carries the text on after it, and the text is one whole."""
        eos, texts = self._vocabulary.eos, self._texts
        template = self._vocabulary.chat_template
        words = [(self._vocabulary.text_of(token) or "").strip() for token in self._after_eos]
        is_carried_on = len(self._after_eos) == 1 or (template and all(word in template for word in words))

        opening = tuple(commonprefix(texts))  # type: ignore[type-var]
        has_a_start_or_an_end = bool(opening) or all(eos in ids[-2:] for ids in texts)
        first_turn = opening[: opening.index(eos)] if len(texts) > 1 and eos in opening else ()
        starts_again = self._vocabulary.bos in self._after_eos or any(_recurs(first_turn, ids) for ids in texts)
        return bool(is_carried_on) and has_a_start_or_an_end and not starts_again

    def result(self, capacity: int | None) -> Result:
        eos, rows, findings = self._vocabulary.eos, self._rows, []
        read = f"of the first {count(len(rows), 'row')} of the dataset"
        labelled = [row for row in rows if row.columns.get("labels") is not None]
        if empty := sum(not any(example.targets for example in row.examples) for row in labelled):
            findings.append(finding("no_targets", f"{empty} {read} have none."))
        stated = [row for row in self.columns if row.get("seq_lengths") is not None]
        if cut := sum(sum(row["seq_lengths"]) != len(row["input_ids"]) for row in stated):
            evidence = f"{cut} {read} are shorter than their seq_lengths. With TRL, set max_length=None."
            findings.append(finding("tokens_lost", evidence))
        unfinished = [ids for ids in self._texts if eos not in ids[-2:]]
        cut = sum(len(ids) == capacity for ids in unfinished)
        if cut and len(unfinished) < len(self._texts) and not self.is_joined:
            evidence = f"{cut} {read} stop at max_length = {capacity:,} with no EOS. Raise max_length."
            findings.append(finding("tokens_lost", evidence))
        with_eos = [example for row in labelled for example in row.examples if eos in example.ids]
        if with_eos and not any(eos in example.labels for example in with_eos) and not empty:
            findings.append(finding("eos_masked", f"The examples {read} hold an EOS, and none has it as a label."))
        return Result("dataset", findings, self.notes())

    def notes(self) -> list[str]:
        if self.is_joined:
            return ["The rows run on past an EOS, and not as one conversation does. So each EOS ends an example."]
        note = (
            "Examples run on past an EOS. They were taken for conversations; if they are joined examples, those leak."
        )
        return [note] if self._after_eos else []


def _recurs(run: tuple[int, ...], ids: tuple[int, ...]) -> bool:
    starts = (start for start in range(1, len(ids)) if run and ids[start] == run[0])
    return any(ids[start : start + len(run)] == run for start in starts)
