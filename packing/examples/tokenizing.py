"""Examples -> token ids and labels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix
from typing import Any

from ..errors import PackingError, count, warn
from ..segments import IGNORE
from .chat import ChatRenderer
from .labels import Feature
from .schemas import Example, recognise


def tokenize(
    examples: Iterable[Any], tokenizer: Any, *, chat: bool = False, chat_template: str | None = None
) -> list[Feature]:
    """Give each example its `input_ids` and unshifted `labels`, where -100 means no loss.

    The loss is on all of a text, on a completion, or on the assistant's turns. The targets end with an
    EOS, and there is at most one BOS. Nothing is truncated, and tokenised examples are left as they are.

    Args:
        examples: from `read_examples`, or strings and dicts in any format that it recognises.
        chat: put prompt/completion pairs through the chat template, as a user and an assistant turn.
        chat_template: a Jinja template to use in place of the tokenizer's.
    """
    return list(Tokenizing(tokenizer, chat=chat, chat_template=chat_template).run(examples, warn))


@dataclass
class _Draft:
    text: str
    spans: list[tuple[int, int]] | None  # the characters that carry loss; None for all
    templated: bool = False  # the text has its special tokens already
    needs_eos: bool = True


class Tokenizing:
    """`tokenize` as a stream, for callers that show progress or collect the notes."""

    def __init__(self, tokenizer: Any, *, chat: bool = False, chat_template: str | None = None) -> None:
        if getattr(tokenizer, "eos_token_id", None) is None:
            raise PackingError("The tokenizer has no EOS token to end examples with. Set tokenizer.eos_token.")
        self._tokenizer, self._chat = tokenizer, chat
        self._renderer = ChatRenderer(tokenizer, chat_template)
        plain, marked = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._prefix = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []

    def run(self, examples: Iterable[Any], on_note: Callable[[str], None]) -> Iterator[Feature]:
        if isinstance(examples, str | Mapping):
            raise PackingError("tokenize takes a list of examples. Put a single one in a list.")
        notes: dict[str, set[int]] = defaultdict(set)
        numbered = enumerate(examples, 1)
        while chunk := list(islice(numbered, 512)):
            drafts: list[_Draft | Feature] = []
            for number, example in chunk:
                try:
                    drafts.append(self._draft(recognise(example)[0], lambda n, at=number: notes[n].add(at)))
                except PackingError as error:
                    raise PackingError(f"Example {number}: {error}.") from error
            encoded = self._encode([draft for draft in drafts if isinstance(draft, _Draft)])
            for (number, _), draft in zip(chunk, drafts, strict=True):
                feature = next(encoded) if isinstance(draft, _Draft) else draft
                if all(label == IGNORE for label in feature["labels"][1:]):
                    notes["There is no token to train on"].add(number)
                yield feature
        for note, numbers in notes.items():
            on_note(f"{note}: {count(len(numbers), 'example')}, first example {min(numbers)}.")

    def _draft(self, example: Example, note: Callable[..., None]) -> _Draft | Feature:
        if "input_ids" in example:
            return example
        if "text" in example:
            draft = _Draft(example["text"], None)
        elif "prompt" in example and not self._chat:
            text = example["prompt"] + example["completion"]
            draft = _Draft(text, [(len(example["prompt"]), len(text))])
        else:
            messages = example.get("messages") or [
                {"role": "user", "content": example["prompt"].removesuffix("\n")},
                {"role": "assistant", "content": example["completion"]},
            ]
            text, spans = self._renderer.render(messages, example.get("tools"), note)
            open_ended = messages[-1]["role"] == "assistant" and bool(messages[-1].get("weight", 1))
            eos = self._tokenizer.eos_token
            if open_ended and (at := text.find(eos, spans[-1][0])) >= 0:
                spans, open_ended = [*spans, (at, at + len(eos))], False
            draft = _Draft(text, spans, templated=True, needs_eos=open_ended)
        try:
            draft.text.encode()
        except UnicodeEncodeError as error:
            raise PackingError(f"it holds half of a surrogate pair, {draft.text[error.start]!a}. Remove it") from None
        return draft

    def _encode(self, drafts: list[_Draft]) -> Iterator[Feature]:
        if not drafts:
            return
        tokenizer, eos = self._tokenizer, self._tokenizer.eos_token_id
        options = {"add_special_tokens": False, "verbose": False}
        fast = {"return_offsets_mapping": True} if getattr(tokenizer, "is_fast", False) else {}
        batch = tokenizer([draft.text for draft in drafts], **options, **fast)
        for index, draft in enumerate(drafts):
            ids = list(batch["input_ids"][index])
            labels = list(ids) if draft.spans is None else [IGNORE] * len(ids)
            for start, end in draft.spans or ():
                if fast:  # a token that straddles the start of a span belongs to it
                    offsets = enumerate(batch["offset_mapping"][index])
                    inside: Iterable[int] = [i for i, (a, b) in offsets if max(a, b - 1) >= start and a < end]
                else:
                    heads = tokenizer([draft.text[:start], draft.text[:end]], **options)["input_ids"]
                    inside = range(len(commonprefix([heads[0], ids])), min(len(heads[1]), len(ids)))
                for position in inside:
                    labels[position] = ids[position]
            if not draft.templated and ids[: len(self._prefix)] != self._prefix:
                prefix_labels = self._prefix if draft.spans is None else [IGNORE] * len(self._prefix)
                ids, labels = self._prefix + ids, prefix_labels + labels
            if draft.needs_eos and labels[-1:] != [eos]:
                ids, labels = [*ids, eos], [*labels, eos]
            yield {"input_ids": ids, "labels": labels}
