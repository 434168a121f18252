"""Recognising what a record is, and rewriting it as an example in one of these forms:

    {"text": str}
    {"segments": [{"text": str, "label": bool}]}
    {"prompt": str, "completion": str}
    {"messages": [{"role", "content", ...}]}
    {"prompt": ..., "chosen": ..., "rejected": ...}     all three text, or all three messages, as in TRL
    {"input_ids": [int], "labels": [int]}

Where a record has them, `tools` and `chat_template_kwargs` are added, and `"label": False` for a bad answer.
A schema takes the fields that it uses. Whatever is left over is reported, so nothing is dropped in silence.
Errors are phrased to follow "Line 3: ".
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from os.path import commonprefix
from typing import Any

import numpy as np

from ..errors import PackingError, require_choice
from .columns import UnknownColumns, as_flag, as_text, field_name, is_blank, is_missing, parsed, tidy
from .labels import PER_TOKEN, token_labels
from .messages import Message, is_turn, read_messages, read_tools

_LABEL_WORDS = {"good": True, "chosen": True, "desirable": True, "bad": False, "rejected": False, "undesirable": False}
_MOST_LEVELS = 8  # of records inside records


class Example(dict[str, Any]):
    """An example that remembers the record's own columns, so that `tokenize` can keep some."""

    __slots__ = ("columns",)
    columns: Mapping[Any, Any]


@dataclass(slots=True)
class Recognised:
    example: Example
    schema: str
    unused: dict[str, Any]  # what is left over, at any depth: its name -> its value


class _Fields:
    """A record's values by field. A schema takes those that it uses."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.left = values
        self.unused_inside: dict[str, Any] = {}

    def on_unused(self, name: str, value: Any) -> None:
        if is_blank(self.unused_inside.get(name)):
            self.unused_inside[name] = value

    def has(self, name: str) -> bool:
        """A blank value counts as absent, and as used."""
        if name in self.left and is_blank(self.left[name]):
            del self.left[name]
        return name in self.left

    def text(self, name: str) -> str:
        value = self.left.pop(name)
        if not isinstance(value, str | int | float):
            raise PackingError(f"{name!r} must be text, but is a {type(value).__name__}: {value!r:.60}")
        return as_text(value)

    def joined(self, *names: str) -> str:
        return "\n\n".join(self.text(name) for name in names if self.has(name))

    def items(self, name: str) -> list[Any]:
        """A list, which a CSV cell or a Parquet column may hold as JSON text."""
        value = self.left.pop(name)
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise PackingError(f"{name!r} must be a list, or a list written as JSON ({error})") from error
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, list | tuple):
            raise PackingError(f"{name!r} must be a list, not {value!r:.60}")
        return list(value)

    def holds_turns(self, name: str) -> bool:
        value = self.left.get(name)
        if isinstance(value, str) and value.startswith("[{"):
            value = parsed(value)
            return isinstance(value, list) and is_turn(value[0])
        return isinstance(value, list) or is_turn(value)

    def messages(self, name: str, role: str | None = None) -> list[Message]:
        """A list of turns, or one turn. With a `role`, plain text is read as a turn of that role."""
        if is_turn(self.left[name]):
            turns = [self.left.pop(name)]
        elif role and not self.holds_turns(name):
            turns = [{"role": role, "content": self.text(name)}]
        else:
            turns = self.items(name)
        return read_messages(turns, self.on_unused)


@dataclass(frozen=True)
class Schema:
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[_Fields], dict[str, Any]]


def _tokens(fields: _Fields) -> dict[str, Any]:
    columns: dict[str, np.ndarray] = {"input_ids": np.array([], int)}
    for name in (*PER_TOKEN, "seq_lengths"):
        if isinstance(fields.left.get(name), list) or fields.has(name):  # an empty list is given, a blank cell is not
            values = fields.items(name)
            try:
                columns[name] = np.asarray(values)
            except ValueError:  # lists of several lengths inside it
                raise PackingError(f"{name!r} must be a flat list of whole numbers") from None
    if np.size(columns.pop("seq_lengths", 1)) > 1:
        raise PackingError("it is a packed row already (it has seq_lengths); give the examples before packing")
    ids, labels, kept = token_labels(columns, "it")
    if "position_ids" in columns and (columns["position_ids"][kept][1:] == 0).any():
        raise PackingError("it is a packed row already (its position_ids restart); give the examples before packing")
    if "attention_mask" in columns and (columns["attention_mask"] > 1).any():
        raise PackingError("it is a packed row already (its attention_mask numbers examples); give those examples")
    return {"input_ids": ids.tolist(), "labels": labels.tolist()}


def _segments(fields: _Fields) -> dict[str, Any]:
    segments = []
    for number, segment in enumerate(fields.items("segments"), 1):
        own = {tidy(str(key)): value for key, value in segment.items()} if isinstance(segment, Mapping) else {}
        text, label = own.pop("text", None), as_flag(own.pop("label", None))
        if not isinstance(text, str) or label is None:
            raise PackingError(f"segment {number} needs a 'text', and a 'label' that is true to train on it or false")
        segments.append({"text": text, "label": label})
        for name, value in own.items():
            fields.on_unused(f"a segment's {name}", value)
    return {"segments": segments}


def _system(fields: _Fields) -> list[Message]:
    """The record's system prompt, which may be text or typed parts."""
    if not fields.has("system"):
        return []
    value = fields.left.pop("system")
    turn = value if isinstance(value, Mapping) else {"content": value}
    return read_messages([{**turn, "role": "system"}], fields.on_unused)


def _extras(fields: _Fields) -> dict[str, Any]:
    """What the chat template takes besides the messages, and the mark on a bad answer."""
    extras: dict[str, Any] = {}
    if fields.has("tools") and (tools := read_tools(fields.items("tools"))):
        extras["tools"] = tools
    if fields.has("chat_template_kwargs"):
        options = parsed(fields.left.pop("chat_template_kwargs"))
        if not isinstance(options, Mapping):
            raise PackingError(f"'chat_template_kwargs' must be an object, not {options!r:.60}")
        extras["chat_template_kwargs"] = {str(key): value for key, value in options.items() if value is not None}
    if fields.has("label"):
        label = fields.left["label"]
        is_good = _LABEL_WORDS.get(str(label).strip().lower(), as_flag(label))
        if is_good is not None:
            del fields.left["label"]
        if is_good is False:
            extras["label"] = False
    return extras


def _conversation(name: str, column: str) -> Schema:
    def build(fields: _Fields) -> dict[str, Any]:
        return {"messages": _system(fields) + fields.messages(column), **_extras(fields)}

    return Schema(name, (column,), _CHAT_FIELDS, build)


def as_context(messages: list[Message]) -> list[Message]:
    """The turns of a prompt, where even the assistant's carry no loss."""
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]


def _prompt_completion(fields: _Fields) -> dict[str, Any]:
    if fields.holds_turns("prompt") or fields.holds_turns("completion"):
        prompt = _system(fields) + as_context(fields.messages("prompt", "user"))
        return {"messages": prompt + fields.messages("completion", "assistant"), **_extras(fields)}
    system = fields.text("system") + "\n\n" if fields.has("system") else ""
    return {"prompt": system + fields.text("prompt"), "completion": fields.text("completion"), **_extras(fields)}


def _history(fields: _Fields) -> list[Message]:
    """Alpaca's earlier turns."""
    pairs = fields.items("history") if fields.has("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise PackingError("'history' must be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(turns, fields.on_unused) if turns else []


def _question_answer(name: str, question: str, answer: str, *contexts: str) -> Schema:
    """A schema whose prompt is its question and any context, a blank line apart, and then a line break."""

    def build(fields: _Fields) -> dict[str, Any]:
        if history := _history(fields):
            asked = {"role": "user", "content": fields.joined(question, *contexts)}
            messages = [*_system(fields), *history, asked, *fields.messages(answer, "assistant")]
            return {"messages": messages, **_extras(fields)}
        prompt = fields.joined("system", question, *contexts) + "\n"
        return {"prompt": prompt, "completion": fields.text(answer), **_extras(fields)}

    return Schema(name, (question, answer), (*contexts, "history", *_CHAT_FIELDS), build)


def _pair(fields: _Fields) -> dict[str, Any]:
    if isinstance(request := fields.left.get("input"), Mapping) and not is_turn(request):  # as OpenAI stores it
        del fields.left["input"]
        for key, value in request.items():
            if not is_missing(value):
                fields.left[f"input.{key}" if key in fields.left else str(key)] = value
    in_turns = any(fields.has(name) for name in (*_CONVERSATIONS, "history"))
    in_turns = in_turns or any(fields.holds_turns(name) for name in ("prompt", "chosen", "rejected"))
    pair = _pair_of_turns(fields) if in_turns else _pair_of_texts(fields)
    extras = _extras(fields)
    if extras.pop("label", None) is False:
        raise PackingError("it is a preference pair with a false 'label', which may mean that the sides are swapped")
    return {**pair, **extras}


def _pair_of_texts(fields: _Fields) -> dict[str, Any]:
    chosen, rejected = fields.text("chosen"), fields.text("rejected")
    if fields.has("prompt"):
        prompt = fields.joined("system", "prompt")
        repeated = prompt if chosen.startswith(prompt) and rejected.startswith(prompt) else ""
    elif any(fields.has(name) for name in _QUESTIONS):
        prompt, repeated = fields.joined("system", *_QUESTIONS) + "\n", ""
    else:  # each side is a whole text, and the prompt is how both begin
        shared = commonprefix([chosen, rejected])
        speaker = "\n\nAssistant:"  # in Anthropic's transcripts the answers may begin with the same words
        if speaker in shared:
            prompt = repeated = shared[: shared.rindex(speaker) + len(speaker)]
        else:
            last_space = re.search(r"\s\S*$", shared[-200:])
            prompt = repeated = shared[: -len(last_space[0])] if last_space else ""
    return {"prompt": prompt, "chosen": chosen[len(repeated) :], "rejected": rejected[len(repeated) :]}


def _pair_of_turns(fields: _Fields) -> dict[str, Any]:
    chosen, rejected = fields.messages("chosen", "assistant"), fields.messages("rejected", "assistant")
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if chosen[0]["role"] == "assistant":
        prompt = _prompt_turns(fields) + chosen[:shared]
    else:  # each side is a whole conversation, which other columns may repeat
        prompt = chosen[:shared]
        texts = [message["content"] for message in prompt]
        for name in (*_CONVERSATIONS, "prompt", *_QUESTIONS):
            if fields.has(name) and fields.holds_turns(name):
                value = fields.left[name]
                if fields.messages(name) not in (prompt, chosen):
                    fields.left[name] = value
            elif fields.has(name) and fields.left[name] in texts:
                del fields.left[name]
    return {"prompt": _system(fields) + prompt, "chosen": chosen[shared:], "rejected": rejected[shared:]}


def _prompt_turns(fields: _Fields) -> list[Message]:
    for name in (*_CONVERSATIONS, "prompt"):
        if fields.has(name):
            return _history(fields) + fields.messages(name, "user")
    if not any(fields.has(name) for name in _QUESTIONS):
        raise PackingError("its preference pair has no prompt. Add a 'prompt', or name the column as prompt=COLUMN")
    return [*_history(fields), {"role": "user", "content": fields.joined(*_QUESTIONS)}]


_CHAT_FIELDS = ("system", "tools", "chat_template_kwargs", "label")
_CONVERSATIONS = ("messages", "conversations", "conversation", "contents")
_QUESTIONS = ("instruction", "question", "problem", "context", "input")
PAIR = "preference pairs"

SCHEMAS = (  # the first that fits is taken
    Schema("tokenised data", ("input_ids",), (*PER_TOKEN[1:], "seq_lengths"), _tokens),
    Schema(PAIR, ("chosen", "rejected"), ("prompt", *_CONVERSATIONS, *_QUESTIONS, "history", *_CHAT_FIELDS), _pair),
    _conversation("OpenAI messages", "messages"),
    _conversation("ShareGPT", "conversations"),
    _conversation("ShareGPT", "conversation"),
    Schema("prompt/completion", ("prompt", "completion"), _CHAT_FIELDS, _prompt_completion),
    _question_answer("Alpaca", "instruction", "output", "input"),
    _question_answer("Dolly", "instruction", "response", "context", "input"),
    _question_answer("question/answer", "question", "answer", "context"),
    _question_answer("prompt/response", "prompt", "response"),
    _question_answer("input/output", "input", "output"),
    Schema("text", ("text",), (), lambda fields: {"text": fields.text("text")}),
    _question_answer("question/response", "question", "response", "context"),
    _question_answer("problem/solution", "problem", "solution"),
    _question_answer("problem/answer", "problem", "answer"),
    _conversation("Gemini contents", "contents"),
    Schema("labelled segments", ("segments",), (), _segments),
)
FIELDS = sorted({name for schema in SCHEMAS for name in schema.required + schema.optional})


def checked_columns(columns: Mapping[str, str] | None) -> dict[str, str] | None:
    """A user's mapping from field to column, with its fields in lower case."""
    if not columns:
        return None
    if not isinstance(columns, Mapping) or not all(isinstance(column, str) for column in columns.values()):
        raise PackingError('columns must map fields to the names of columns, as in {"question": "query"}.')
    checked: dict[str, str] = {}
    for given, column in columns.items():
        field = tidy(str(given))
        if field not in FIELDS and tidy(column) in FIELDS:
            raise PackingError(f"{given!r:.60} is not a field. The field comes first, as in {tidy(column)}={given}.")
        require_choice("field", field, FIELDS)
        if field in checked or tidy(column) in map(tidy, checked.values()):
            raise PackingError(f"{field}={column} repeats a field or a column. Name each one once.")
        checked[field] = column
    return checked


def _schemas_for(columns: Mapping[str, str] | None) -> Iterable[Schema]:
    """Those that have a place for every field that the user named."""
    return [each for each in SCHEMAS if columns.keys() <= {*each.required, *each.optional}] if columns else SCHEMAS


def find_schema(fields: Iterable[str], columns: Mapping[str, str] | None = None) -> Schema | None:
    present = set(fields)
    return next((schema for schema in _schemas_for(columns) if present.issuperset(schema.required)), None)


def recognise(record: Any, columns: Mapping[str, str] | None = None, level: int = 0) -> Iterator[Recognised]:
    """The examples in a record: one, unless it holds a list of records."""
    record = _as_mapping(record)
    names = _field_names(record, columns)
    schema = find_schema(names, columns)
    if schema is None:
        yield from _recognise_inside(record, names, columns, level)
        return
    fields = _Fields({name: record[column] for name, column in names.items()})
    example = Example(schema.build(fields))
    example.columns = {column: None if column in PER_TOKEN else value for column, value in record.items()}
    unused = {str(names.get(name, name)): value for name, value in fields.left.items()}
    yield Recognised(example, schema.name, unused | fields.unused_inside)


def _as_mapping(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, list) and record and isinstance(record[0], Mapping):
        return {"messages": record}
    is_tokens = isinstance(record, list) and record and isinstance(record[0], int)
    advice = '. If these are token ids, write {"input_ids": [...]}' if is_tokens else ""
    raise PackingError(f"an example must be a string or an object with named fields, not {record!r:.40}{advice}")


def _field_names(record: Mapping[Any, Any], columns: Mapping[str, str] | None) -> dict[str, Any]:
    """Field -> column, for the columns that have a value."""
    names: dict[str, Any] = {}
    for column, value in record.items():
        if is_missing(value):
            continue
        name = field_name(column, columns)
        if name in names:
            if tidy(str(column)) == tidy(str(names[name])):
                raise PackingError(f"two of its columns differ only in letter case: {names[name]}, {column}")
            if tidy(str(column)) == name:  # as "system" beside "system_prompt": the field's own name wins
                names[name], column = column, names[name]
            name = f"unused {column}"
        names[name] = column
    return names


def _recognise_inside(
    record: Mapping[Any, Any], names: dict[str, Any], columns: Mapping[str, str] | None, level: int
) -> Iterator[Recognised]:
    """A record with one list of objects stands for each of them, joined with the record's other columns."""
    lists = [key for key, value in record.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    lists = [key for key in lists if field_name(key, columns) != "tools"]
    if len(lists) != 1 or level == _MOST_LEVELS:
        raise UnknownColumns(unknown_columns(names.values(), columns), record)
    [key] = lists
    outer = {column: value for column, value in record.items() if column != key}
    inner_records = [{"messages": record[key]}] if is_turn(record[key][0]) else record[key]
    for number, inner in enumerate(inner_records, 1):
        try:
            inner = {column: value for column, value in _as_mapping(inner).items() if not is_missing(value)}
            joined = {f"outer {column}" if column in inner else column: value for column, value in outer.items()}
            for found in recognise(joined | inner, columns, level + 1):
                lost = [name for name in outer if name in found.unused and field_name(name, columns) in FIELDS]
                if lost:
                    raise UnknownColumns(
                        f"it reads as {found.schema}, which has no place for the {lost[0]!r} beside {key!r}. "
                        "Name the columns, as in question=COLUMN,answer=COLUMN",
                        joined | inner,
                    )
                yield found
        except PackingError as error:
            error.args = (f"item {number} of {key!r:.60}: {error}",)
            raise


def unknown_columns(found: Iterable[Any], columns: Mapping[str, str] | None) -> str:
    """Why these columns make no example, and what is missing."""
    names = [str(column) for column in found]
    listed = f"its columns ({', '.join(map(repr, names)) or 'none with a value':.300})"
    for field, column in (columns or {}).items():
        if tidy(column) not in map(tidy, names):
            similar = "".join(f" Did you mean {name!r}?" for name in get_close_matches(column, names, 1))
            return f"{listed} do not include {column!r}, which was named as the {field}.{similar} Check the name"
    present = {field_name(name, columns) for name in names}
    begun = [schema for schema in _schemas_for(columns) if present & {*schema.required}]
    missing = dict.fromkeys(name for schema in begun for name in schema.required if name not in present)
    if missing:
        have = next(name for name in begun[0].required if name in present)
        return (
            f"{listed} match no known format: {have!r} needs {' or '.join(map(repr, missing))} beside it. "
            f"Add it, or name its column, as in {next(iter(missing))}=MY_COLUMN"
        )
    if columns and not _schemas_for(columns):
        return (
            f"{listed} were named as {' and '.join(columns)}, which no format has together. "
            "Use question and answer, prompt and completion, or chosen and rejected"
        )
    return (
        f"{listed} match no known format. Use 'text', 'prompt' and 'completion', 'question' and 'answer', "
        "or 'messages'; or name the columns, as in question=MY_COLUMN,answer=MY_COLUMN"
    )
