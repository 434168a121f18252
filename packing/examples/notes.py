"""Counting what happened to which examples, so that each thing is said once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import Message, Remedy, count


class Note(NamedTuple):
    what: str
    advice: str = ""  # what to do that is no option of ours
    remedies: tuple[Remedy, ...] = ()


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

    counts: dict[Note, int] = field(default_factory=dict)
    first: dict[Note, str] = field(default_factory=dict)

    def add(self, notes: list[Note], place: str) -> None:
        """Count the notes on one example."""
        for note in dict.fromkeys(notes):
            self.counts[note] = self.counts.get(note, 0) + 1
            self.first.setdefault(note, place)

    def merge(self, later: "Notes") -> None:
        for note, number in later.counts.items():
            self.counts[note] = self.counts.get(note, 0) + number
            self.first.setdefault(note, later.first[note])

    def sentences(self) -> list[str]:
        messages: list[str] = []
        for note, number in self.counts.items():
            cause = f"{note.what}: {count(number, 'example')}, first at {self.first[note].lower()}. {note.advice}"
            messages.append(Message(cause.strip(), *note.remedies))
        return messages
