"""Counting what happened to which examples, so that each thing is said once."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ..core.errors import Message, Remedy, count


class Note(NamedTuple):
    what: str
    advice: str = ""  # what to do that is no option of ours
    remedies: tuple[Remedy, ...] = ()
    unit: str = ""  # what is counted besides the examples, by how often the note is given


OnNote = Callable[[Note], None]


class Notes(dict[Note, tuple[str, int, int]]):
    """For each note: the first place, the number of examples, and how often it was given.

    >>> notes = Notes()
    >>> for place in ("Line 2", "Line 7"):
    ...     notes.add([Note("The answer is empty", "Write one.")], place)
    >>> notes.sentences()
    ['The answer is empty: 2 examples, first at line 2. Write one.']
    """

    def add(self, notes: list[Note], place: str) -> None:
        """Count the notes on one example."""
        self.merge({note: (place, 1, times) for note, times in Counter(notes).items()})

    def merge(self, later: dict[Note, tuple[str, int, int]]) -> None:
        for note, (place, examples, times) in later.items():
            first, examples_before, times_before = self.get(note, (place, 0, 0))
            self[note] = (first, examples_before + examples, times_before + times)

    def sentences(self) -> list[str]:
        messages: list[str] = []
        for note, (place, examples, times) in self.items():
            of_units = f"{count(times, note.unit)} in " if note.unit else ""
            first = place[:1].lower() + place[1:]
            cause = f"{note.what}: {of_units}{count(examples, 'example')}, first at {first}. {note.advice}"
            messages.append(Message(cause.strip(), *note.remedies))
        return messages
