"""A prompt as it goes in a request's body: token ids, or text of just as many tokens."""

from typing import TYPE_CHECKING, Self

import numpy as np
import orjson

from ekiden.core.errors import EkidenError
from ekiden.core.request import Tokens

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MAX_WORDS = 2048
_MIN_WORDS = 16
_WORD_LETTERS = range(3, 8)


def id_prompt(tokens: Tokens) -> bytes:
    return orjson.dumps(np.frombuffer(tokens, np.int32), option=orjson.OPT_SERIALIZE_NUMPY)


class TextPrompts:
    """Each id stands for one word that is one token, so texts share prefixes where their ids do."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        words = _common_words(tokenizer)
        if len(words) < _MIN_WORDS or _count(tokenizer, " ".join(words)) != len(words):
            raise EkidenError("This tokenizer has too few whole words for text prompts. Send token ids.")
        self._added_tokens = tokenizer.num_special_tokens_to_add(False)  # the server's BOS
        self._words = np.resize(np.array([f" {word}" for word in words], "S8"), vocab_size)  # by id

    @classmethod
    def load(cls, name: str, vocab_size: int) -> Self:
        from tokenizers import Tokenizer

        from ekiden.models.source import fetch

        path = fetch(name, weights=False) / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise EkidenError(f"The tokenizer {path} cannot be loaded: {error}") from error
        return cls(tokenizer, vocab_size)

    def encode(self, tokens: Tokens) -> bytes:
        ids = np.frombuffer(tokens, np.int32)[: max(1, len(tokens) - self._added_tokens)]
        return b'"' + self._words[ids].tobytes().translate(None, b"\0")[1:] + b'"'


def _common_words(tokenizer: "Tokenizer") -> list[str]:
    """Words that are one token, both first in a text and after a space. The lowest ids are the commonest."""
    words: dict[str, None] = {}
    for id_ in range(tokenizer.get_vocab_size()):
        word = tokenizer.decode([id_]).strip()
        plain = len(word) in _WORD_LETTERS and word.isascii() and word.isalpha() and word.islower()
        if plain and _count(tokenizer, word) == 1 and _count(tokenizer, f"{word} {word}") == 2:
            words[word] = None
            if len(words) == _MAX_WORDS:
                break
    return list(words)


def _count(tokenizer: "Tokenizer", text: str) -> int:
    return len(tokenizer.encode(text, add_special_tokens=False))
