"""Preference pairs, in their many shapes -> a prompt, a chosen answer and a rejected one."""

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from ..core.errors import PackingError, Remedy
from .columns import is_missing
from .fields import Fields, take_extras, take_history, take_system
from .messages import Message, is_turn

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


def _prompt_turns(fields: Fields) -> list[Message]:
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
