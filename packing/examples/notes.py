"""Counting what happened to which examples, so that each thing is said once."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import Message, Remedy, count


class Note(NamedTuple):
    what: str
    advice: str = ""  # what to do that is no option of ours
    remedies: tuple[Remedy, ...] = ()
    unit: str = ""  # what is counted besides the examples, by how often the note is given


OnNote = Callable[[Note], None]


@dataclass
class Notes:
    """
    >>> notes = Notes()
    >>> for place in ("Line 2", "Line 7"):
    ...     notes.add([Note("The answer is empty", "Write one.")], place)
    >>> notes.sentences()
    ['The answer is empty: 2 examples, first at line 2. Write one.']
    """

    counts: Counter[Note] = field(default_factory=Counter)  # of examples
    times: Counter[Note] = field(default_factory=Counter)
    first: dict[Note, str] = field(default_factory=dict)

    def add(self, notes: list[Note], place: str) -> None:
        """Count the notes on one example."""
        self.merge(Notes(Counter(dict.fromkeys(notes, 1)), Counter(notes), dict.fromkeys(notes, place)))

    def merge(self, later: "Notes") -> None:
        self.counts.update(later.counts)
        self.times.update(later.times)
        self.first = later.first | self.first

    def sentences(self) -> list[str]:
        messages: list[str] = []
        for note, number in self.counts.items():
            how_many = f"{count(self.times[note], note.unit)} in " * bool(note.unit) + count(number, "example")
            cause = f"{note.what}: {how_many}, first at {self.first[note].lower()}. {note.advice}"
            messages.append(Message(cause.strip(), *note.remedies))
        return messages
