"""The scheduler's side of constrained output. The worker loop compiles the grammars and makes the masks."""

from typing import NamedTuple

from ekiden.core.request import Request, Tokens
from ekiden.core.step import Span
from ekiden.scheduler.sequence import Sequence


class Constrained(NamedTuple):
    """A draw that waits for its mask."""

    slot: int
    request: Request
    generated: Tokens  # all that follows the prompt
    guesses: tuple[int, ...] = ()  # each is followed by one more draw


class Grammars:
    def __init__(self) -> None:
        self._uncompiled: list[Request] = []
        self._unmasked: list[tuple[Sequence, Span]] = []  # of the newest plan

    @property
    def hold_up_plans(self) -> bool:
        return bool(self._unmasked)

    def arrived(self, sequence: Sequence) -> None:
        if sequence.request.grammar:
            sequence.compiling = True
            self._uncompiled.append(sequence.request)

    def take_uncompiled(self) -> list[Request]:
        requests, self._uncompiled = self._uncompiled, []
        return requests

    def planned(self, sequence: Sequence, span: Span) -> None:
        self._unmasked.append((sequence, span))

    def take_constrained(self, *, earlier_plans: bool) -> list[Constrained]:
        """None until the tokens before the draws are known. Those of a sequence that has ended never are."""
        if earlier_plans and any(len(s.tokens) < span.start + span.length for s, span in self._unmasked):
            return []
        unmasked, self._unmasked = self._unmasked, []
        return [
            Constrained(span.slot, s.request, s.tokens[s.prompt_length :], span.guessed)
            for s, span in unmasked
        ]
