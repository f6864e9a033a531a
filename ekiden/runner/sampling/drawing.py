"""One plan's draws: which launch each belongs to, and the way back from the launches to a result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import numpy as np

from ekiden.core.request import Logprobs
from ekiden.core.step import Span, StepResult, kept_draws
from ekiden.runner.packing import Ints
from ekiden.runner.sampling.packing import unpack_logprobs

Block: TypeAlias = list[tuple[int, int] | None]
"""For each row, a span's index in the plan and how many of its guesses come before this draw. Or a gap."""


@dataclass(slots=True)
class Drawing:
    spans: Sequence[Span]
    rows: Sequence[int]  # of the logits, for each span's first draw
    plain: list[int]  # spans, by their index
    blocks: list[Block]  # of the steered spans
    verifies: bool
    plain_tokens: list[jax.Array] = field(default_factory=list)  # for each step
    outcomes: list[list[jax.Array]] = field(default_factory=list)  # for each step and block

    def result(self) -> StepResult:
        tokens: list[Sequence[int]] = [()] * len(self.spans)
        logprobs: dict[int, list[Logprobs]] = {}
        steps = [np.asarray(step) for step in self.plain_tokens]
        if steps and self.verifies:
            for index in self.plain:
                tokens[index] = _kept(self.spans[index], steps[0][self.rows[index] :])
        elif steps:
            drawn = np.array(steps).T.tolist()
            for index in self.plain:
                tokens[index] = drawn[self.rows[index]]
        for index, outcomes in self._steered().items():
            span, own = self.spans[index], np.array(outcomes)[:, 0]
            tokens[index] = kept = _kept(span, own) if self.verifies else own.tolist()
            if span.sampling and (wanted := span.sampling.top_logprobs) is not None:
                logprobs[index] = [unpack_logprobs(one[1:], wanted) for one in outcomes[: len(kept)]]
        return StepResult(tokens, logprobs)

    def _steered(self) -> dict[int, list[Ints]]:
        """Each span's outcomes, in order."""
        by_span: dict[int, list[Ints]] = {}
        for step in self.outcomes:
            for block, outcomes in zip(self.blocks, step, strict=True):
                for place, outcome in zip(block, np.asarray(outcomes), strict=True):
                    if place:
                        by_span.setdefault(place[0], []).append(outcome)
        return by_span


def in_blocks(spans: Sequence[Span], by_rank: list[list[int]], size: int) -> list[Block]:
    """Each has `size` rows for each rank. A span's draws are in different blocks, in order."""
    blocks: list[Block] = []
    depth = 0
    while any(by_rank):
        for first in range(0, max(map(len, by_rank)), size):
            places = range(first, first + size)
            blocks.append([(run[at], depth) if at < len(run) else None for run in by_rank for at in places])
        depth += 1
        by_rank = [[index for index in run if spans[index].guesses >= depth] for run in by_rank]
    return blocks


def _kept(span: Span, drawn: Ints) -> list[int]:
    return kept_draws(span, drawn[: span.guesses + 1].tolist())
