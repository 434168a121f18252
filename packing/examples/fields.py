"""Taking values out of a record. What no schema takes is left over, and is reported."""

from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from ..core.errors import PackingError
from .columns import as_flag, as_text, is_blank, parsed
from .messages import LOSS_MARKS, Message, is_turn, read_messages, read_tools

_LABEL_WORDS = {"good": True, "chosen": True, "desirable": True, "bad": False, "rejected": False, "undesirable": False}
_NO_CLASSES = ("true", "false", "chosen", "rejected", "desirable", "undesirable")
_GOOD_VALUES = {"kto_tag": True, **LOSS_MARKS}


class Fields:
    """A record's values by field. A schema takes those that it uses."""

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

    def messages(self, name: str, role: str | None = None) -> list[Message]:
        """A list of turns, or one turn. With a `role`, plain text is read as a turn of that role."""
        if is_turn(self.left[name]):
            turns = [self.left.pop(name)]
        elif role and not self.holds_turns(name):
            turns = [{"role": role, "content": self.text(name)}]
        else:
            turns = [parsed(turn) for turn in self.items(name)]  # `datasets` stores unlike turns as JSON text
        return read_messages(turns, self.on_unused)


def take_system(fields: Fields) -> list[Message]:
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


def take_history(fields: Fields) -> list[Message]:
    """Alpaca's earlier turns."""
    pairs = fields.items("history") if fields.has("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise PackingError("'history' must be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(turns, fields.on_unused) if turns else []
