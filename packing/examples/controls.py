"""Keeping users' text as text: control tokens that are typed into it, and characters that the tokenizer drops.

A typed control token gets a *guard* character put into it, so that the tokenizer does not recognise it. A copy of the
tokenizer removes the guard before it splits the text, which so gets the tokens of ordinary text.
"""

import json
import re
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

GUARD = "\ufdd0"  # Unicode keeps it for the internal use of programs
_ANSWER_TAG = re.compile(
    r"[<\[]/?(\w+:)?(think|thought|reasoning|answer|tool_call|function_call)\w*[>\]]", re.IGNORECASE
)


class Controls:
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
