"""Recognising what a record is, and rewriting it in one of four forms.

{"text": str}
{"prompt": str, "completion": str}
{"messages": [{"role", "content", ...}], "tools": [...]}     tools only if there are some
{"input_ids": [int], "labels": [int]}
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import PackingError
from .labels import PER_TOKEN, token_labels
from .messages import read_messages, read_tools

Example = dict[str, Any]


@dataclass(frozen=True)
class Schema:
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[dict[str, Any]], Example]


def _tokens(fields: dict[str, Any]) -> Example:
    columns = {name: np.asarray(_nested(value, name)) for name, value in fields.items() if not _blank(value)}
    if "seq_lengths" in columns and columns["seq_lengths"].size > 1:
        raise PackingError("it is a packed row already (it has seq_lengths); give the examples before packing")
    columns.pop("seq_lengths", None)
    ids, labels, kept = token_labels({"input_ids": np.array([], int), **columns}, "it")
    if "position_ids" in columns and (columns["position_ids"][kept][1:] == 0).any():
        raise PackingError("it is a packed row already (its position_ids restart); give the examples before packing")
    return {"input_ids": ids.tolist(), "labels": labels.tolist()}


def _chat(fields: dict[str, Any], messages: list[dict[str, Any]]) -> Example:
    if not _blank(fields.get("system")):
        messages = [{"role": "system", "content": _string(fields, "system")}, *messages]
    tools = [] if _blank(fields.get("tools")) else read_tools(_nested(fields["tools"], "tools"))
    return {"messages": messages, **({"tools": tools} if tools else {})}


def _conversation(column: str) -> Callable[[dict[str, Any]], Example]:
    return lambda fields: _chat(fields, read_messages(_nested(fields[column], column)))


def _prompt_completion(fields: dict[str, Any]) -> Example:
    prompt, completion = fields["prompt"], fields["completion"]
    if not isinstance(prompt, list) and not isinstance(completion, list):
        system = "" if _blank(fields.get("system")) else _string(fields, "system") + "\n\n"
        return {"prompt": system + _string(fields, "prompt"), "completion": _string(fields, "completion")}
    prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    completion = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
    context = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in read_messages(prompt)]
    return _chat(fields, context + read_messages(completion))


def _asked(name: str, question: str, answer: str, *contexts: str) -> Schema:
    """A schema whose prompt is its question and any context, a blank line apart, and then a line break."""

    def build(fields: dict[str, Any]) -> Example:
        def join(*names: str) -> str:
            return "\n\n".join(_string(fields, name) for name in names if not _blank(fields.get(name)))

        if _blank(fields.get("history")) or not (history := _nested(fields["history"], "history")):
            return {"prompt": join("system", question, *contexts) + "\n", "completion": _string(fields, answer)}
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise PackingError("'history' must be a list of [question, answer] pairs")
        turns = [text for turn in history for text in turn] + [join(question, *contexts), fields[answer]]
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        return _chat(fields, read_messages(messages))

    return Schema(name, (question, answer), (*contexts, "system", "history"), build)


SCHEMAS = (
    Schema("tokenised data", ("input_ids",), (*PER_TOKEN[1:], "seq_lengths"), _tokens),
    Schema("OpenAI messages", ("messages",), ("system", "tools"), _conversation("messages")),
    Schema("ShareGPT", ("conversations",), ("system", "tools"), _conversation("conversations")),
    Schema("ShareGPT", ("conversation",), ("system", "tools"), _conversation("conversation")),
    Schema("prompt/completion", ("prompt", "completion"), ("system", "tools"), _prompt_completion),
    _asked("Alpaca", "instruction", "output", "input"),
    _asked("Dolly", "instruction", "response", "context", "input"),
    _asked("question/answer", "question", "answer", "context"),
    _asked("prompt/response", "prompt", "response"),
    _asked("input/output", "input", "output"),
    Schema("text", ("text",), (), lambda fields: {"text": _string(fields, "text")}),
)
FIELDS = sorted({name for schema in SCHEMAS for name in schema.required + schema.optional})


def field_name(column: Any, columns: Mapping[str, str] | None = None) -> str:
    """The field that a column stands for: the one it was named as by hand, or its own name tidied."""
    name = str(column).strip().lower()
    for field, chosen in (columns or {}).items():
        if chosen.strip().lower() == name:
            return field
    return f"unused {name}" if name in (columns or {}) else name.replace(" ", "_")


def find_schema(fields: Iterable[str], columns: Mapping[str, str] | None = None) -> Schema | None:
    present = set(fields)
    usable = (s for s in SCHEMAS if set(columns or ()) <= {*s.required, *s.optional})
    return next((schema for schema in usable if present.issuperset(schema.required)), None)


def recognise(record: Any, columns: Mapping[str, str] | None = None) -> tuple[Example, str, list[str]]:
    """The example, the name of its schema and its unused columns. Errors are phrased to follow "Line 3: "."""
    if isinstance(record, str):
        record = {"text": record}
    elif isinstance(record, list) and record and isinstance(record[0], Mapping):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise PackingError(f"an example must be a string or an object with named fields, not {record!r:.40}")
    names = {column: field_name(column, columns) for column, value in record.items() if value is not None}
    if len(set(names.values())) < len(names):
        raise PackingError(f"two of its columns have the same name but for case: {', '.join(map(str, names))}")
    fields = {name: record[column] for column, name in names.items()}
    schema = find_schema(fields, columns)
    if schema is None:
        raise PackingError(unknown_columns(names, columns))
    used = schema.required + schema.optional
    example = schema.build({name: fields[name] for name in used if name in fields})
    return example, schema.name, [str(column) for column, name in names.items() if name not in used]


def unknown_columns(found: Iterable[Any], columns: Mapping[str, str] | None) -> str:
    listed = ", ".join(repr(column) for column in found) or "none with a value"
    if columns:
        asked = ", ".join(f"{field}={column}" for field, column in columns.items())
        return f"its columns ({listed:.300}) do not make an example as {asked}. Check the names"
    return (
        f"its columns ({listed:.300}) match no known format. Use 'text', 'prompt' and 'completion', "
        "'question' and 'answer', or 'messages'; or name the columns, as in prompt=MY_COLUMN"
    )


def _blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _string(fields: Mapping[str, Any], name: str) -> str:
    value = fields[name]
    if isinstance(value, int | float):
        return getattr(value, "spelling", None) or json.dumps(value)
    if not isinstance(value, str):
        raise PackingError(f"{name!r} must be text, but is a {type(value).__name__}: {value!r:.60}")
    return value


def _nested(value: Any, name: str) -> Any:
    """A list, which a CSV cell or a Parquet column may hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise PackingError(f"{name!r} must be a list, or a list written as JSON ({error})") from error
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple) or (name != "history" and any(isinstance(v, list) for v in value)):
        raise PackingError(f"{name!r} must be a flat list, not {value!r:.60}")
    return value
