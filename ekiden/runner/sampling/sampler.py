"""The sampling half of a runner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from ekiden.core.request import Logprobs, token_array
from ekiden.core.runner import Pending, RunnerInfo
from ekiden.core.step import History, Span, StepPlan, StepResult
from ekiden.runner.sampling.packing import unpack_logprobs
from ekiden.runner.sampling.programs import SamplingExecutables
from ekiden.runner.sampling.slots import Rows, Slots


@dataclass(slots=True)
class _Drawing:
    """One plan's draws. Spans are named by their index in it."""

    spans: Sequence[Span]
    rows: Sequence[int]  # of the logits, for each span
    plain: list[int]
    blocks: list[list[int | None]]  # the steered spans, with gaps
    plain_tokens: list[jax.Array] = field(default_factory=list)  # for each step
    outcomes: list[list[jax.Array]] = field(default_factory=list)  # for each step and block

    def result(self) -> StepResult:
        tokens: list[Sequence[int]] = [()] * len(self.spans)
        logprobs: dict[int, list[Logprobs]] = {}
        if self.plain_tokens:
            drawn = np.array([np.asarray(step) for step in self.plain_tokens]).T.tolist()
            for plain in self.plain:
                tokens[plain] = drawn[self.rows[plain]]
        for block, steps in zip(self.blocks, zip(*self.outcomes, strict=True), strict=True):
            for index, outcomes in zip(block, np.stack([np.asarray(step) for step in steps], 1), strict=True):
                if index is not None and (sampling := self.spans[index].sampling):
                    tokens[index] = outcomes[:, 0].tolist()
                    if sampling.top_logprobs is not None:
                        logprobs[index] = [
                            unpack_logprobs(one[1:], sampling.top_logprobs) for one in outcomes
                        ]
        return StepResult(tokens, logprobs)


class Sampler:
    def __init__(self, info: RunnerInfo, executables: SamplingExecutables) -> None:
        self._slots = Slots(info.limits.max_sequences, info.identity.vocab_size, executables)
        self._ranks = executables.ranks
        self._unmasked: tuple[_Drawing, jax.Array] | None = None  # with its logits

    @property
    def last_tokens(self) -> jax.Array:
        """The last drawn in each slot, whole on every device."""
        return self._slots.last_tokens

    def submit(
        self, plan: StepPlan, rows: Sequence[int], forward: Callable[[int], jax.Array]
    ) -> Pending[StepResult]:
        """`forward(step)` launches one of the plan's steps and gives its logits, with span i in `rows[i]`.

        It is called once for each step before this returns, or never if the plan is refused.
        """
        if self._unmasked:
            raise ValueError("The last plan still waits for its masks.")
        drawing = self._prepare(plan.spans, rows)
        waits = bool(drawing.blocks) and any(span.constrained for span in plan.spans)
        if waits and plan.steps > 1:
            raise ValueError("In a plan of several steps, no span can be constrained.")
        for step in range(plan.steps):
            logits = forward(step)
            if drawing.plain or not drawing.blocks:  # a step that draws nothing is still waited for
                self._draw_plain(drawing, logits, step)
            if waits:
                self._unmasked = drawing, logits
            elif drawing.blocks:
                self._draw_steered(drawing, logits, step, {})
        return drawing.result

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        waiting = self._unmasked
        if not waiting or masks.keys() != {span.slot for span in waiting[0].spans if span.constrained}:
            raise ValueError("There must be a mask for each constrained span of the last plan, and no other.")
        self._slots.check_masks(masks)
        self._draw_steered(*waiting, 0, masks)
        self._unmasked = None

    def warm_up(self, logits: jax.Array) -> None:
        """Run every program that logits of this size can meet, and wait for them."""
        drawing = _Drawing((), (), [], [[None] * self._slots.block_rows])
        self._slots.count(self._slots.idle, History(token_array(), 0))
        self._draw_plain(drawing, logits, 0)
        self._draw_steered(drawing, logits, 0, {})
        drawing.result()

    def _prepare(self, spans: Sequence[Span], rows: Sequence[int]) -> _Drawing:
        slots, plain = self._slots, []
        steered: list[list[int]] = [[] for _ in range(self._ranks)]
        for index, span in enumerate(spans):
            if span.sampling is None:
                continue
            if span.sampling is not slots.sampling[span.slot]:
                slots.adopt(span.slot, span.sampling)
            if span.history:
                slots.count(span.slot, span.history)
            if span.constrained or slots.steered[span.slot]:
                steered[span.slot * self._ranks // slots.idle].append(index)
            else:
                plain.append(index)
        return _Drawing(spans, rows, plain, _in_blocks(steered, slots.block_rows // self._ranks))

    def _draw_plain(self, drawing: _Drawing, logits: jax.Array, step: int) -> None:
        by_row: list[int | None] = [None] * len(logits)
        for index in drawing.plain:
            by_row[drawing.rows[index]] = index
        drawing.plain_tokens.append(self._slots.draw_plain(logits, self._rows(drawing.spans, by_row, step)))

    def _draw_steered(
        self, drawing: _Drawing, logits: jax.Array, step: int, masks: Mapping[int, bytes]
    ) -> None:
        rank_rows, outcomes = len(logits) // self._ranks, []
        for block in drawing.blocks:
            taken = [0 if index is None else drawing.rows[index] % rank_rows for index in block]
            outcomes.append(
                self._slots.draw_steered(logits, taken, self._rows(drawing.spans, block, step), masks)
            )
        drawing.outcomes.append(outcomes)

    def _rows(self, spans: Sequence[Span], by_row: Sequence[int | None], step: int) -> Rows:
        rows = Rows([self._slots.idle] * len(by_row), [0] * len(by_row))
        for row, index in enumerate(by_row):
            if index is not None:
                span = spans[index]
                rows.slots[row], rows.positions[row] = span.slot, span.start + span.length + step
        return rows


def _in_blocks(by_rank: list[list[int]], size: int) -> list[list[int | None]]:
    """Each block has `size` places for each rank."""
    return [
        [run[place] if place < len(run) else None for run in by_rank for place in range(first, first + size)]
        for first in range(0, max(map(len, by_rank)), size)
    ]
