"""A conversation -> the texts to train on, with the characters that carry loss, and notes on what was lost."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from ..core.errors import Note, OnNote, PackingError, Remedy, brief
from .columns import is_blank, is_metadata
from .messages import REASONING_KEYS, ChatMessage, is_trained, reasoning_of
from .templates import ANSWER, ARGUMENT, CALL, CALL_ID, FUNCTION, QUESTION, RESULT, SYSTEM, Template, without_reasoning

GUARD = "\ufdd0"  # see `tokenizing.ControlTokens`; Unicode keeps this character for the internal use of programs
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
            message = messages[mark.message]
            if mark.message not in found.shown and _note_on_dropped(mark, message) is _TEXT_DROPPED:
                cause = f"the chat template leaves out message {mark.message + 1} ({message['role']})"
                raise PackingError(f"{cause}. Use a template that knows this role, or merge it into another turn")
        _note_unused_keys(template, found.text, messages, tools, on_note)
        per_turn = self._per_turn
        if per_turn is None and variables.get("enable_thinking") is not False:
            on_note = partial(_refusing_lost_reasoning, on_note)
        if per_turn is None:
            lost = (mark for mark in found.dropped if _note_on_dropped(mark, messages[mark.message]))
            per_turn = any(_per_turn_restores(template, mark, messages) for mark in lost)
        if per_turn and found.spans and (template.rewrites_history or found.dropped):
            return [self._draft(*each) for each in _by_turn(template, finder, messages, tools, on_note)]
        for mark in found.dropped:
            if loss := _note_on_dropped(mark, messages[mark.message]):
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


def _trained_parts(found: RenderedSpans, messages: list[ChatMessage], only: int | None = None) -> list[Span]:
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


def _is_think_block(mark: Mark, message: ChatMessage) -> bool:
    return mark.kind in ("start", "end") and "</think>" in message["content"]


def _note_on_dropped(mark: Mark, message: ChatMessage) -> Note | None:
    """What to say of a dropped piece. A turn without loss is meant to lose its reasoning."""
    if mark.kind == "reasoning" or _is_think_block(mark, message):
        return _REASONING_DROPPED if is_trained(message) else None
    return _TEXT_DROPPED if mark.kind == "call" or message["content"].strip() else None


def _can_write_back(mark: Mark, message: ChatMessage) -> bool:
    """Whether `_with_whole_content` brings this dropped piece back."""
    return _is_think_block(mark, message) and not message.get("tool_calls")


def _per_turn_restores(template: Template, mark: Mark, messages: list[ChatMessage]) -> bool:
    message = messages[mark.message]
    if not is_trained(message) or (mark.kind == "reasoning" and not template.has_reasoning):
        return False
    return _can_write_back(mark, message) or (template.rewrites_history and mark.message < len(messages) - 1)


def _note_unused_keys(
    template: Template, text: str, messages: list[ChatMessage], tools: list[Any] | None, on_note: OnNote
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
    template: Template, finder: SpanFinder, messages: list[ChatMessage], tools: list[Any] | None, on_note: OnNote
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
            if loss := _note_on_dropped(mark, message):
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


# Finding the characters that the assistant generates. The conversation is rendered a second time with a numbered mark
# inside each piece of text, which shows where every piece went, or that the template dropped it. Between the pieces, a
# turn starts after the generation prompt and ends with the stop tag. Both are learnt from tiny conversations. So the
# template needs no `{% generation %}` marks, and may rewrite earlier turns.


Span = tuple[int, int]

_TAG = r"<[^<>\n]{1,40}>|\[/?[A-Z_]{2,40}\]"
# Templates trim a text, and look for tags such as <think> at its ends. So marks go inside of both.
_LEADING = re.compile(r"(?:\s|<[^<>\n]{1,40}>)*+")
_TRAILING_REVERSED = re.compile(r"(?:\s|>[^<>\n]{1,40}<)*+")
_ENDING_WITH = {
    "system": [SYSTEM],
    "user": [QUESTION],
    "tool": [QUESTION, CALL, RESULT],
    "assistant": [QUESTION, ANSWER],
}


@dataclass(slots=True)
class Draft:
    """One text to train on, before the tokenizer has seen it."""

    text: str
    spans: list[Span] | None = None  # the characters that carry loss; None for all
    templated: bool = False  # the text has its special tokens already
    needs_eos: bool = True


class Mark(NamedTuple):
    message: int
    kind: str  # "start" or "end" of the content, "reasoning", or "call"
    call: int = 0  # which of the message's calls
    outside: str = ""  # the spaces and tags of the content that lie before a start, or after an end


class RenderedSpans(NamedTuple):
    text: str
    spans: list[tuple[int, Span]]  # a message's index, and characters that carry loss
    dropped: list[Mark]  # the pieces that are not in the text
    shown: set[int]  # the messages of which some piece is in the text


class SpanFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        added = getattr(template.tokenizer, "added_tokens_decoder", {}).values()
        special = {str(token) for token in added if token.special} | set(template.tokenizer.all_special_tokens)
        odd = [token for token in special if token.strip() and not re.fullmatch(_TAG, token)]
        self._tag = re.compile("|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), _TAG]))
        self._openings = cache(self._learn_openings)
        self._stop = cache(self._learn_stop)

    def find(self, messages: list[ChatMessage], tools: list[Any] | None) -> RenderedSpans:
        marks = [mark for index, message in enumerate(messages) for mark in _marks_for(index, message)]
        text, places = self._text_and_places(messages, tools, marks)
        found = RenderedSpans(
            text, [], [mark for mark in marks if mark not in places], {mark.message for mark in places}
        )

        # A block is a run of marks from one message. A message has two if the template puts another inside it.
        in_order = sorted(places, key=places.__getitem__)
        blocks = [list(block) for _, block in groupby(in_order, lambda mark: mark.message)]
        after, role_before = 0, None  # where the block before this one ends, and whose it is
        for block, following in zip(blocks, [*blocks[1:], None], strict=False):
            first, last, message = block[0], block[-1], messages[block[0].message]
            end = places[last]
            if last.kind == "end":
                end += len(commonprefix([found.text[end : end + len(last.outside)], last.outside]))
            if message["role"] == "assistant":
                limit = places[following[0]] if following else len(found.text)
                next_role = messages[following[0].message]["role"] if following else None
                end = self._end(found.text, end, limit, last.kind == "call", next_role)
                if is_trained(message):
                    start = self._start(found.text, after, places[first], first, role_before)
                    found.spans.append((first.message, (start, end)))
            after, role_before = end, message["role"]
        return found

    def _text_and_places(
        self, messages: list[ChatMessage], tools: list[Any] | None, marks: list[Mark], stem: str = "Zmark"
    ) -> tuple[str, dict[Mark, int]]:
        """The plain text, and where each mark would stand in it. One that the template drops has no place."""
        text, marked = self._template.texts([messages, _marked(messages, marks, stem)], tools)
        if stem in text:
            longest = max(re.findall(f"{stem}x*", text), key=len)
            return self._text_and_places(messages, tools, marks, longest + "x")
        parts = re.split(rf"{stem}(\d+)Z", marked, flags=re.IGNORECASE)
        places: dict[Mark, int] = {}
        if "".join(parts[::2]) == text:
            at = 0
            for before, number in zip(parts[::2], parts[1::2], strict=False):
                at += len(before)
                places.setdefault(marks[int(number)], at)  # a tool's result may repeat the name of its call
            return text, places
        # Some mark changed what the template does, as by filling an empty text. Take one at a time, which is slower.
        for mark in marks:
            marked = self._template.text(_marked(messages, [mark], stem), tools)
            if stem in marked:
                places[mark] = len(commonprefix([text, marked]))
        return text, places

    def _start(self, text: str, after: int, first_place: int, first: Mark, role_before: str | None) -> int:
        openings = self._openings(role_before) if role_before else []
        for opening in openings:
            if match := _pattern(opening).search(text, after, first_place):
                return match.end()
        if openings and first.kind == "call":  # a call has no mark at its start, so take what is there of the prompt
            return after + len(self._common_start(openings[0], text[after:first_place]))
        own = first.outside if text.endswith(first.outside, 0, first_place) else ""
        return first_place - len(own)

    def _end(self, text: str, last_place: int, limit: int, is_call: bool, next_role: str | None) -> int:
        for stop in (self._stop(is_call, next_role), self._stop(is_call, None)):
            # A call that ends in no tag ends in some bracket, which its arguments may hold as well.
            search = text.rfind if is_call and not self._tag.fullmatch(stop) else text.find
            if stop and (at := search(stop, last_place, limit)) >= 0:
                return at + len(stop)
        if is_call and next_role is None:
            return limit
        tag = self._tag.match(text, last_place, limit)
        return tag.end() if tag else last_place

    def _learn_openings(self, role_before: str) -> list[str]:
        """What may stand between a message of this role and the first character that the assistant generates.

        The first choice is the whole generation prompt. That may go on into the turn, as with "<think>", and a
        turn in the history may lack that part. So the second choice is the prompt without it.
        """
        before = _ENDING_WITH[role_before]
        word = before[-1]["content"]
        prompt = self._template.sample(before, prompt=True)
        if word not in prompt:
            return self._openings("user") if role_before != "user" else []
        whole = prompt.partition(word)[2]
        in_history = self._template.sample([*before, ANSWER, QUESTION, ANSWER]).partition(word)[2]
        openings = [whole, self._common_start(whole, in_history)] if in_history else [whole]
        if role_before == "assistant":  # its own stop has been passed already
            stop = self._stop(False, "assistant")
            openings = [opening.partition(stop)[2] if stop else opening for opening in openings]
        return openings

    def _learn_stop(self, is_call: bool, next_role: str | None) -> str:
        """The tag that ends a turn when a message of `next_role` follows, or the conversation ends. May be ""."""
        turn, word = (CALL, ARGUMENT) if is_call else (ANSWER, "Zanswer")
        as_last = self._template.sample([QUESTION, turn]).partition(word)[2]
        prompt = self._template.sample([QUESTION], prompt=True).partition("Zquestion")[2]
        tags = self._tag.findall(prompt)
        if len(tags) > 1 and self._template.sample([QUESTION, ANSWER]).endswith(prompt):
            as_last = as_last.removesuffix(prompt.partition(tags[0])[2])  # this template always adds the prompt
        if next_role is None:
            return self._stop_in(as_last, is_call)
        following = _ENDING_WITH[next_role][-1]
        between = self._template.sample([QUESTION, turn, following]).partition(word)[2]
        between = between.partition(following["content"])[0]
        closing = self._common_start(as_last, between)  # the turn ends so whether or not another follows
        stop = self._stop_in(closing, is_call)
        if stop and self._stop(False, None):
            return stop
        # Either earlier turns have a stop of their own, or, as with GLM, the next role's tag is what ends a turn.
        next_tag = self._tag.match(between[len(closing) :].lstrip())
        return next_tag[0] if next_tag else stop

    def _stop_in(self, closing: str, is_call: bool) -> str:
        """Its last tag. With no tag, all of it, or for a call its last character."""
        if tags := self._tag.findall(closing):
            return tags[-1]
        return closing.strip()[-1:] if is_call else closing.strip()

    def _common_start(self, one: str, other: str) -> str:
        """What both texts begin with, not ending inside a tag."""
        length = len(commonprefix([one, other]))
        for text in (one, other):
            length = next((tag.start() for tag in self._tag.finditer(text) if tag.start() < length < tag.end()), length)
        return one[:length]


@lru_cache(256)
def _pattern(opening: str) -> re.Pattern[str]:
    """An opening may repeat the name or the id of the call before it, which may then be any."""
    return re.compile(re.sub(f"{CALL_ID}|{FUNCTION}", ".*?", re.escape(opening)))


def _marks_for(index: int, message: ChatMessage) -> list[Mark]:
    """In the order in which they would be generated."""
    marks = [Mark(index, "reasoning")] if reasoning_of(message).strip() else []
    content, calls = message["content"], message.get("tool_calls", [])
    # Templates ask whether these are empty, and neither needs a mark to be found.
    may_be_empty = calls or (index == 0 and message["role"] == "system")
    if content.strip() or not may_be_empty:
        leading = _match(_LEADING, content)
        trailing = _match(_TRAILING_REVERSED, content[len(leading) :][::-1])[::-1]
        marks += [Mark(index, "start", outside=leading), Mark(index, "end", outside=trailing)]
    return marks + [Mark(index, "call", number) for number in range(len(calls))]


def _match(pattern: re.Pattern[str], text: str) -> str:
    return found[0] if (found := pattern.match(text)) else ""


def _marked(messages: list[ChatMessage], marks: list[Mark], stem: str) -> list[ChatMessage]:
    result = list(messages)
    for number, mark in enumerate(marks):
        label, message = f"{stem}{number}Z", result[mark.message]
        if mark.kind == "call":
            calls = list(message["tool_calls"])
            function = calls[mark.call]["function"]
            calls[mark.call] = calls[mark.call] | {"function": function | {"name": function["name"] + label}}
            message = message | {"tool_calls": calls}
        elif mark.kind == "reasoning":
            reasoning = reasoning_of(message)
            at = len(_match(_LEADING, reasoning))
            message = without_reasoning(message) | {"reasoning_content": reasoning[:at] + label + reasoning[at:]}
        else:
            content = message["content"]
            at = len(mark.outside) if mark.kind == "start" else len(content) - len(mark.outside)
            message = message | {"content": content[:at] + label + content[at:]}
        result[mark.message] = message
    return result
