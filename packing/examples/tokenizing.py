"""Examples -> token ids and labels."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from os.path import commonprefix
from typing import Any

from tokenizers import Tokenizer

from ..core.errors import Note, Notes, OnNote, PackingError, Remedy, errors_at, require_choice, warn
from ..core.labels import PER_TOKEN, Feature
from ..core.segments import IGNORE
from .binary import LARGEST_EXAMPLE
from .chat import GUARD, ChatRenderer, Draft
from .columns import ANY_PAIR, is_missing, tidy, without_nulls
from .formats import ReadOptions
from .messages import as_context, is_trained, reasoning_of
from .reading import Inventory
from .recognising import SourcedExample

ANSWERS = ("chosen", "rejected", "both")
CONTROL_TOKENS = ("text", "tokens")
BATCH = 512  # examples handed to the tokenizer at once
Encoded = tuple[list[int], Any]  # the ids, and the `Encoding` of a fast tokenizer or else None

_LEFT_OUT = Note(
    "A rejected or badly labelled answer was left out",
    remedies=(Remedy("answers", "both", "To train on these too"), Remedy("answers", "chosen", "To silence this")),
)
_GLUED = Note(
    "The prompt runs into the completion, so that a word or a token spans both",
    "End the prompt with a space or a line break.",
    (Remedy("columns", ANY_PAIR, "To read a question and its answer"), Remedy("chat", True, "To make them two turns")),
)
_NOT_CHAT = Note("Tools and chat_template_kwargs are not used without a chat template", "", (Remedy("chat", True),))
_KEPT_AS_TEXT = Note(
    "Control tokens that are typed in a conversation were encoded as ordinary text",
    remedies=(Remedy("control_tokens", "tokens", "If they are meant as tokens"),),
    unit="token",
)
_KEPT_AS_TOKENS = Note(
    "The text holds control tokens, which were encoded as such",
    remedies=(Remedy("control_tokens", "text", "To encode them as ordinary text"),),
    unit="token",
)
_DROPPED = Note("The tokenizer has no token for some characters, and drops them", unit="character")
_EMPTY = Note("An answer is empty, so the model learns to say nothing", unit="answer")
_NO_TARGET = Note("There is no token to train on")


def tokenize(
    examples: Iterable[Any],
    tokenizer: Any,
    *,
    chat: bool | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    per_turn: bool | None = None,
    answers: str | None = None,
    keep: Sequence[str] = (),
    control_tokens: str | None = None,
) -> list[Feature]:
    """Give each example its `input_ids` and unshifted `labels`, where -100 means no loss.

    The loss is on all of a text, on a completion, or on the assistant's turns. The targets end with an
    EOS, and there is at most one BOS. Nothing is truncated, and tokenised examples are left as they are.

    Args:
        examples: from `read_examples`, or strings and dicts in any format that it recognises.
        chat: put prompt/completion pairs through the chat template, as a user and an assistant turn. Beside
            conversations it must be given, as they would otherwise be in two formats.
        chat_template: a Jinja template to use in place of the tokenizer's.
        chat_template_kwargs: variables for the template, such as `enable_thinking`. An example's own come first.
        per_turn: where the template rewrites earlier turns, as by dropping their reasoning, make an example for
            each such turn, in the form that the model sees when it generates that turn. By default that is done
            for a conversation whose reasoning would otherwise be lost.
        answers: for preference pairs and labelled answers: "chosen", "rejected" or "both". By default the chosen
            ones, with a warning. "both" adds a column `chosen`, which is false for a rejected answer.
        keep: columns of the source, such as "id", to copy into each result.
        control_tokens: how to encode one that is typed in the data, such as <|im_end|>: as "text", or as "tokens".
            By default as text in a conversation and as tokens elsewhere, with a warning.
    """
    options = (chat, chat_template, chat_template_kwargs, per_turn, answers, keep, control_tokens)
    return [feature for _, feature in Tokenizing(tokenizer, *options).numbered(examples, warn)]


@dataclass
class Tokenizing:
    """`tokenize` as a stream, for callers that show progress or collect the notes. The options are the same."""

    tokenizer: Any  # may be None if every example is tokenised already
    chat: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    per_turn: bool | None = None
    answers: str | None = None
    keep: Sequence[str] = ()
    control_tokens: str | None = None

    def __post_init__(self) -> None:
        tokenizer, answers, keep = self.tokenizer, self.answers, self.keep
        for name, choices in {"answers": ANSWERS, "control_tokens": CONTROL_TOKENS}.items():
            if getattr(self, name) is not None:
                require_choice(f"value for {name}", getattr(self, name), choices)
        self.keep = [keep] if isinstance(keep, str) else list(keep)
        for name in self.keep:
            if name in (*PER_TOKEN, "seq_lengths") or (name == "chosen" and answers == "both"):
                raise PackingError(f"The column {name!r} cannot be kept, as packing makes one of that name.")
        if tokenizer is None:
            return
        if getattr(tokenizer, "eos_token_id", None) is None:
            remedies = Remedy("tokenizer.eos_token"), Remedy("tokenizer", when="To use another tokenizer")
            raise PackingError("The tokenizer has no EOS token to end examples with.", *remedies)
        self._renderer = ChatRenderer(tokenizer, self.chat_template, self.chat_template_kwargs or {}, self.per_turn)
        self._controls = ControlTokens(tokenizer, str(self.chat_template or tokenizer.chat_template))
        plain, marked = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._bos_ids = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
        self._eos_ids = [tokenizer.eos_token_id]

    def numbered(self, examples: Iterable[Any], on_note: Callable[[str], None]) -> Iterator[tuple[int, Feature]]:
        """Each result with the number of its example, from 1. An example can give several results, or none."""
        if isinstance(examples, str | Mapping):
            raise PackingError("tokenize takes a list of examples. Put a single one in a list.")
        inventory, notes = Inventory(ReadOptions(keep=self.keep)), Notes()
        if hasattr(examples, "with_format"):  # a dataset
            examples = map(without_nulls, examples.with_format(None))
        if isinstance(examples, Sequence):
            Inventory(inventory.options).require_kept((f"Example {n}", each) for n, each in enumerate(examples, 1))
        found = (
            (n, each) for n, record in enumerate(examples, 1) for each in inventory.examples(f"Example {n}", record)
        )
        while some := list(islice(found, BATCH)):
            for index, feature in self.features([example for _, example in some], notes):
                yield some[index][0], feature
            self.require_one_format(inventory)
        inventory.require_kept()
        inventory.left_out.require_none_is_an_input()
        for sentence in inventory.notes.sentences() + notes.sentences():
            on_note(sentence)

    def require_one_format(self, inventory: Inventory) -> None:
        if self.chat is None and len(inventory.formats) > 1:
            raise PackingError(
                f"{inventory.formats['turns']} is a conversation, which gets the chat template, and "
                f"{inventory.formats['text'].lower()} is a prompt in plain text, which does not",
                Remedy("chat", True, "To give all of them the template"),
                Remedy("chat", False, "To train on both formats"),
            )

    def features(self, examples: Sequence[SourcedExample], notes: Notes) -> Iterator[tuple[int, Feature]]:
        """Tokenise recognised examples. Each result comes with its example's index."""
        said: list[list[Note]] = [[] for _ in examples]
        drafts: list[tuple[int, Draft, dict[str, Any]]] = []
        for index, example in enumerate(examples):
            with errors_at(example.place):
                drafts += [(index, *each) for each in self._drafts(example, said[index].append)]
        texts = [draft.text for _, draft, columns in drafts if "input_ids" not in columns]
        encodings, dropped = iter(self._encode(texts)), self._controls.dropped("".join(texts)) if texts else set()
        for index, draft, feature in drafts:
            if "input_ids" not in feature:
                feature = self._labelled(draft, next(encodings), said[index].append) | feature
            said[index] += [_DROPPED] * sum(map(draft.text.count, dropped))
            labels = feature["labels"]
            if len(labels) < 2 or (labels[-1] == IGNORE and max(labels[1:]) == IGNORE):
                said[index].append(_NO_TARGET)
            yield index, feature
        for example, own in zip(examples, said, strict=True):
            if own:
                notes.add(own, example.place)

    def _drafts(self, example: SourcedExample, on_note: OnNote) -> Iterator[tuple[Draft, dict[str, Any]]]:
        """Each with the columns that its result has already: those to keep, and all if it came tokenised."""
        kept = {name: _column(example, name) for name in self.keep}
        for side, is_chosen in _sides(example, self._is_good(example)):
            if self.answers is None and not is_chosen:
                on_note(_LEFT_OUT)
            if self.answers != "both" and is_chosen == (self.answers == "rejected"):
                continue
            columns = {**kept, "chosen": is_chosen} if self.answers == "both" else kept
            if "input_ids" in side:
                yield Draft(""), {**side, **columns}
            else:
                yield from ((_checked(draft), columns) for draft in self._side_drafts(side, on_note))

    def _is_good(self, example: SourcedExample) -> bool:
        label = example.get("label", True)
        if isinstance(label, bool):
            return label
        if self.answers is None and "label" not in map(tidy, self.keep):
            raise PackingError(
                "its 'label' may mark a bad answer, which is left out, or may be a class",
                Remedy("answers", "chosen", "If it is such a mark"),
                Remedy("answers", "both", "If it is a class"),
            )
        return self.answers is None

    def _side_drafts(self, example: Mapping[str, Any], on_note: OnNote) -> list[Draft]:
        if self.tokenizer is None:
            raise PackingError(
                "it is not tokenised, and there is no tokenizer", Remedy("tokenizer", when="To name your model's")
            )
        if self.chat and "prompt" in example:
            question = {"role": "user", "content": example["prompt"].removesuffix("\n")}
            extras = {key: value for key, value in example.items() if key not in ("prompt", "completion")}
            example = {"messages": [question, {"role": "assistant", "content": example["completion"]}], **extras}
        example = self._guarded(example, on_note)
        answers = [each for each in example.get("messages", []) if is_trained(each) and not each.get("tool_calls")]
        for text in [example.get("completion", "-"), *(each["content"] + reasoning_of(each) for each in answers)]:
            if not text.strip():
                on_note(_EMPTY)
        if "text" in example:
            return [Draft(example["text"])]
        if "segments" in example:
            return [_segments_draft(example["segments"])]
        if "messages" in example:
            return self._renderer.render(example, on_note)
        if example.get("tools") and self.chat is None:
            remedies = Remedy("chat", True, "To use it"), Remedy("chat", False, "To train without the tools")
            raise PackingError("it has tools, which reach the model only through the chat template", *remedies)
        if example.get("tools") or example.get("chat_template_kwargs"):
            on_note(_NOT_CHAT)
        text = example["prompt"] + example["completion"]
        return [Draft(text, [(len(example["prompt"]), len(text))])]

    def _guarded(self, example: Mapping[str, Any], on_note: OnNote) -> Mapping[str, Any]:
        typed: list[str] = []
        guarded = self._controls.guarded(dict(example), typed)
        as_text = self.control_tokens == "text" or (self.control_tokens is None and "messages" in example)
        if typed and as_text and not hasattr(self.tokenizer, "backend_tokenizer"):
            raise PackingError(f"only a fast tokenizer can encode its {typed[0]} as text", *_KEPT_AS_TEXT.remedies)
        for _ in typed if self.control_tokens is None else ():
            on_note(_KEPT_AS_TEXT if as_text else _KEPT_AS_TOKENS)
        return guarded if as_text else example

    def _encode(self, texts: list[str]) -> list[Encoded]:
        """Without special tokens."""
        if not texts:
            return []
        batch = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )
        results = list(zip(batch["input_ids"], getattr(batch, "encodings", None) or [None] * len(texts), strict=True))
        for index, text in enumerate(texts):
            if results[index][1] is not None and (GUARD in text or "\\ufdd0" in text):
                encoding = self._controls.plain_tokenizer.encode(text, add_special_tokens=False)
                results[index] = encoding.ids, encoding
        return results

    def _labelled(self, draft: Draft, encoded: Encoded, on_note: OnNote) -> dict[str, Any]:
        ids, encoding = encoded
        labels = list(ids) if draft.spans is None else [IGNORE] * len(ids)
        for start, end in draft.spans or ():
            first, last, first_character = self._tokens_of(draft.text, ids, encoding, start, end)
            labels[first:last] = ids[first:last]
            if not draft.templated and _is_glued(draft.text, first_character, start):
                on_note(_GLUED)
        if not draft.templated and ids[: len(self._bos_ids)] != self._bos_ids:
            bos_labels = self._bos_ids if draft.spans is None else [IGNORE] * len(self._bos_ids)
            ids, labels = self._bos_ids + ids, bos_labels + labels
        if draft.needs_eos and labels[-1:] != self._eos_ids:
            ids, labels = ids + self._eos_ids, labels + self._eos_ids
        return {"input_ids": ids, "labels": labels}

    def _tokens_of(self, text: str, ids: list[int], encoding: Any, start: int, end: int) -> tuple[int, int, int]:
        """The range of the tokens that hold any of these characters, and the character where the first begins."""
        if encoding is None:  # a slow tokenizer
            (before, _), (through, _) = self._encode([text[:start], text[:end]])
            first = len(commonprefix([before, ids]))
            straddles = first < len(before) and not text[start - 1].isspace()
            return first, min(len(through), len(ids)), start - straddles

        def last_character(token: int) -> int:
            own_start, own_end = encoding.token_to_chars(token)
            return max(own_start, own_end - 1)

        # A search, because `encoding.offsets` would build the places of all the tokens, which is slow.
        first = bisect_left(range(len(ids)), start, key=last_character)
        if end == len(text):
            last = len(ids)
        else:
            last = bisect_left(range(len(ids)), end, lo=first, key=lambda token: encoding.token_to_chars(token)[0])
        return first, last, encoding.token_to_chars(first)[0] if first < last else start


def _sides(example: SourcedExample, is_good: bool) -> list[tuple[Mapping[str, Any], bool]]:
    """The example's answers, each as an example of its own, and whether it is a good one."""
    if "chosen" not in example:
        return [(example, is_good)]
    extras = {key: value for key, value in example.items() if key not in ("prompt", "chosen", "rejected")}
    prompt, answers = example["prompt"], [(example["chosen"], True), (example["rejected"], False)]
    if isinstance(prompt, str):
        return [({"prompt": prompt, "completion": answer, **extras}, is_good) for answer, is_good in answers]
    return [({"messages": as_context(prompt) + answer, **extras}, is_good) for answer, is_good in answers]


def _segments_draft(segments: list[dict[str, Any]]) -> Draft:
    text, spans = "", []
    for has_loss, run in groupby((each for each in segments if each["text"]), lambda each: each["label"]):
        start, text = len(text), text + "".join(each["text"] for each in run)
        if has_loss:
            spans.append((start, len(text)))
    return Draft(text, spans, needs_eos=bool(segments) and segments[-1]["label"])


def _column(example: SourcedExample, name: str) -> Any:
    """A column of the example's record, in any letter case. None where this record lacks it."""
    value = next((value for column, value in example.columns.items() if tidy(str(column)) == tidy(name)), None)
    return None if is_missing(value) else float(value) if isinstance(value, float) else value


def _is_glued(text: str, first_character: int, start: int) -> bool:
    """Whether the first target holds a part of the prompt, or continues its last word."""
    around = text[max(start - 1, 0) : start + 1]
    return bool(text[first_character:start].strip()) or (len(around) == 2 and around.isascii() and around.isalnum())


def _checked(draft: Draft) -> Draft:
    if len(draft.text) > LARGEST_EXAMPLE:
        raise PackingError(f"it has over {LARGEST_EXAMPLE:,} characters. Split it, or remove it")
    if not draft.text.isascii() and (half := re.search("[\ud800-\udfff]", draft.text)):
        raise PackingError(f"it holds half of a surrogate pair, {half[0]!a}. Remove it")
    return draft


# Keeping users' text as text. A control token that is typed in it gets a *guard* character inside, so that the
# tokenizer does not recognise it. A copy of the tokenizer removes the guard before it splits the text.


_ANSWER_TAG = re.compile(
    r"[<\[]/?(\w+:)?(think|thought|reasoning|answer|tool_call|function_call)\w*[>\]]", re.IGNORECASE
)


class ControlTokens:
    """The special tokens, and the other added ones that the chat template writes, but for the tags of answers."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        tokens = {str(each) for each in added if each.special or str(each) in template}
        tokens |= {*tokenizer.all_special_tokens}
        self._tokens = {each for each in tokens if len(each.strip()) > 1 and not _ANSWER_TAG.fullmatch(each)}
        self.pattern = re.compile("|".join(map(re.escape, sorted(self._tokens, key=len, reverse=True))) or "(?!)")
        self._is_dropped: dict[str, bool] = {}

    def guarded(self, value: Any, found: list[str]) -> Any:
        """A copy with every text in it guarded, at any depth. `found` gets the tokens that were."""
        if isinstance(value, str):
            found += (typed := self.pattern.findall(value))
            return self.pattern.sub(lambda match: match[0][0] + GUARD + match[0][1:], value) if typed else value
        if isinstance(value, dict):
            return {self.guarded(key, found): self.guarded(each, found) for key, each in value.items()}
        return [self.guarded(each, found) for each in value] if isinstance(value, list | tuple) else value

    @cached_property
    def plain_tokenizer(self) -> Tokenizer:
        """For texts that hold a guard, which a template may have escaped as JSON does."""
        state = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        for token in state["added_tokens"]:
            token["normalized"] &= token["content"] not in self._tokens  # so it is looked for while the guard is there
        removal = {"type": "Replace", "pattern": {"Regex": rf"{GUARD}|\\ufdd0"}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [removal, *filter(None, [state["normalizer"]])]}
        return Tokenizer.from_str(json.dumps(state))

    def dropped(self, text: str) -> set[str]:
        """The characters of this text that do not come back from the tokenizer."""
        characters = set(text)
        for character in characters - self._is_dropped.keys():
            ids = self._tokenizer.encode(f"a{character}a", add_special_tokens=False)
            back = self._tokenizer.decode(ids, skip_special_tokens=True)
            is_lost = len(back) < 3 or ("\ufffd" in back) != (character == "\ufffd")
            self._is_dropped[character] = is_lost and character not in f" \t\r\n{GUARD}a"
        return {character for character in characters if self._is_dropped[character]}
