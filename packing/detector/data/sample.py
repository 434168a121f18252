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
        eos_ends_example: what the user says of an EOS inside a row. With None, the rows must show it.
        was_packed: the job's settings say that it joined examples.
    """

    def __init__(
        self,
        rows: Sequence[Any],
        vocabulary: Vocabulary,
        reader: Reader,
        eos_ends_example: bool | None,
        was_packed: bool = False,
    ) -> None:
        self.columns: list[Mapping[str, Any]] = [row for row in rows if is_tokenised(row)]
        self.has_labels = any(row.get(name) is not None for row in self.columns for name in ("labels", *MASKS))
        self._vocabulary = vocabulary
        widths = {len(row["input_ids"]) for row in self.columns}
        is_padded = len(self.columns) > 1 and len(widths) == 1 and self.columns[0].get("attention_mask") is not None
        reader = replace(reader, shifted=self._labels_are_shifted(), width=widths.pop() if is_padded else None)

        self._rows = [reader.read(row) for row in self.columns]
        self._texts = [example.ids for row in self._rows for example in row.examples]
        self._after_eos = {b for ids in self._texts for a, b in pairwise(ids[:-1]) if a == vocabulary.eos != b}
        if eos_ends_example is None and self._after_eos:
            eos_ends_example = self._eos_ends_example(was_packed)
        self.is_unclear = bool(self._after_eos) and eos_ends_example is None
        self.is_joined = bool(self._after_eos and eos_ends_example)
        self.reader = replace(reader, ends_examples=vocabulary.eos if self.is_joined else None)

    def _labels_are_shifted(self) -> bool:
        pairs = [
            (array(row["input_ids"]), array(row["labels"])) for row in self.columns if row.get("labels") is not None
        ]
        pairs = [(ids, labels[:-1]) for ids, labels in pairs if labels.shape == ids.shape]
        like_next = sum((labels == ids[1:]).sum() for ids, labels in pairs)
        return like_next > sum((labels == ids[:-1]).sum() for ids, labels in pairs)

    def _eos_ends_example(self, was_packed: bool) -> bool | None:
        """None unless the rows show it."""
        vocabulary, texts = self._vocabulary, self._texts
        if any(len(row.examples) > 1 for row in self._rows):  # they mark their boundaries
            return False
        opening = tuple(commonprefix(texts))  # type: ignore[type-var]
        first_turn = opening[: opening.index(vocabulary.eos)] if len(texts) > 1 and vocabulary.eos in opening else ()
        starts_again = vocabulary.bos in self._after_eos or any(_recurs(first_turn, ids) for ids in texts)
        is_cut_into_blocks = len(texts) > 2 and len({len(ids) for ids in texts[:-1]}) == 1 and not opening
        is_cut_into_blocks &= not any(ids[-1] == vocabulary.eos for ids in texts[:2])
        if starts_again or is_cut_into_blocks or (was_packed and "seq_lengths" not in self.columns[0]):
            return True
        words = [(vocabulary.text_of(token) or "").strip() for token in self._after_eos]
        template_carries_on = vocabulary.chat_template and all(word in vocabulary.chat_template for word in words)
        return False if template_carries_on else None

    def asked(self, results: list[Result]) -> list[Result]:
        """The results of reading the rows as whole examples, and the question if that was a guess."""
        if not self.is_unclear:
            return results
        how = (
            "If the rows are joined examples, set eos_ends_example=True, or pass --eos-ends-example to packing check. "
            "If they are conversations, set it to False, or pass --no-eos-ends-example."
        )
        takes_eos_for_an_end = any(found.code == "inner_special_token" for each in results for found in each.findings)
        return [*([] if takes_eos_for_an_end else results), Result("dataset", [finding("eos_unclear", how)])]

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
        if not self._after_eos or self.is_unclear:
            return []
        what = "joined examples, so each EOS ends one" if self.is_joined else "conversations, so an EOS ends a turn"
        return [f"The rows run on past an EOS. They are {what}. eos_ends_example overrides that."]


def _recurs(run: tuple[int, ...], ids: tuple[int, ...]) -> bool:
    starts = (start for start in range(1, len(ids)) if run and ids[start] == run[0])
    return any(ids[start : start + len(run)] == run for start in starts)
