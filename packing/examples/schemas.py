"""The schemas that records come in. Each rewrites a record as an example in one of these forms:

    {"text": str}
    {"segments": [{"text": str, "label": bool}]}
    {"prompt": str, "completion": str}
    {"messages": [{"role", "content", ...}]}
    {"prompt": ..., "chosen": ..., "rejected": ...}     all three text, or all three messages, as in TRL
    {"input_ids": [int], "labels": [int]}

Where a record has them, `tools` and `chat_template_kwargs` are added, and a `label` for a bad answer.
A schema takes the fields that it uses. Whatever is left over is reported, so nothing is dropped in silence.
Errors are phrased to follow "Line 3: ".
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import PackingError
from ..core.labels import PER_TOKEN, token_labels
from .columns import as_flag, tidy
from .fields import Fields, take_extras, take_history, take_system
from .messages import as_context
from .pairs import CONVERSATIONS, QUESTIONS, take_pair


@dataclass(frozen=True)
class Schema:
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[Fields], dict[str, Any]]


def _tokens(fields: Fields) -> dict[str, Any]:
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


def _segments(fields: Fields) -> dict[str, Any]:
    segments = []
    for number, segment in enumerate(fields.items("segments"), 1):
        own = {tidy(str(key)): value for key, value in segment.items()} if isinstance(segment, Mapping) else {}
        text, label = own.pop("text", None), as_flag(own.pop("label", None))
        if not isinstance(text, str) or label is None:
            raise PackingError(f"segment {number} needs a 'text', and a 'label' that is true to train on it or false")
        segments.append({"text": text, "label": label})
        fields.on_unused("a segment's", own)
    return {"segments": segments}


def _conversation(name: str, column: str) -> Schema:
    def build(fields: Fields) -> dict[str, Any]:
        return {"messages": take_system(fields) + fields.messages(column), **take_extras(fields)}

    return Schema(name, (column,), _CHAT_FIELDS, build)


def _prompt_completion(fields: Fields) -> dict[str, Any]:
    if fields.holds_turns("prompt") or fields.holds_turns("completion"):
        prompt = take_system(fields) + as_context(fields.messages("prompt", "user"))
        return {"messages": prompt + fields.messages("completion", "assistant"), **take_extras(fields)}
    system = fields.text("system") + "\n\n" if fields.has("system") else ""
    return {"prompt": system + fields.text("prompt"), "completion": fields.text("completion"), **take_extras(fields)}


def _question_answer(name: str, question: str, answer: str, *contexts: str) -> Schema:
    """A schema whose prompt is its question and any context, a blank line apart, and then a line break."""

    def build(fields: Fields) -> dict[str, Any]:
        if history := take_history(fields):
            asked = {"role": "user", "content": fields.joined(question, *contexts)}
            messages = [*take_system(fields), *history, asked, *fields.messages(answer, "assistant")]
            return {"messages": messages, **take_extras(fields, is_kto_format=False)}
        prompt = fields.joined("system", question, *contexts) + "\n"
        return {"prompt": prompt, "completion": fields.text(answer), **take_extras(fields, is_kto_format=False)}

    return Schema(name, (question, answer), (*contexts, "history", *_CHAT_FIELDS), build)


_CHAT_FIELDS = ("system", "tools", "chat_template_kwargs", "label", "kto_tag")
PAIR = "preference pairs"

SCHEMAS = (  # the first that fits is taken
    Schema("tokenised data", ("input_ids",), (*PER_TOKEN[1:], "seq_lengths"), _tokens),
    Schema(PAIR, ("chosen", "rejected"), ("prompt", *CONVERSATIONS, *QUESTIONS, "history", *_CHAT_FIELDS), take_pair),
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
    _question_answer("query/response", "query", "response"),
)
FIELDS = sorted({name for schema in SCHEMAS for name in schema.required + schema.optional})
