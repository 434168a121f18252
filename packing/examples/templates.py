"""A chat template, and what it can express. That is learnt by rendering a few tiny conversations, once."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import product
from typing import Any

from ..core.errors import Note, OnNote, PackingError, brief
from .columns import as_text
from .messages import REASONING_KEYS, ChatMessage, reasoning_of

# The tiny conversations. Their words cannot be mistaken for a template's own.
SYSTEM: ChatMessage = {"role": "system", "content": "Zsystem"}
QUESTION: ChatMessage = {"role": "user", "content": "Zquestion"}
ANSWER: ChatMessage = {"role": "assistant", "content": "Zanswer"}
FUNCTION, CALL_ID, ARGUMENT = "Zfunction", "Zcall1234", "Zargument"
_BARE_CALL = {"type": "function", "function": {"name": FUNCTION, "arguments": {"a": ARGUMENT}}}
CALL: ChatMessage = {"role": "assistant", "content": "", "tool_calls": [{"id": CALL_ID, **_BARE_CALL}]}
_TWO_CALLS = [*CALL["tool_calls"], {"id": "Zcall5678", **_BARE_CALL, "function": {"name": "Zsecond", "arguments": {}}}]
RESULT: ChatMessage = {"role": "tool", "name": FUNCTION, "tool_call_id": CALL_ID, "content": "Zresult"}
REASONING = {"reasoning_content": "Zreasoning"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": "Ztool", "description": "A tool.", "parameters": _PARAMETERS}}]

_AS_JSON = "The chat template has no place for {}, so they were written as JSON text in the {} turn"
_AS_THINK_BLOCK = Note("The chat template has no place for reasoning, so it was written as a <think> block")
_ONE_CALL = Note("The chat template takes one tool call a turn, so turns with several were split")
_AS_REASONING = Note("The chat template has no place for text beside reasoning and a call, so it joined the reasoning")


class Template:
    """A template with its variables set, for conversations with tools or for those without."""

    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any], with_tools: bool) -> None:
        self.tokenizer, self.source, self._variables = tokenizer, source, variables
        self._sample_tools = _TOOLS if with_tools else None
        self._content_in_parts = self._arguments_as_text = self._add_call_ids = False
        if not self._shows([QUESTION, ANSWER], "Zquestion", "Zanswer"):  # as the templates of some vision models
            self._content_in_parts = True
            self._content_in_parts = self._shows([QUESTION, ANSWER], "Zquestion", "Zanswer")
        self.has_calls = self._learn_calls()
        self.has_reasoning = any(self._shows([QUESTION, turn | REASONING], "Zreasoning") for turn in (ANSWER, CALL))
        self._has_tools = self._shows([QUESTION, ANSWER], "Ztool")
        self._has_parallel_calls = self._shows([QUESTION, CALL | {"tool_calls": _TWO_CALLS}], FUNCTION, "Zsecond")
        self._has_text_with_reasoning = bool(self.sample([QUESTION, CALL | REASONING | {"content": "Zanswer"}]))
        # DeepSeek R1's knows reasoning only as a <think> block at the start of the text. Many know none at all.
        self._reasoning_in_content = not self.has_reasoning and not re.search("reasoning_content|_thinking", source)

    def text(self, messages: list[ChatMessage], tools: list[Any] | None, *, prompt: bool = False) -> str:
        """`prompt` adds the generation prompt."""
        return self.texts([messages], tools, prompt=prompt)[0]

    def texts(
        self, conversations: list[list[ChatMessage]], tools: list[Any] | None, *, prompt: bool = False
    ) -> list[str]:
        if self._add_call_ids:
            conversations = [_with_call_ids(messages) for messages in conversations]
        try:
            return self.tokenizer.apply_chat_template(
                [[self._spelled(message) for message in messages] for messages in conversations],
                tools=tools,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise PackingError(f"the chat template refuses it ({brief(error)})") from error

    def sample(self, messages: list[ChatMessage], *, prompt: bool = False) -> str:
        """The text of a tiny conversation, or "" if the template refuses it."""
        for tools, before in product((self._sample_tools, None), ([], [SYSTEM])):  # some insist on a system prompt
            try:
                return self.text([*before, *messages], tools, prompt=prompt)
            except PackingError:
                continue
        return ""

    def adapted(
        self, messages: list[ChatMessage], tools: list[Any] | None, on_note: OnNote
    ) -> tuple[list[ChatMessage], list[Any] | None]:
        """The conversation, with whatever the template would drop or refuse moved to where it has a place."""
        if self._reasoning_in_content and any(map(reasoning_of, messages)):
            if "think>" not in self.source:
                on_note(_AS_THINK_BLOCK)
            messages = [_reasoning_into_content(message) for message in messages]
        callers = [message for message in messages if message.get("tool_calls")]
        if callers and not self.has_calls:
            on_note(Note(_AS_JSON.format("tool calls", "assistant")))
            messages = [_calls_into_content(message) for message in messages]
        elif callers:
            if any(each["content"] and reasoning_of(each) for each in callers) and not self._has_text_with_reasoning:
                on_note(_AS_REASONING)
                messages = [_content_into_reasoning(message) for message in messages]
            if any(len(each["tool_calls"]) > 1 for each in callers) and not self._has_parallel_calls:
                on_note(_ONE_CALL)
                messages = _one_call_a_turn(messages)
        if tools and not self._has_tools:
            on_note(Note(_AS_JSON.format("tools", "system")))
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            return [{**messages[0], "content": _with_json(messages[0]["content"], tools)}, *messages[1:]], None
        return messages, tools

    @cached_property
    def rewrites_history(self) -> bool:
        """Whether a turn can look different once others follow it."""
        inline = {"content": "<think>\nZreasoning\n</think>\n\nZanswer"}
        beginnings = [[QUESTION, ANSWER | extra] for extra in ({}, REASONING, inline)]
        pairs = [(turns, [*turns, QUESTION, ANSWER]) for turns in beginnings]
        if self.has_calls:
            pairs.append(([QUESTION, CALL | REASONING], [QUESTION, CALL | REASONING, RESULT, ANSWER, QUESTION, ANSWER]))
        return not all(self.sample(longer).startswith(self.sample(shorter)) for shorter, longer in pairs)

    def _learn_calls(self) -> bool:
        """Find the way of writing a tool call that this template renders, if there is one."""
        as_python = str({"a": ARGUMENT})  # what a template writes if it takes the object for JSON text
        for self._arguments_as_text in (False, True):
            text = self.sample([QUESTION, CALL])
            if FUNCTION in text and ARGUMENT in text and as_python not in text:
                # Ids let a template match results to calls. Made-up ones are written out only if it insists.
                without_ids = [QUESTION, CALL | {"tool_calls": [_BARE_CALL]}, {"role": "tool", "content": "Zresult"}]
                shows_ids = CALL_ID in self.sample([QUESTION, CALL, RESULT])
                self._add_call_ids = not shows_ids or not self.sample(without_ids)
                return True
        self._arguments_as_text = False
        return False

    def _shows(self, messages: list[ChatMessage], *words: str) -> bool:
        text = self.sample(messages)
        return all(word in text for word in words)

    def _spelled(self, message: ChatMessage) -> ChatMessage:
        """The same message, in the types and under the names that this template reads."""
        if reasoning := reasoning_of(message):
            message = message | dict.fromkeys(REASONING_KEYS, reasoning)
        if self._content_in_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._arguments_as_text and "tool_calls" in message:
            message = message | {"tool_calls": [_arguments_into_text(call) for call in message["tool_calls"]]}
        return message


def without_reasoning(message: ChatMessage) -> ChatMessage:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def _arguments_into_text(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}


def _reasoning_into_content(message: ChatMessage) -> ChatMessage:
    if not (reasoning := reasoning_of(message)):
        return message
    return without_reasoning(message) | {"content": f"<think>\n{reasoning.strip()}\n</think>\n\n{message['content']}"}


def _content_into_reasoning(message: ChatMessage) -> ChatMessage:
    if not (message.get("tool_calls") and message["content"] and reasoning_of(message)):
        return message
    joined = f"{reasoning_of(message)}\n\n{message['content']}"
    return without_reasoning(message) | {"content": "", "reasoning_content": joined}


def _calls_into_content(message: ChatMessage) -> ChatMessage:
    calls = [call["function"] for call in message.get("tool_calls", [])]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _with_json(message["content"], calls)}


def _with_json(content: str, items: list[Any]) -> str:
    lines = [json.dumps(item, ensure_ascii=False, default=str) for item in items]
    return "\n".join([content, *lines] if content else lines)


def _one_call_a_turn(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Each call becomes a turn, followed by its own result where the results can be told apart."""
    result: list[ChatMessage] = []
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            result.append(message)
            continue
        answers = messages[at : at + len(calls)]
        if [each["role"] for each in answers] != ["tool"] * len(calls):
            answers = []
        at += len(answers)
        by_id = {each.get("tool_call_id"): each for each in answers}
        if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
            answers = [by_id[call.get("id")] for call in calls]
        for index, call in enumerate(calls):
            turn = message if index == 0 else without_reasoning(message) | {"content": ""}
            result += [turn | {"tool_calls": [call]}, *answers[index : index + 1]]
    return result


def _with_call_ids(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Give ids to calls that have none, and to their results. Mistral's templates want nine characters."""
    result: list[ChatMessage] = []
    unanswered: list[str] = []
    for position, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": f"{position:06}{index:03}"} | call for index, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": calls}
            unanswered = [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0)} | message
        result.append(message)
    return result
