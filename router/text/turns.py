"""Remembers recent prompts, so that a conversation's next turn tokenises and hashes only what is new.

Prompts are kept in the order of their parts' digests. In that order, the one that shares the longest
start with a new prompt is next to it. So no conversation needs an id, and branches are found too.
"""

import threading
from bisect import bisect_left
from collections import OrderedDict
from hashlib import sha256
from typing import NamedTuple, TypeAlias

from ekiden.core.hashing import Chain
from ekiden.core.request import Tokens, token_array
from router.text.encoder import Encoder
from router.text.errors import PromptTooLongError
from router.text.habits import THINK_OPEN

MAX_REMEMBERED_TOKENS = 2**26  # 256 MiB, and 73 bytes for each page's hash
_PART_WEIGHT, _PROMPT_WEIGHT = 32, 256  # their own memory, in tokens
_OPENING_TOKENS = 32  # more than a template writes to open a reply

_Key: TypeAlias = tuple[bytes, ...]  # the tenant, then each part's digest


class Turn(NamedTuple):
    tokens: Tokens
    starts: list[int]  # where each part starts in `tokens`, and then their end
    chain: Chain
    settled_tokens: int = 0  # those before the first reasoning, which templates drop when the user speaks

    @property
    def lasting_tokens(self) -> int:
        """All but the last part, which opens the reply: templates write that differently once it is past."""
        return self.starts[-2] or max(len(self.tokens) - _OPENING_TOKENS, 0)

    @property
    def weight(self) -> int:
        return len(self.tokens) + _PART_WEIGHT * len(self.starts) + _PROMPT_WEIGHT


class Turns:
    """Safe to share between threads."""

    def __init__(self, encoder: Encoder, max_weight: int = MAX_REMEMBERED_TOKENS) -> None:
        self._encoder = encoder
        self._max_weight = max_weight
        self._lock = threading.Lock()
        self._turns: OrderedDict[_Key, Turn] = OrderedDict()  # least recently used first
        self._keys: list[_Key] = []  # sorted
        self.weight = 0

    def tokenize(self, text: str, max_context: int, tenant: str) -> Turn:
        parts = self._encoder.divide(text)
        key = (tenant.encode(), *(sha256(part.encode()).digest() for part in parts))
        shared, earlier_key, earlier = self._nearest(key)
        starts = earlier.starts[: shared + 1]
        turn = Turn(earlier.tokens[: starts[-1]], starts, earlier.chain.cut(starts[-1]))
        for tokens in self._encoder.encode(parts[shared:], max_context, before=starts[-1]):
            turn.tokens.extend(tokens)
            starts.append(len(turn.tokens))
        if len(turn.tokens) >= max_context:
            raise PromptTooLongError(len(turn.tokens), max_context)
        reasoning = (start for start, part in zip(starts, parts, strict=False) if THINK_OPEN in part)
        turn = turn._replace(settled_tokens=next(reasoning, 0))
        with self._lock:
            if shared >= len(earlier.starts) - 2:  # the new prompt holds all that lasts of the earlier one
                self._forget(earlier_key)
            self._remember(key, turn)
        return turn

    def _nearest(self, key: _Key) -> tuple[int, _Key, Turn]:
        """The tenant's prompt that starts with the most of these parts, and how many."""
        with self._lock:
            place = bisect_left(self._keys, key)
            neighbours = self._keys[max(place - 1, 0) : place + 1]
            common, nearest = max(((_common(key, other), other) for other in neighbours), default=(0, ()))
            if common:
                return common - 1, nearest, self._turns[nearest]
        return 0, (), Turn(token_array(), [0], Chain())

    def _remember(self, key: _Key, turn: Turn) -> None:
        self._forget(key)
        self._turns[key] = turn
        self._keys.insert(bisect_left(self._keys, key), key)
        self.weight += turn.weight
        while self.weight > self._max_weight:
            self._forget(next(iter(self._turns)))

    def _forget(self, key: _Key) -> None:
        if turn := self._turns.pop(key, None):
            del self._keys[bisect_left(self._keys, key)]
            self.weight -= turn.weight


def _common(one: _Key, other: _Key) -> int:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
