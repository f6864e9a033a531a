"""Tokens to text, one at a time, in whole characters."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an unfinished character decode to
_MAX_CHARACTER_BYTES = 4
_MAX_WINDOW_TOKENS = 32


class Detokenizer:
    """Decodes a short window of tokens, because a token's text depends on its neighbours.

    The library's `DecodeStream` does much the same, but cannot be flushed, holds back the whole text of
    a token that ends inside a character, and takes quadratic time over a run of invalid bytes.
    """

    def __init__(self, tokenizer: Tokenizer, silent: frozenset[int], lead_in: Sequence[int] = ()) -> None:
        """`silent` tokens have no text. `lead_in` tokens count as given out already."""
        self._tokenizer = tokenizer
        self._silent = silent
        self._window = list(lead_in)
        self._whole_tokens = len(lead_in)  # this many of the window end on a character's end
        self._sent_chars = len(self._decode())

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._silent:
            return ""
        self._window.append(token)
        unsent = self.rest()
        if unsent and not unsent.endswith(_BROKEN):
            self._slide(self._whole_tokens)
            self._whole_tokens = len(self._window)
            return unsent
        if len(self._window) < _MAX_WINDOW_TOKENS:
            whole = unsent.rstrip(_BROKEN)
            self._sent_chars += len(whole)
            return whole
        # A long run of invalid bytes. Only the last character can still turn out valid.
        self._slide(len(self._window) - _MAX_CHARACTER_BYTES)
        self._whole_tokens = 0
        self._sent_chars -= len(unsent[-1:])
        return unsent[:-1]

    def rest(self) -> str:
        """What has not been given out: between tokens, only broken characters."""
        return self._decode()[self._sent_chars :]

    def _slide(self, tokens: int) -> None:
        del self._window[:tokens]
        self._sent_chars = len(self._decode())

    def _decode(self) -> str:
        text: str = self._tokenizer.decode(self._window, skip_special_tokens=False)
        return text
