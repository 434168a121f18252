"""A tokenizer's own tokens for many texts, with each distinct word tokenised once.

BPE joins two neighbours only into a token of its vocabulary. If no token holds the end of a word with the space after
it, nothing is joined there, so a text's tokens are those of its words, end to end. Other tokenizers get whole texts.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain
from typing import Any

from tokenizers.models import BPE
from tokenizers.normalizers import NFC

_BETWEEN_WORDS = re.compile(r" (?<=[!-~\w] )(?=\S)")  # a single space, with no other blank beside it
_SPANS_WORDS = re.compile(r"[!-~]Ġ|[\w!-~][▁ ]")  # in a vocabulary, where a space is written in one of three ways
_BEFORE = "a "  # a word is tokenised after this, since the start of a text is special to many tokenizers
_WORTHWHILE = 50_000  # characters; fewer do not repay the look at the vocabulary
_COMPARED = 1_000  # characters of each batch that are tokenised both ways
_MOST_TOKENS = 1_000_000  # that are remembered, in about 60 MB

Place = tuple[int, int]
Encoded = tuple[list[int], Any]  # the ids, and something with `token_to_chars`; a slow tokenizer has None there


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, list[int]] = {}  # of each word, with the space before it
        self._remembered = 0

    def __call__(self, texts: list[str]) -> list[Encoded]:
        """No special tokens are added."""
        if sum(map(len, texts)) >= _WORTHWHILE and self._keeps_words_apart and self._agrees_on(texts[0][:_COMPARED]):
            return self._by_word(texts)
        return self._whole(texts)

    @cached_property
    def _keeps_words_apart(self) -> bool:
        backend: Any = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None or not isinstance(backend.model, BPE) or backend.model.dropout:
            return False
        if not isinstance(backend.normalizer, NFC | None):  # others may act on what follows an added token
            return False
        if "add_prefix_space=True" in repr(backend.pre_tokenizer):  # the places of invented spaces are out of order
            return False
        swallows_a_space = any(token.rstrip for token in self._tokenizer.added_tokens_decoder.values())
        return not swallows_a_space and not _SPANS_WORDS.search("\n".join(self._tokenizer.get_vocab()))

    def _agrees_on(self, text: str) -> bool:
        """A pre-tokeniser, or a tokenizer's own Python code, could still look beyond a word."""
        [(ids, words)], [(whole_ids, whole)] = self._by_word([text]), self._whole([text])
        agrees = ids == whole_ids and list(map(words.token_to_chars, range(len(ids)))) == whole.offsets
        self._keeps_words_apart = agrees
        return agrees

    def _whole(self, texts: list[str]) -> list[Encoded]:
        if not texts:
            return []
        batch = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )
        return list(zip(batch["input_ids"], getattr(batch, "encodings", None) or [None] * len(texts), strict=True))

    def _by_word(self, texts: list[str]) -> list[Encoded]:
        split = [_BETWEEN_WORDS.split(text) for text in texts]
        firsts = [words.pop(0) for words in split]
        distinct = list(set(firsts))
        starts = dict(zip(distinct, self._whole(distinct), strict=True))  # which also switches truncation off
        self._learn(set().union(*split))
        results: list[Encoded] = []
        for first, words in zip(firsts, split, strict=True):
            first_ids, first_encoding = starts[first]
            ids = [first_ids, *map(self._ids.__getitem__, words)]
            places = _Places([first, *words], ids, first_encoding.offsets, self._places)
            results.append((list(chain.from_iterable(ids)), places))
        return results

    def _learn(self, words: set[str]) -> None:
        if self._remembered > _MOST_TOKENS:
            self._ids, self._remembered = {}, 0
        new = list(words.difference(self._ids))
        texts = [_BEFORE + word for word in new]
        encodings = self._tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        self._ids.update((word, each.ids[self._skipped :]) for word, each in zip(new, encodings, strict=True))
        self._remembered += sum(map(len, encodings))

    @cached_property
    def _places(self) -> Callable[[str], list[Place]]:
        """It must not refer to `self`: a cycle would keep the remembered words in memory after tokenising."""
        return lru_cache(4096)(partial(_places_in, self._tokenizer.backend_tokenizer, self._skipped))

    @cached_property
    def _skipped(self) -> int:
        [(ids, _)] = self._whole([_BEFORE.strip()])
        return len(ids)


def _places_in(backend: Any, skipped: int, word: str) -> list[Place]:
    """Those of a word's tokens, counted from its first character."""
    encoding = backend.encode(_BEFORE + word, add_special_tokens=False)
    return [(start - len(_BEFORE), end - len(_BEFORE)) for start, end in encoding.offsets[skipped:]]


class _Places:
    """Where the tokens of a text are, from where they are in its words."""

    def __init__(
        self, words: list[str], ids: list[list[int]], first: list[Place], later: Callable[[str], list[Place]]
    ) -> None:
        self._words, self._first, self._later = words, first, later
        self._tokens_before = list(accumulate(map(len, ids), initial=0))
        self._letters_before = list(accumulate(map(len, words), initial=0))

    def token_to_chars(self, token: int) -> Place:
        word = bisect_right(self._tokens_before, token) - 1
        places = self._later(self._words[word]) if word else self._first
        start, end = places[token - self._tokens_before[word]]
        return start + self._start_of(word), end + self._start_of(word)

    def around(self, character: int) -> tuple[int, int]:
        """The range of the tokens of the last word that begins at or before this character."""
        word = bisect_right(range(len(self._words)), character, key=self._start_of) - 1
        return self._tokens_before[word], self._tokens_before[word + 1]

    def _start_of(self, word: int) -> int:
        return self._letters_before[word] + word  # each earlier word is followed by a space


def first_token(encoded: Encoded, character: int, *, wholly: bool) -> int:
    """The first token that reaches to this character or beyond. With `wholly`, the first that holds none before it."""
    ids, places = encoded

    def edge(token: int) -> int:
        start, end = places.token_to_chars(token)  # `offsets` would build them all, which is slow
        return start if wholly else max(start, end - 1)

    low, high = places.around(character) if isinstance(places, _Places) else (0, len(ids))
    return bisect_left(range(len(ids)), character, low, high, key=edge)
