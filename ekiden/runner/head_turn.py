"""The prediction head's part in one plan, on the host."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from ekiden.core.runner import Pending, RunnerInfo
from ekiden.core.step import StepPlan, StepResult, StepShape, by_rank
from ekiden.runner.packing import Ints, check_ids


class HeadTurn:
    """The head reads the token after each one, so it follows a step's draws, which may wait for masks."""

    def __init__(self, plan: StepPlan, shape: StepShape, info: RunnerInfo) -> None:
        self._plan, self._layout, limits = plan, info.identity.layout, info.limits
        if known := [span.next_token for span in plan.spans if span.sampling is None]:
            check_ids("next token", known, range(info.identity.vocab_size))
        # For each rank, the token after each span, as in a packed batch; then how many guesses to make.
        self.orders: Ints = np.zeros((limits.ranks, shape.sequences + 1), np.int32)
        self.orders[:, -1] = plan.head_guesses
        self.guesses: jax.Array | None = None
        self._ranks, self._rank_columns = by_rank(plan.spans, limits), shape.sequences
        for orders, spans in zip(self.orders, self._ranks, strict=True):
            orders[: len(spans)] = [~span.slot if span.sampling else span.next_token for span in spans]

    def writes_any(self, pages: Sequence[int]) -> bool:
        layout, asked = self._layout, set(pages)
        for span in self._plan.spans:
            end = span.start + span.length + self._plan.head_reach
            if not asked.isdisjoint(span.pages[span.start // layout.page_size : layout.pages_for(end)]):
                return True
        return False

    def forgo_guesses(self) -> None:
        self.orders[:, -1] = 0

    def result(self, drawn: Pending[StepResult]) -> StepResult:
        result, depth = drawn(), self.orders[0, -1]
        if not depth:
            return result
        column_of = {
            span.slot: column
            for rank, spans in enumerate(self._ranks)
            for column, span in enumerate(spans, rank * self._rank_columns)
        }
        columns = [column_of[span.slot] for span in self._plan.spans]
        return replace(result, guesses=np.asarray(self.guesses)[:depth, columns].T.tolist())
