"""A conversation -> the texts to train on, with the characters that carry loss, and notes on what was lost."""

import inspect
import json
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from ..core.errors import PackingError, Remedy, brief
from .columns import is_blank, is_metadata
from .controls import GUARD
from .messages import REASONING_KEYS, Message, is_trained
from .notes import Note, OnNote
from .spans import Draft, Found, Mark, Span, SpanFinder
from .templates import Template

_DETAILS = ("train_detail", "training_detail")  # Axolotl's marks on ranges of a turn's characters
_KNOWN_KEYS = {*_DETAILS, "role", "content", "weight", "tool_calls", "tool_call_id", *REASONING_KEYS}
_HISTORY_REWRITTEN = Note(
    "The chat template drops a part of earlier assistant turns, such as their reasoning, so it is not trained on",
    remedies=(Remedy("per_turn", True, "To train on each turn as the model generates it"),),
)
_REASONING_DROPPED = Note(
    "The chat template leaves out the reasoning of an assistant turn",
    "Use a model whose template keeps reasoning.",
    (Remedy("chat_template_kwargs", {"enable_thinking": True}, "If this one has a switch for it"),),
)
_TEXT_DROPPED = Note("The chat template leaves out a part of a turn, such as the text beside a tool call")
_OTHER_PROMPT = Note(
    "The chat template's generation prompt is not how it begins the turn, so the turn is not quite as at inference",
    remedies=(Remedy("chat_template_kwargs", when="If the template has a switch such as enable_thinking"),),
)


class ChatRenderer:
    def __init__(self, tokenizer: Any, source: str | None, variables: Mapping[str, Any], per_turn: bool | None) -> None:
        if not isinstance(variables, Mapping):
            raise PackingError(f"chat_template_kwargs must be a dict, not {variables!r:.60}.")
        self._tokenizer, self._source, self._variables, self._per_turn = tokenizer, source, variables, per_turn
        self._prepared = lru_cache(32)(self._prepare)

    def render(self, example: Mapping[str, Any], on_note: OnNote) -> list[Draft]:
        """One text, or as many as it takes to train on each turn as it is generated."""
        variables = {**self._variables, **example.get("chat_template_kwargs", {})}
        template, finder = self._prepared(json.dumps(variables, default=str), bool(example.get("tools")))
        for name in variables:
            if name not in template.source:
                on_note(Note(f"The chat template does not use {name!r:.60} of chat_template_kwargs"))
        messages, tools = template.adapted(example["messages"], example.get("tools"), on_note)
        found = finder.find(messages, tools)
        for mark in found.dropped:
            if mark.message not in found.shown and _loss(mark, message := messages[mark.message]) is _TEXT_DROPPED:
                cause = f"the chat template leaves out message {mark.message + 1} ({message['role']})"
                raise PackingError(f"{cause}. Use a template that knows this role, or merge it into another turn")
        _note_unused_keys(template, found.text, messages, tools, on_note)
        per_turn = self._per_turn
        if per_turn is None and variables.get("enable_thinking") is not False:
            on_note = partial(_refusing_lost_reasoning, on_note)
        if per_turn is None:
            lost = (mark for mark in found.dropped if _loss(mark, messages[mark.message]))
            per_turn = any(_per_turn_restores(template, mark, messages) for mark in lost)
        if per_turn and found.spans and (template.rewrites_history or found.dropped):
            return [self._draft(*each) for each in _by_turn(template, finder, messages, tools, on_note)]
        for mark in found.dropped:
            if loss := _loss(mark, messages[mark.message]):
                on_note(_HISTORY_REWRITTEN if _per_turn_restores(template, mark, messages) else loss)
        return [self._draft(found.text, _trained_parts(found, messages), is_trained(messages[-1]))]

    def _draft(self, text: str, spans: list[Span], ends_with_an_answer: bool = True) -> Draft:
        """The last answer is trained to end with an EOS: the template's own, if it writes one."""
        eos, needs_eos = self._tokenizer.eos_token, bool(spans) and ends_with_an_answer
        if needs_eos and (at := text.find(eos, spans[-1][0])) >= 0:
            is_trained_already = at + len(eos) <= spans[-1][1]
            spans, needs_eos = spans if is_trained_already else [*spans, (at, at + len(eos))], False
        return Draft(text, spans, templated=True, needs_eos=needs_eos)

    def _prepare(self, variables_json: str, with_tools: bool) -> tuple[Template, SpanFinder]:
        if not (self._source or self._tokenizer.chat_template):
            raise PackingError(
                "it is a conversation, but the tokenizer has no chat template. Use the tokenizer of an instruct model",
                Remedy("chat_template", when="To use a template of your own"),
            )
        variables = json.loads(variables_json)
        # A record must not be able to bring its own template, or to change what is returned.
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        for name in variables.keys() & reserved - {"documents"}:
            raise PackingError(f"chat_template_kwargs cannot set {name!r}; it takes only a template's own variables")
        try:  # a tokenizer may have several templates, and one of them for tools
            source = self._tokenizer.get_chat_template(self._source, [] if with_tools else None)
        except ValueError as error:
            raise PackingError(f"the tokenizer has no default chat template ({brief(error)})") from error
        template = Template(self._tokenizer, source, variables, with_tools)
        return template, SpanFinder(template)


def _refusing_lost_reasoning(on_note: OnNote, note: Note) -> None:
    if note is _REASONING_DROPPED:
        cause = "the chat template leaves out the reasoning of an assistant turn. Use a model whose template keeps it"
        raise PackingError(cause, *note.remedies, Remedy("per_turn", False, "To train without the reasoning"))
    on_note(note)


def _trained_parts(found: Found, messages: list[Message], only: int | None = None) -> list[Span]:
    """The spans of all messages or of one, without the ranges that are marked as not to be trained on."""
    spans = []
    for owner, (start, end) in (each for each in found.spans if only in (None, each[0])):
        content, details = messages[owner]["content"], [d for key in _DETAILS for d in messages[owner].get(key, [])]
        at = found.text.find(content.strip(), start, end) if details else 0
        try:
            skipped = sorted((each["begin_offset"], each["end_offset"] + 1) for each in details if not each["train"])
        except (KeyError, TypeError):
            at = -1
        if at < 0 or (details and GUARD in content):
            raise PackingError(f"the ranges of message {owner + 1}'s train_detail cannot be applied. Use 'segments'")
        at -= len(content) - len(content.lstrip())
        edges = [start, *(min(max(at + edge, start), end) for pair in skipped for edge in pair), end]
        spans += [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b or not skipped]
    return spans


def _is_think_block(mark: Mark, message: Message) -> bool:
    return mark.kind in ("start", "end") and "</think>" in message["content"]


def _loss(mark: Mark, message: Message) -> Note | None:
    """What to say of a dropped piece. A turn without loss is meant to lose its reasoning."""
    if mark.kind == "reasoning" or _is_think_block(mark, message):
        return _REASONING_DROPPED if is_trained(message) else None
    return _TEXT_DROPPED if mark.kind == "call" or message["content"].strip() else None


def _can_write_back(mark: Mark, message: Message) -> bool:
    """Whether `_with_whole_content` brings this dropped piece back."""
    return _is_think_block(mark, message) and not message.get("tool_calls")


def _per_turn_restores(template: Template, mark: Mark, messages: list[Message]) -> bool:
    message = messages[mark.message]
    if not is_trained(message) or (mark.kind == "reasoning" and not template.has_reasoning):
        return False
    return _can_write_back(mark, message) or (template.rewrites_history and mark.message < len(messages) - 1)


def _note_unused_keys(
    template: Template, text: str, messages: list[Message], tools: list[Any] | None, on_note: OnNote
) -> None:
    """Name each further key of a message, such as `images`, that makes no difference to the text."""
    keys = {
        key: None
        for message in messages
        for key, value in message.items()
        if key not in _KNOWN_KEYS and not is_blank(value)
        # A speaker's name is part of the conversation. A tool's name only repeats that of its call.
        if (message["role"] != "tool" if key == "name" else not is_metadata(key, value))
    }
    for key in list(keys)[:10]:
        without = [{name: value for name, value in message.items() if name != key} for message in messages]
        try:
            is_used = key in template.source and template.text(without, tools) != text
        except PackingError:
            is_used = True
        if not is_used:
            on_note(Note(f"The chat template does not use a message's {key!r:.60}"))


def _by_turn(
    template: Template, finder: SpanFinder, messages: list[Message], tools: list[Any] | None, on_note: OnNote
) -> list[tuple[str, list[Span]]]:
    """Render the conversation up to each trained turn. A text that the next one merely continues is merged into it."""
    results, trained_so_far = list[tuple[str, list[Span]]](), ""
    for index, message in enumerate(messages):
        if not is_trained(message):
            continue
        found = finder.find(messages[: index + 1], tools)
        text, spans = found.text, _trained_parts(found, messages, index)
        dropped = [mark for mark in found.dropped if mark.message == index]
        prompt = template.text(messages[:index], tools, prompt=True) if index else ""
        if spans and any(_can_write_back(mark, message) for mark in dropped):
            text, spans = _with_whole_content(prompt, message["content"], text, spans[-1])
            dropped = [mark for mark in dropped if not _can_write_back(mark, message)]
        for mark in dropped:
            if loss := _loss(mark, message):
                on_note(loss)
        if not spans:
            continue
        if not text.startswith(prompt):
            on_note(_OTHER_PROMPT)
        if results and text.startswith(trained_so_far):
            spans = results.pop()[1] + spans
        results.append((text, spans))
        trained_so_far = text[: spans[-1][1]]
    return results


def _with_whole_content(prompt: str, content: str, text: str, span: Span) -> tuple[str, list[Span]]:
    """Some templates cut the <think> block even from the last turn. The model does generate it, so write it back."""
    answer = content.rpartition("</think>")[2].strip()
    answer_at = text.rfind(answer, *span) if answer else -1
    closing = text[answer_at + len(answer) :] if answer_at >= 0 else text[span[0] :]
    if prompt.rstrip().endswith("<think>"):
        content = content.removeprefix("<think>").lstrip("\n")
    whole = prompt + content.rstrip() + closing
    return whole, [(len(prompt), len(whole) - len(text[span[1] :]))]
