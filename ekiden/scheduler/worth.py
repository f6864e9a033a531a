"""How long a sequence's pages deserve to stay cached."""

import math

from ekiden.scheduler.sequence import Sequence

_REUSE_TIME_S = 120  # the chance that a page is used again falls by e in about this time
_FOLLOW_UP_ODDS = 4  # a conversation that has come back once is this much likelier to come back again
_DOUBLING_TOKENS = 200_000  # attention makes a token this deep twice as dear to compute again


def worth_s(sequence: Sequence, now: float, *, returned: bool) -> float:
    """Chance of reuse times cost of recomputing, as a logarithm.

    All chances decay at one rate, so the order of pages never changes and worth can be a time:
    when the pages were last used, plus a head start.
    """
    odds = _FOLLOW_UP_ODDS if returned else 1
    cost = 1 + sequence.length / 2 / _DOUBLING_TOKENS
    return now + _REUSE_TIME_S * math.log(odds * cost)
