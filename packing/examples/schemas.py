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

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from os.path import commonprefix
from typing import Any

import numpy as np

from ..core.errors import PackingError, Remedy
from ..core.labels import PER_TOKEN, token_labels
from .columns import as_flag, as_text, is_blank, is_missing, parsed, tidy
from .messages import LOSS_MARKS, ChatMessage, as_context, is_turn, read_messages, read_tools

_LABEL_WORDS = {"good": True, "chosen": True, "desirable": True, "bad": False, "rejected": False, "undesirable": False}
_NO_CLASSES = ("true", "false", "chosen", "rejected", "desirable", "undesirable")
_GOOD_VALUES = {"kto_tag": True, **LOSS_MARKS}


class Fields:
    """A record's values by field. A schema takes those that it uses, and what is left over is reported."""

    def __init__(self, values: dict[str, Any], blank: set[str]) -> None:
        self.left, self.blank = values, blank  # `blank` are the fields whose column is there, but empty
        self.unused_inside: dict[str, Any] = {}

    def on_unused(self, part: str, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if is_blank(self.unused_inside.get(f"{part} {key}")):
                self.unused_inside[f"{part} {key}"] = value

    def has(self, name: str) -> bool:
        """A blank value counts as absent, and as used."""
        if name in self.left and is_blank(self.left[name]):
            del self.left[name]
        return name in self.left

    def text(self, name: str) -> str:
        value = self.left.pop(name)
        if not isinstance(value, str | int | float | date | time | timedelta | Decimal):
            raise PackingError(f"{name!r} must be text, but is a {type(value).__name__}: {value!r:.60}")
        return as_text(value)

    def joined(self, *names: str) -> str:
        return "\n\n".join(self.text(name) for name in names if self.has(name))

    def items(self, name: str) -> list[Any]:
        """A list, which a CSV cell or a Parquet column may hold as JSON text."""
        value = parsed(self.left.pop(name))
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, list | tuple):
            raise PackingError(f"{name!r} must be a list, or a list written as valid JSON, not {value!r:.60}")
        return list(value)

    def holds_turns(self, name: str) -> bool:
        value = self.left.get(name)
        if isinstance(value, str) and value.startswith("[{"):
            value = parsed(value)
            return isinstance(value, list) and is_turn(value[0])
        return isinstance(value, list) or is_turn(value)

    def messages(self, name: str, role: str | None = None) -> list[ChatMessage]:
        """A list of turns, or one turn. With a `role`, plain text is read as a turn of that role."""
        if is_turn(self.left[name]):
            turns = [self.left.pop(name)]
        elif role and not self.holds_turns(name):
            turns = [{"role": role, "content": self.text(name)}]
        else:
            turns = [parsed(turn) for turn in self.items(name)]  # `datasets` stores unlike turns as JSON text
        return read_messages(turns, self.on_unused)


def take_system(fields: Fields) -> list[ChatMessage]:
    """The record's system prompt, which may be text or typed parts."""
    if not fields.has("system"):
        return []
    value = fields.left.pop("system")
    turn = value if isinstance(value, Mapping) else {"content": value}
    return read_messages([{**turn, "role": "system"}], fields.on_unused)


def take_extras(fields: Fields, is_kto_format: bool = True) -> dict[str, Any]:
    """What the chat template takes besides the messages, and the mark on a bad answer.

    That mark is `"label": False`. A label such as 0 or "no" may be a class as well, and gives `"label": 0`.
    """
    extras: dict[str, Any] = {}
    if fields.has("tools") and (tools := read_tools([parsed(tool) for tool in fields.items("tools")])):
        extras["tools"] = tools
    if fields.has("chat_template_kwargs"):
        options = parsed(fields.left.pop("chat_template_kwargs"))
        if not isinstance(options, Mapping):
            raise PackingError(f"'chat_template_kwargs' must be an object, not {options!r:.60}")
        extras["chat_template_kwargs"] = {str(key): value for key, value in options.items() if value is not None}
    word = str(fields.left.get("label")).strip().lower()
    if _is_marked_bad(fields, "label", good=True):
        extras["label"] = False if is_kto_format and word in _NO_CLASSES else 0
    for name, good in _GOOD_VALUES.items():
        if _is_marked_bad(fields, name, good):
            extras["label"] = False
    return extras


def _is_marked_bad(fields: Fields, name: str, good: bool) -> bool:
    """A value that is neither good nor bad is left unused."""
    if name not in fields.left:
        return False
    value = fields.left[name]
    flag = _LABEL_WORDS.get(str(value).strip().lower(), as_flag(value))
    if flag is not None:
        del fields.left[name]
    return flag is not None and flag != good


def take_history(fields: Fields) -> list[ChatMessage]:
    """Alpaca's earlier turns."""
    pairs = fields.items("history") if fields.has("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise PackingError("'history' must be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(turns, fields.on_unused) if turns else []


# Preference pairs, in their many shapes.


CONVERSATIONS = ("messages", "conversations", "conversation", "contents")
QUESTIONS = ("instruction", "question", "problem", "context", "input")


def take_pair(fields: Fields) -> dict[str, Any]:
    if isinstance(request := fields.left.get("input"), Mapping) and not is_turn(request):  # as OpenAI stores it
        del fields.left["input"]
        for key, value in request.items():
            if not is_missing(value):
                fields.left[f"input.{key}" if key in fields.left else str(key)] = value
    in_turns = any(fields.has(name) for name in (*CONVERSATIONS, "history"))
    in_turns = in_turns or any(fields.holds_turns(name) for name in ("prompt", "chosen", "rejected"))
    pair = _pair_of_turns(fields) if in_turns else _pair_of_texts(fields)
    extras = take_extras(fields)
    if "label" in extras:
        raise PackingError("it is a preference pair that is marked as bad, which may mean that the sides are swapped")
    return {**pair, **extras}


def _pair_of_texts(fields: Fields) -> dict[str, Any]:
    chosen, rejected = fields.text("chosen"), fields.text("rejected")
    if fields.has("prompt"):
        prompt = fields.joined("system", "prompt")
        repeated = prompt if chosen.startswith(prompt) and rejected.startswith(prompt) else ""
    elif any(fields.has(name) for name in QUESTIONS):
        prompt, repeated = fields.joined("system", *QUESTIONS) + "\n", ""
    else:  # each side is a whole text, and the prompt is how both begin
        shared = commonprefix([chosen, rejected])
        speaker = "\n\nAssistant:"  # in Anthropic's transcripts the answers may begin with the same words
        if speaker in shared:
            prompt = repeated = shared[: shared.rindex(speaker) + len(speaker)]
        else:
            last_space = re.search(r"\s\S*$", shared[-200:])
            prompt = repeated = shared[: -len(last_space[0])] if last_space else ""
            if not prompt.strip() or fields.blank & {"prompt", *QUESTIONS} or _other_text(fields, prompt):
                raise _no_prompt(fields)
    return {"prompt": prompt, "chosen": chosen[len(repeated) :], "rejected": rejected[len(repeated) :]}


def _pair_of_turns(fields: Fields) -> dict[str, Any]:
    chosen, rejected = fields.messages("chosen", "assistant"), fields.messages("rejected", "assistant")
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if chosen[0]["role"] == "assistant":
        prompt = _prompt_turns(fields) + chosen[:shared]
    else:  # each side is a whole conversation, which other columns may repeat
        prompt = chosen[:shared]
        texts = [message["content"] for message in prompt]
        for name in (*CONVERSATIONS, "prompt", *QUESTIONS):
            if fields.has(name) and fields.holds_turns(name):
                value = fields.left[name]
                if fields.messages(name) not in (prompt, chosen):
                    fields.left[name] = value
            elif fields.has(name) and fields.left[name] in texts:
                del fields.left[name]
    return {"prompt": take_system(fields) + prompt, "chosen": chosen[shared:], "rejected": rejected[shared:]}


def _prompt_turns(fields: Fields) -> list[ChatMessage]:
    for name in (*CONVERSATIONS, "prompt"):
        if fields.has(name):
            return take_history(fields) + fields.messages(name, "user")
    if not any(fields.has(name) for name in QUESTIONS):
        raise _no_prompt(fields)
    return [*take_history(fields), {"role": "user", "content": fields.joined(*QUESTIONS)}]


def _other_text(fields: Fields, prompt: str = "") -> str | None:
    """A column that may be the prompt. Then it is chance if both answers begin alike."""
    texts = ((name, value.strip()) for name, value in fields.left.items() if isinstance(value, str))
    return next((name for name, text in texts if " " in text and text not in prompt and name != "system"), None)


def _no_prompt(fields: Fields) -> PackingError:
    remedy = Remedy("columns", {"prompt": _other_text(fields) or "MY_COLUMN"}, "If it has another name")
    return PackingError("its preference pair has no prompt. Add a 'prompt'", remedy)


# The schemas.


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
