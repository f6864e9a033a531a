"""Keeps a message that spells a control token from becoming one.

A tokenizer cuts out its added tokens first, and normalises the rest afterwards. So a mark put inside
a spelling hides it from the first stage, and a normaliser that deletes the mark gives the second
stage the user's own text. The mark travels inside the word, so a template may trim, split or quote
the message. Text without a mark is tokenised as before.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

# Qwen's <think> and <tool_call> steer the model, but are not flagged as special. Other added tokens
# are plain vocabulary, such as runs of spaces.
_TAG = re.compile(r"<.+>|\[.+\]")
_SLICE_CHARS = 65_536  # no other thread runs during one search


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Adds the stage that deletes marks to `tokenizer`."""
        added: list[AddedToken] = list(tokenizer.get_added_tokens_decoder().values())
        control = [token for token in added if token.special or _TAG.fullmatch(token.content)]
        self._any = _first_characters(token.content for token in control)
        self._special = _first_characters(token.content for token in control if token.special)
        self._longest = max((len(token.content) for token in control), default=0)
        # Random, so that no text holds it by chance. Knowing it would forge nothing.
        self._mark = secrets.token_hex(8)

        stages = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(self._mark, ""), *stages])
        tokenizer.add_tokens([_cut_out_first(token) for token in control if token.normalized])

    def spelled_in(self, text: str) -> bool:
        return self.escape(text) != text

    def escape(self, text: str, *, keep_tags: bool = False) -> str:
        pattern = self._special if keep_tags else self._any
        if len(text) <= _SLICE_CHARS and not pattern.search(text):
            return text
        pieces, done = [], 0
        for start in range(0, len(text), _SLICE_CHARS):
            for match in pattern.finditer(text, start, start + _SLICE_CHARS + self._longest):
                if match.start() < start + _SLICE_CHARS:
                    pieces.append(text[done : match.end()])
                    done = match.end()
        return self._mark.join([*pieces, text[done:]])

    def escape_name(self, name: str) -> str:
        """Templates put names between angle brackets of their own, which could complete a spelling."""
        return self._mark + self.escape(name) + self._mark if self._any.search(f"<{name}>") else name

    def escape_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return {self.escape_name(key): self.escape_json(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.escape_json(each) for each in value]
        return value


def _first_characters(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches only the first character of each spelling, so that overlapping ones are all found."""
    branches = (f"{first}(?={_any_of(rests)})" for first, rests in _by_first_character(spellings).items())
    return re.compile("|".join(branches) or "(?!)")


def _any_of(spellings: list[str]) -> str:
    """As a tree, since a tokenizer may have hundreds that begin alike."""
    if len(spellings) == 1 or "" in spellings:
        return re.escape(min(spellings))
    branches = (first + _any_of(rests) for first, rests in _by_first_character(spellings).items())
    return f"(?:{'|'.join(branches)})"


def _by_first_character(spellings: Iterable[str]) -> dict[str, list[str]]:
    rests = defaultdict(list)
    for spelling in spellings:
        rests[re.escape(spelling[0])].append(spelling[1:])
    return rests


def _cut_out_first(token: AddedToken) -> AddedToken:
    """A token that is looked for after normalising would be found once the mark is gone."""
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        special=token.special,
        normalized=False,
    )
