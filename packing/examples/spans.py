"""Finding the characters of a rendered conversation that the assistant generates.

The conversation is rendered a second time with a numbered mark inside each piece of text. That shows where every
piece went, or that the template dropped it. Between the pieces lies the template's own text. There a turn starts
after the generation prompt and ends with the template's stop tag, and both are learnt from tiny conversations.

So two renderings serve any number of turns, and the template needs no `{% generation %}` marks. It may also
rewrite earlier turns, or put a tool's result inside the assistant's turn, as Gemma 4's does.
"""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from .messages import Message, is_trained, reasoning_of
from .templates import ANSWER, ARGUMENT, CALL, CALL_ID, FUNCTION, QUESTION, RESULT, SYSTEM, Template, without_reasoning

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


class Found(NamedTuple):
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

    def find(self, messages: list[Message], tools: list[Any] | None) -> Found:
        marks = [mark for index, message in enumerate(messages) for mark in _marks_for(index, message)]
        text, places = self._text_and_places(messages, tools, marks)
        found = Found(text, [], [mark for mark in marks if mark not in places], {mark.message for mark in places})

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
        self, messages: list[Message], tools: list[Any] | None, marks: list[Mark], stem: str = "Zmark"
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


def _marks_for(index: int, message: Message) -> list[Mark]:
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


def _marked(messages: list[Message], marks: list[Mark], stem: str) -> list[Message]:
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
