"""Tokens to text, one at a time, in whole characters."""

from codecs import utf_8_decode
from collections.abc import Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer


def token_table(tokenizer: Tokenizer, vocabulary: LLTokenizer | None, size: int) -> list[bytes]:
    """The bytes that each token adds to a reply: none for special tokens, or for ids with no token.

    llguidance has no `vocabulary` for a tokenizer that knows no bytes. Its tokens are whole text.
    """
    table = [b""] * size
    added = tokenizer.get_added_tokens_decoder()
    for id_ in tokenizer.get_vocab().values():
        if vocabulary is None:  # a token's second copy has the space that a text's first word loses
            table[id_] = tokenizer.decode([id_, id_])[len(tokenizer.decode([id_])) :].encode()
        elif not vocabulary.is_special_token(id_):
            table[id_] = vocabulary.decode_bytes([id_])
        else:  # llguidance marks these with the byte 0xFF, so it takes that byte's own token for one too
            table[id_] = added[id_].content.encode() if id_ in added else b"\xff"
    for id_, token in added.items():
        if token.special:
            table[id_] = b""
    return table


class Detokenizer:
    def __init__(self, table: Sequence[bytes], *, drop_opening_space: bool = False) -> None:
        self._table = table
        self._drop_space = drop_opening_space
        self._unfinished = b""  # the first bytes of a character

    def push(self, token: int) -> str:
        """The text that this token completes."""
        data = self._unfinished + self._table[token]
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """What has not been given out, which can only be a broken character."""
        text, self._unfinished = self._unfinished.decode(errors="replace"), b""
        return text
