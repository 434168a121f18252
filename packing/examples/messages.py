"""Turns as people store them -> the messages and tools that transformers' chat templates take.

OpenAI's and ShareGPT's turns are read, and the typed parts of Anthropic, Gemini and LLaMA-Factory.
Errors are phrased to follow "message 2 ".
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..core.errors import PackingError
from .columns import OnUnused, as_flag, as_text, is_missing, parsed, tidy

ChatMessage = dict[str, Any]
_Parts = defaultdict[str, list[Any]]  # what the parts of a turn hold, by kind, and their loss marks under "weight"

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each is read by some templates
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython", "tool_response"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
# For each mark on a turn, the value that means "train on it".
LOSS_MARKS = dict.fromkeys(("weight", "train", "training", "loss", "loss_weight", "loss_scale"), True)
LOSS_MARKS["masked"] = False
_EXCHANGE: dict[str, tuple[str, ...]] = {  # the keys of an item that is a whole exchange, as XTuner's are
    "system": ("system",),
    "user": ("input", "human", "user", "question", "instruction", "prompt", "query"),
    "assistant": ("output", "assistant", "gpt", "bot", "answer", "response", "completion"),
}
_PART_KINDS = {
    "text": ("text", "inputtext", "outputtext", "refusal"),
    "reasoning": ("reasoning", "thinking", "think", "reasoningtext"),
    "call": ("toolcall", "tooluse", "functioncall"),
    "result": ("toolresult", "toolresponse", "functionresponse", "functioncalloutput"),
    "hidden": ("redactedthinking",),
}
_KIND_OF = {alias: kind for kind, aliases in _PART_KINDS.items() for alias in aliases}


def is_turn(value: Any) -> bool:
    """A record can have a "from" too, as an e-mail does, but then it names no role."""
    if not isinstance(value, Mapping):
        return False
    return any(tidy(str(key)) in ("role", "from") and tidy(str(inner)) in _ROLE_OF for key, inner in value.items())


def is_trained(message: ChatMessage) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def as_context(messages: list[ChatMessage]) -> list[ChatMessage]:
    """The turns of a prompt, where even the assistant's carry no loss."""
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]


def reasoning_of(message: ChatMessage) -> str:
    return next((as_text(message[key]) for key in REASONING_KEYS if message.get(key)), "")


def read_messages(turns: Sequence[Any], on_unused: OnUnused) -> list[ChatMessage]:
    """Keys that are not known here stay in the message, because a chat template may read them."""
    if not turns:
        raise PackingError("its conversation has no messages")
    messages: list[ChatMessage] = []
    for number, turn in enumerate(turns, 1):
        try:
            own = [message for each in _turns_in(turn) for message in _messages(each, on_unused)]
            # In ms-swift each call is a message, although the assistant makes it in the turn before.
            before = messages[-1] if messages and turn.get("role") == "tool_call" else {}
            if before.get("role") == "assistant" and is_trained(before) == is_trained(own[0]):
                before["tool_calls"] = [*before.get("tool_calls", []), *own.pop(0)["tool_calls"]]
            messages += own
        except PackingError as error:
            raise PackingError(f"message {number} {error}") from None
    return messages


def read_tools(tools: Sequence[Any]) -> list[dict[str, Any]]:
    result = []
    for tool in tools:
        if not isinstance(tool, Mapping):
            raise PackingError("each of its 'tools' must be an object that describes a function")
        declared = tool.get("functionDeclarations") or tool.get("function_declarations")
        if isinstance(declared, list) and len(tool) == 1:
            result += read_tools(declared)
        elif "function" in tool or tool.get("type", "function") != "function":
            result.append({"type": "function", **tool} if "type" not in tool else dict(tool))
        else:
            function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            result.append({"type": "function", "function": function})
    return result


def _turns_in(item: Any) -> list[Any]:
    """An item with no role may be a whole exchange. Its other keys, such as a loss mark, belong to the answer."""
    fields = _fields(item) if isinstance(item, Mapping) else {}
    if fields.keys() & {"role", "from"} or not fields.keys() & {*_EXCHANGE["user"], *_EXCHANGE["assistant"]}:
        return [item]
    texts = {role: _pop(fields, *keys) for role, keys in _EXCHANGE.items()}
    texts["system"] = texts["system"] or None
    turns = [{"role": role, "content": text} for role, text in texts.items() if text is not None]
    return [*turns[:-1], turns[-1] | fields]


def _messages(turn: Any, on_unused: OnUnused) -> list[ChatMessage]:
    """One turn. Tool results among its parts become messages of their own."""
    if not isinstance(turn, Mapping):
        raise PackingError(f"must be an object with 'role' and 'content', not {turn!r:.40}")
    fields = _fields(turn)
    speaker = tidy(str(_pop(fields, "role", "from") or ""))
    if speaker not in _ROLE_OF:
        raise PackingError(f"has the role {speaker!r}; use one of {', '.join(_ROLES)}")
    role = _ROLE_OF[speaker]
    content = _pop(fields, "content", "value", "parts", "text")
    calls = _pop(fields, "tool_calls") or _pop(fields, "function_call")
    if speaker in ("function_call", "tool_call") and not calls:
        content, calls = None, content
    if content is None and not calls and not reasoning_of(fields):
        raise PackingError("has no 'content'")

    parts = _read_content(content, role, on_unused)
    calls, results = parsed(calls or []), fields.pop("tool_responses", [])  # Gemma keeps results beside their calls
    parts["call"] += [_call(each, on_unused) for each in (calls if isinstance(calls, list) else [calls])]
    parts["result"] += [_result(each, on_unused) for each in (results if isinstance(results, list) else [results])]
    if role != "assistant" and (parts["call"] or parts["reasoning"]):
        raise PackingError(f"is a {role} turn with reasoning or a tool call, which only the assistant can have")

    weight = _turn_weight(fields, parts)
    message = {"role": role, "content": "".join(parts["text"]), **fields}
    if role == "assistant" and weight is not None:
        message["weight"] = weight
    elif weight:
        on_unused("the mark to train on", {f"a {role} turn": weight})
    if parts["reasoning"]:
        stated = [as_text(message.pop(key)) for key in REASONING_KEYS if message.get(key)]
        message["reasoning_content"] = "\n\n".join(dict.fromkeys(stated + parts["reasoning"]))
    if parts["call"]:
        message["tool_calls"] = parts["call"]
    if role == "assistant" or not parts["result"]:
        return [message, *parts["result"]]
    if message["content"]:
        return [*parts["result"], message]
    return [{**fields, **result} for result in parts["result"]]


def _read_content(content: Any, role: str, on_unused: OnUnused) -> _Parts:
    parts: _Parts = defaultdict(list)
    if isinstance(content, Mapping) and _kind(content) and "type" in content:
        content = [content]
    is_data = role == "tool" and isinstance(content, list) and not any(map(_is_part, content))  # a tool's own JSON
    if isinstance(content, list) and not is_data:
        for part in content:
            _add_part(part, parts, on_unused)
    elif content is not None:
        parts["text"].append(as_text(content))
    return parts


def _is_part(value: Any) -> bool:
    """In a tool's result, tells a typed part from a search hit or the like that happens to have a "text"."""
    if not isinstance(value, Mapping):
        return False
    if str(value.get("type")).startswith(("image", "audio", "video")):
        return True
    return bool(_kind(value)) and (value.get("type") is not None or len(_fields(value)) == 1)


def _kind(part: Mapping[Any, Any]) -> str | None:
    """A part says what it is with its "type", or with the key that holds it."""
    stated = part.get("type")
    names = [stated] if stated is not None else [key for key, value in part.items() if value is not None]
    return next((_KIND_OF[name] for each in names if (name := _letters(str(each))) in _KIND_OF), None)


def _add_part(part: Any, parts: _Parts, on_unused: OnUnused) -> None:
    if isinstance(part, str):
        part = {"text": part}
    kind = _kind(part) if isinstance(part, Mapping) else None
    if kind is None:
        raise PackingError(f"has a part that is not text, reasoning, a tool call or a tool result: {part!r:.60}")
    fields = _fields(part)
    stated = fields.pop("type", kind)
    parts["weight"].append(_weight(fields))
    if kind == "hidden":
        return on_unused("a part of type", {stated: part})
    own_key = next((key for key in fields if _KIND_OF.get(_letters(key)) == kind), "value")
    if kind in ("text", "reasoning"):
        text = _pop(fields, own_key, "text", "value", "content")
        if not isinstance(text, str):
            raise PackingError(f"has a part of type {stated!r} with no text in it")
        parts["reasoning" if fields.pop("thought", False) is True else kind].append(text)
    else:  # the call or the result is under a key, or is the part itself
        body, fields = (fields.pop(own_key), fields) if own_key in fields else (fields, {})
        parts[kind].append(_call(parsed(body), on_unused) if kind == "call" else _result(body, on_unused))
    on_unused("a message part's", fields)


def _call(call: Any, on_unused: OnUnused) -> dict[str, Any]:
    outer = _fields(call) if isinstance(call, Mapping) else {}
    function = _fields(outer.pop("function")) if isinstance(outer.get("function"), Mapping) else outer
    name = _pop(function, "name", "toolname")
    if not isinstance(name, str) or not name.strip():
        raise PackingError(f"has a tool call that is not an object with a 'name': {call!r:.60}")
    arguments = parsed(_pop(function, "arguments", "input", "args", "parameters") or {})  # OpenAI writes JSON text
    identity = _pop(outer, "call_id", "id", "toolcallid", "tooluseid")
    outer.pop("type", None)
    on_unused("a tool call's", {**outer, **function})
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return result if identity is None else {"id": identity, **result}


def _result(body: Any, on_unused: OnUnused) -> ChatMessage:
    fields = _fields(body) if isinstance(body, Mapping) else {"content": body}
    content = _pop(fields, "content", "response", "output", "result", "text")
    if content is None and not fields.keys() & {"tool_use_id", "tool_call_id"}:
        content, fields = body, {}
    inner = _read_content(content, "tool", on_unused)
    if inner["call"] or inner["result"] or inner["reasoning"]:
        raise PackingError("has a tool result that holds more than text")
    message = {"role": "tool", "content": "".join(inner["text"])}
    if name := _pop(fields, "name", "toolname"):
        message["name"] = name
    if identity := _pop(fields, "tool_use_id", "tool_call_id", "call_id", "id", "toolcallid", "tooluseid"):
        message["tool_call_id"] = identity
    on_unused("a tool result's", {key: value for key, value in fields.items() if value is not False})
    return message


def _turn_weight(fields: dict[str, Any], parts: _Parts) -> int | None:
    own = _weight(fields)
    if own == 0 or set(parts["weight"]) <= {None}:
        return own
    weights = {1 if weight is None else weight for weight in parts["weight"]}
    if len(weights) > 1:
        raise PackingError("switches the loss off for only some of its parts; split it into turns, or use 'segments'")
    return weights.pop()


def _weight(fields: dict[str, Any]) -> int | None:
    """Take the loss marks out of `fields`: 1 to train, 0 not to, None if there is no mark."""
    weights = set()
    for mark in fields.keys() & LOSS_MARKS.keys():
        value = fields.pop(mark)
        flag = as_flag(value)
        if flag is None:
            raise PackingError(f"has the {mark} {value!r:.40}; the loss is on or off, so use 1 or 0, or true or false")
        weights.add(int(flag == LOSS_MARKS[mark]))
    return min(weights, default=None)


def _fields(value: Mapping[Any, Any]) -> dict[str, Any]:
    present = [(tidy(str(key)), inner) for key, inner in value.items() if not is_missing(inner)]
    fields = dict(present)
    if len(fields) < len(present):
        raise PackingError(f"has two keys that differ only in letter case: {', '.join(map(str, value)):.100}")
    return fields


def _pop(fields: dict[str, Any], *names: str) -> Any:
    """Take out the first of `names` that is there."""
    return next((fields.pop(name) for name in names if name in fields), None)


@lru_cache(256)
def _letters(name: str) -> str:
    """So that tool_call, tool-call and toolCall are one name."""
    return name.lower().replace("_", "").replace("-", "")
