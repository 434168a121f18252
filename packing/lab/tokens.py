"""A tokenizer's vocabulary as plain data, so that tokens can be shown without running the tokenizer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BROKEN = "\ufffd"  # what part of a character decodes to
_LONGEST_CHARACTER = 8  # tokens; a token may end one character and begin the next
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # as byte-level BPE spells them


@dataclass(frozen=True, eq=False)
class TokenTable:
    """Its names are those of a tokenizer, so that the detector can take it for one."""

    pieces: list[bytes]  # in UTF-8, by id
    eos_token_id: int | None
    has_chat_template: bool

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenTable":
        """Each token is decoded after another, because at the start of a text some lose their leading space."""
        anchor = tokenizer("a", add_special_tokens=False)["input_ids"][-1]
        lists = [[anchor], *([anchor, token] for token in range(len(tokenizer)))]
        backend = getattr(tokenizer, "backend_tokenizer", None)
        start, *texts = backend.decode_batch(lists, False) if backend else tokenizer.batch_decode(lists)
        pieces = [_as_bytes(text.removeprefix(start), token, tokenizer) for token, text in enumerate(texts)]
        return cls(pieces, tokenizer.eos_token_id, bool(tokenizer.chat_template))

    def decode(self, ids: Iterable[int]) -> str:
        """The tokens read together, so that a character that takes several is whole."""
        return b"".join(self.pieces[token] for token in ids if token < len(self.pieces)).decode(errors="replace")

    def words(self, ids: Iterable[int]) -> list[str]:
        """Each token as text, or by its id if it is only part of a character."""
        texts = ((token, self.decode([token])[:100] or _BROKEN) for token in ids)
        return [f"#{token}" if _BROKEN in text else text for token, text in texts]

    def captions(self, ids: list[int]) -> list[str]:
        """`words` for running text: the two tokens that make "日" are "日¹" and "日²"."""
        captions, start = self.words(ids), 0
        while start < len(ids):
            size = self._tokens_of_character(ids, start) if captions[start] == f"#{ids[start]}" else 1
            if size > 1:
                character = self.decode(ids[start : start + size])
                captions[start : start + size] = [character + mark for mark in "¹²³⁴⁵⁶⁷⁸"[:size]]
            start += size
        return captions

    def _tokens_of_character(self, ids: list[int], start: int) -> int:
        sizes = range(2, min(_LONGEST_CHARACTER, len(ids) - start) + 1)
        return next((size for size in sizes if _BROKEN not in self.decode(ids[start : start + size])), 1)


def _as_bytes(text: str, token: int, tokenizer: Any) -> bytes:
    """Decoding has lost the bytes of a part of a character, but the token's name has them."""
    if _BROKEN in text:
        name = tokenizer.convert_ids_to_tokens(token) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if _BYTE_OF.keys() >= set(name):
            return bytes(map(_BYTE_OF.__getitem__, name))
    return text.encode()
