"""Token ids for a prompt's shape, cut from one ring of random tokens. No prompt is kept in memory."""

from functools import lru_cache

import numpy as np
from xxhash import xxh3_64_intdigest

from ekiden.core.errors import EkidenError
from ekiden.core.request import Tokens, token_array
from ekidenctl.load.script import Run, Shape

_RING_TOKENS = 1 << 19
_STAMP_TOKENS = 4
# Control tokens and raw bytes lie at the two ends of a vocabulary.
_LOW_IDS_AVOIDED = 300
_HIGH_IDS_AVOIDED = 1000
_MIN_VOCAB_SIZE = 16


def mix(*parts: object) -> int:
    """64 bits that are the same in every process."""
    return xxh3_64_intdigest(repr(parts).encode())


def ordinary_ids(vocab_size: int) -> range:
    if vocab_size < _MIN_VOCAB_SIZE:
        raise EkidenError(
            f"Prompts need a vocabulary of at least {_MIN_VOCAB_SIZE} tokens, not {vocab_size}."
        )
    return range(min(_LOW_IDS_AVOIDED, vocab_size // 4), vocab_size - min(_HIGH_IDS_AVOIDED, vocab_size // 4))


@lru_cache(maxsize=4)
def _ring(vocab_size: int) -> memoryview:
    ids = ordinary_ids(vocab_size)
    return memoryview(
        np.random.default_rng(0).integers(ids.start, ids.stop, _RING_TOKENS, np.int32).tobytes()
    )


class Namespace:
    """Prompts that may share prefixes with each other, and with no other: one replay of a conversation."""

    __slots__ = ("_reach", "_ring", "_salt")

    def __init__(self, vocab_size: int, salt: int) -> None:
        self._ring = _ring(vocab_size)
        self._salt = salt
        self._reach: dict[int, int] = {}  # a trie: by the path to a run, the furthest that a prompt took it

    def remember(self, shape: Shape) -> int:
        """Show a prompt to a cache with no limit. Returns how many of its tokens were there already."""
        path = start = reusable = 0
        for end, key in shape.runs:
            path = mix(path, start, key)
            reach = self._reach.get(path, start)
            if reusable == start:
                reusable = min(reach, end)
            self._reach[path] = max(reach, end)
            start = end
        return reusable

    def expand(self, shape: Shape, own_key: int) -> Tokens:
        """`own_key` is the key of the tokens past the last run."""
        tokens = token_array()
        pieces: list[memoryview] = []
        start = 0
        for end, key in (*shape.runs, Run(shape.prompt_tokens, own_key)):
            origin = mix(self._salt, key)
            if start < _STAMP_TOKENS:
                # Among thousands of agents, two will start at one spot of the ring, but not at two.
                stamp_end = min(end, _STAMP_TOKENS)
                pieces += self._cut((origin >> 32) + start, stamp_end - start)
                start = stamp_end
            pieces += self._cut(origin + start, end - start)
            start = end
        for piece in pieces:
            tokens.frombytes(piece)
        return tokens

    def _cut(self, at: int, count: int) -> list[memoryview]:
        pieces = []
        while count > 0:
            at %= _RING_TOKENS
            taken = min(count, _RING_TOKENS - at)
            pieces.append(self._ring[4 * at : 4 * (at + taken)])
            at, count = at + taken, count - taken
        return pieces
