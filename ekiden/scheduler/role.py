"""What differs between a prefill worker and a decode worker."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ekiden.core.settings import RoleName
from ekiden.core.step import Limits, StepShape
from ekiden.scheduler.sequence import Sequence


class Fill(NamedTuple):
    grants: list[tuple[Sequence, int]]  # how many tokens of its gap each sequence may close
    steps: int = 1  # above 1 only if every gap is one token


class Role(Protocol):
    @property
    def name(self) -> RoleName: ...

    def shapes(self, limits: Limits) -> Iterable[StepShape]:
        """What to compile. Every `Fill` must fit one of these."""

    def fill(self, runnable: list[Sequence], limits: Limits, now: float) -> Fill:
        """Choose the next step from sequences in order of admission, of which there is at least one."""


def doublings(smallest: int, largest: int) -> list[int]:
    """`smallest`, twice that, and so on, ending with `largest` itself."""
    sizes = []
    while smallest < largest:
        sizes.append(smallest)
        smallest *= 2
    return [*sizes, largest]


def share_prefill(prompts: list[Sequence], tokens: int, rows: int) -> list[tuple[Sequence, int]]:
    """Divide a step's room among prompts: the shortest first, but half is kept for the oldest.

    So short prompts wait about one chunk behind a huge one, and the huge one still ends.
    """
    if not prompts or tokens <= 0 or rows <= 0:
        return []
    oldest, *others = prompts
    kept = min(oldest.gap, -(-tokens // 2))
    tokens -= kept
    grants = []
    for sequence in sorted([oldest, *sorted(others, key=_gap)[: rows - 1]], key=_gap):
        own = kept if sequence is oldest else 0
        extra = min(sequence.gap - own, tokens)
        tokens -= extra
        if own + extra:
            grants.append((sequence, own + extra))
    return grants


def _gap(sequence: Sequence) -> int:
    return sequence.gap
