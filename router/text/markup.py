"""The tags that give a reply its structure.

Where the tokenizer has a token for a tag, only that token is the tag. A model that quotes the tag from
a file, where it was text, spells it, and so it stays text. The parser sees such a token as a lone
surrogate, which no decoded text can hold.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

from tokenizers import Tokenizer

from router.text.habits import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, CallFormat

Thinking: TypeAlias = Literal["open", "optional", "no"]
"""At the reply's start: the prompt has opened reasoning, the model may open it, or there is none."""

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put this before a call
_FIRST_SURROGATE = 0xD800


class Tag(NamedTuple):
    spelling: str
    token: int | None
    text: str  # as the parser sees it


@dataclass(frozen=True, slots=True)
class Markup:
    calls: CallFormat | None
    think_open: Tag
    think_close: Tag
    call_open: Tag
    call_close: Tag

    @classmethod
    def of(cls, tokenizer: Tokenizer, calls: CallFormat | None) -> Self:
        ids = {token.content: id_ for id_, token in tokenizer.get_added_tokens_decoder().items()}
        spellings = (THINK_OPEN, THINK_CLOSE, _PYTHON_TAG if calls == "bare" else CALL_OPEN, CALL_CLOSE)
        tags = (
            Tag(spelling, ids.get(spelling), chr(_FIRST_SURROGATE + place) if spelling in ids else spelling)
            for place, spelling in enumerate(spellings)
        )
        return cls(calls, *tags)

    @property
    def tokens(self) -> dict[int, Tag]:
        tags = (self.think_open, self.think_close, self.call_open, self.call_close)
        return {tag.token: tag for tag in tags if tag.token is not None}
