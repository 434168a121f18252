"""A visitor's text or file -> examples -> tokens."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from packing.lab import PackingError, Reader, Tokenised, TokenTable

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.tokenizing import PLAIN_CHAT, table_of, tokenise
from ..server.forgetting import forgettable
from ..server.hosting import MB, PASTE_CHARACTERS, TURNS, Hosting
from ..state.settings import SOURCE, Settings

_READING = [threading.Lock() for _ in range(64)]


@dataclass(frozen=True, eq=False)
class Data(Tokenised):
    table: TokenTable
    description: str
    columns: Sequence[str]  # the source's own names
    format: str
    options: dict[str, Any]  # of `tokenize`, where they are not its defaults
    has_turns: bool
    has_bad_answers: bool

    @property
    def has_plain_template(self) -> bool:
        return self.has_turns and not self.table.has_chat_template

    def title(self, index: int) -> str:
        return f"Example {self.numbers[index]}" + (f", {self.sides[index]}" if index in self.sides else "")


@dataclass(frozen=True)
class _Request:
    """Equal to another if both would give the same tokens."""

    identity: str
    checkpoint: Checkpoint
    settings: Settings = field(compare=False)


def data_of(settings: Settings, checkpoint: Checkpoint) -> Data:
    identity = [getattr(settings, name) for name in SOURCE], _takes_both_sides(settings)
    request = _Request(repr(identity), checkpoint, settings)
    is_large = settings.file and settings.file.id
    with _READING[hash(request) % len(_READING)]:  # several panels ask at once, and one reading serves them all
        return _from_large_file(request) if is_large else _from_browser(request)


def columns_of(settings: Settings, hosting: Hosting) -> Sequence[str]:
    """The source's column names, also where the visitor's choice of columns makes no example."""
    try:
        return reader_of(settings, hosting).columns_in(*_content(settings, hosting))
    except PackingError:
        return ()


def is_plain_text(settings: Settings, hosting: Hosting) -> bool:
    """Whether it is pasted sentences, which have no columns."""
    first_line = settings.text.strip().partition("\n")[0]
    is_a_sentence = settings.file is None and first_line.endswith((".", "?", "!"))
    return is_a_sentence and not columns_of(settings, hosting)


def reader_of(settings: Settings, hosting: Hosting) -> Reader:
    named: dict[str, Any] = {name: getattr(settings, name).strip() or None for name in ("encoding", "format", "sheet")}
    header_line = settings.number_or_none("header_line")
    return Reader(settings.columns, settings.paragraphs, header_line=header_line, max_bytes=hosting.data_bytes, **named)


def _takes_both_sides(settings: Settings) -> bool:
    return settings.choice("trainer") in ("", "dpo")


def _tokenised(request: _Request) -> Data:
    settings, checkpoint = request.settings, request.checkpoint
    examples = reader_of(settings, checkpoint.hosting).read(*_content(settings, checkpoint.hosting))
    sizes = [len(str(example)) for example in examples]
    for number, (example, size) in enumerate(zip(examples, sizes, strict=True), 1):
        if len(example.get("messages", ())) > TURNS or size > 2 * PASTE_CHARACTERS:
            raise PackingError(f"Example {number} has over {TURNS} turns or a million characters. Split it.")
    table, notes = table_of(checkpoint), list(examples.notes)
    has_turns = settings.chat or any("messages" in each or isinstance(each.get("chosen"), list) for each in examples)
    if has_plain_template := has_turns and not table.has_chat_template:
        notes.append(f"There is no chat template for {checkpoint.name}, so each turn is written as “role: text”.")
    both_sides = examples.pairs == len(examples) and _takes_both_sides(settings)
    answers = settings.choice("answers") or ("both" if both_sides else "chosen" if examples.pairs else None)
    if examples.pairs and answers == "both":
        notes.append("Each preference pair counts as two examples, as a preference loss needs both sides.")
    elif examples.pairs and not settings.answers:
        notes.append("Of each preference pair, only the chosen answer is taken. DPO on a file of pairs takes both.")
    given = {"chat": settings.chat, "per_turn": settings.per_turn, "control_tokens": settings.choice("control_tokens")}
    options = {name: value for name, value in (given | {"answers": answers}).items() if value}
    template = {"chat_template": PLAIN_CHAT} if has_plain_template else {}
    found = tokenise(checkpoint, examples, sum(sizes), options | template)
    if settings.per_turn and len(set(found.numbers)) * (1 + found.has_pairs) == len(found.features):
        notes.append("“One example for each turn” changes nothing here: this chat template rewrites no earlier turn.")
    return Data(
        found.features,
        notes + found.notes,
        found.sides,
        found.numbers,
        found.origins,
        table,
        f"{settings.file.name}: {examples.description}" if settings.file else examples.description,
        examples.columns,
        examples.format,
        options,
        has_turns,
        bool(examples.bad_answers),
    )


_from_browser = forgettable(24)(_tokenised)
_from_large_file = forgettable(3)(_tokenised)


def _content(settings: Settings, hosting: Hosting) -> tuple[str | bytes, str]:
    """And its name."""
    if (file := settings.file) is None:
        if (size := len(settings.text)) > PASTE_CHARACTERS:
            raise PackingError(f"The box takes {PASTE_CHARACTERS:,} characters, and has {size:,}. Upload a file.")
        return settings.text, ""
    if file.stored_size() > hosting.data_bytes:
        raise PackingError(f"{file.name} is over {hosting.data_bytes // MB} MB. Upload a part of it.")
    return file.read(), file.name
