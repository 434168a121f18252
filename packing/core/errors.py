"""How the library speaks up. Every message names the cause and, where there is one, the fix.

A fix that is one of the library's options travels as a `Remedy`, so that Python, the command line and the app can each
name that option in their own way.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Remedy:
    option: str  # its name in Python
    value: Any = field(default=None, hash=False)  # None if the user must choose one
    when: str = ""  # how its sentence begins, such as "If this is plain text"


Wording = Callable[[Remedy], str | None]  # what to do, such as "pass --chat"; None if the option is not on offer


def in_python(remedy: Remedy) -> str:
    return f"set {remedy.option}" if remedy.value is None else f"set {remedy.option}={remedy.value!r}"


class Message(str):
    """A cause and its remedies. As a string, it is worded for Python.

    >>> message = Message("The JSON is broken.", Remedy("format", "text", "If this is plain text"))
    >>> print(message)
    The JSON is broken. If this is plain text, set format='text'.
    >>> print(message.worded(lambda remedy: None))
    The JSON is broken.
    """

    cause: str
    remedies: tuple[Remedy, ...]

    def __new__(cls, cause: str, *remedies: Remedy) -> "Message":
        """If `cause` is a message itself, its remedies are kept."""
        if isinstance(cause, Message):
            remedies, cause = cause.remedies + remedies, cause.cause
        cause = printable(cause)
        message = super().__new__(cls, _worded(cause, remedies, in_python))
        message.cause, message.remedies = cause, remedies
        return message

    def worded(self, wording: Wording) -> str:
        return _worded(self.cause, self.remedies, wording)

    def at(self, place: str) -> "Message":
        """With the place that it is about in front, as a whole sentence."""
        return Message(f"{place}: {_with_full_stop(self.cause)}", *self.remedies)


def _worded(cause: str, remedies: tuple[Remedy, ...], wording: Wording) -> str:
    sentences = [_with_full_stop(cause) if remedies else cause]
    for remedy in remedies:
        if action := wording(remedy):
            sentences.append(f"{remedy.when}, {action}." if remedy.when else f"{action[0].upper()}{action[1:]}.")
    return printable(" ".join(sentences))


def _with_full_stop(text: str) -> str:
    return text if text.endswith(".") else f"{text}."


class _WithMessage(Exception):
    def __init__(self, *args: Any) -> None:
        """A cause and its remedies, or whatever else an exception takes."""
        has_remedies = any(isinstance(each, Remedy) for each in args)
        is_plain_text = len(args) == 1 and type(args[0]) is str
        super().__init__(*([Message(*args)] if has_remedies else map(printable, args) if is_plain_text else args))

    @property
    def message(self) -> Message:
        return next((each for each in self.args if isinstance(each, Message)), Message(str(self)))


class PackingError(_WithMessage, ValueError):
    """The input cannot be used as it is."""


class PackingWarning(_WithMessage, UserWarning):
    """The work was done, but something was cut, rewritten or done in a slower way."""


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Put the place, such as "Line 3", in front of any error of ours that is raised inside."""
    try:
        yield
    except PackingError as error:
        error.args = (error.message.at(place),)
        raise


@contextmanager
def errors_with(notes: list[str]) -> Iterator[None]:
    """Add to any error of ours the notes on a choice that may have caused it, such as that of a workbook's sheet."""
    try:
        yield
    except PackingError as error:
        for note in (each for each in notes if isinstance(each, Message)):
            offered = {remedy.option for remedy in error.message.remedies}
            if remedies := [remedy for remedy in note.remedies if remedy.option not in offered]:
                cause = f"{_with_full_stop(error.message.cause)} {note.cause}"
                error.args = (Message(cause, *error.message.remedies, *remedies),)
        raise


def warn(message: str) -> None:
    warnings.warn(message, PackingWarning, stacklevel=3)


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        shown = choices if len(choices) <= 20 else [*get_close_matches(str(value), list(choices), 6, 0), "…"]
        raise PackingError(f"Unknown {what} {value!r:.100}. Choose one of: {', '.join(shown)}.")


def brief(error: BaseException) -> str:
    """Another library's exception on one line, to quote inside a message of ours."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 300 else text[:300] + "…"
    return text if isinstance(error, PackingError) else f"{type(error).__name__}: {text}"


def causes_of(error: BaseException) -> list[BaseException]:
    """The error, the one that it was raised from, and so on."""
    chain = [error]
    while True:
        last = chain[-1]
        earlier = last.__cause__ if last.__suppress_context__ else last.__context__
        if earlier is None or earlier in chain:
            return chain
        chain.append(earlier)


def printable(text: str) -> str:
    r"""With its control characters written out, so that a name from a file cannot drive a terminal.

    >>> print(printable("\x1b[2J"))
    \x1b[2J
    """
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    """
    >>> count(1, "row"), count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


# Notes on a dataset: what happened to which examples is counted, so that each thing is said once.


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
