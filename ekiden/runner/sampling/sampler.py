"""The sampling half of a runner."""

from collections.abc import Callable, Mapping, Sequence

import jax

from ekiden.core.request import token_array
from ekiden.core.runner import Pending
from ekiden.core.step import History, Span, StepPlan, StepResult
from ekiden.runner.packing import Ints
from ekiden.runner.sampling.drawing import Drawing, in_blocks
from ekiden.runner.sampling.programs import SamplingExecutables
from ekiden.runner.sampling.slots import Draw, Slots


class Sampler:
    def __init__(self, slots: int, vocab_size: int, executables: SamplingExecutables) -> None:
        self._slots = Slots(slots, vocab_size, executables)
        self._ranks = executables.ranks
        self._verifying_sizes = executables.judge.keys()
        self._no_draw = Draw(self._slots.idle, 0)
        self._unmasked: tuple[Drawing, jax.Array, Callable[[], object]] | None = None

    @property
    def last_tokens(self) -> jax.Array:
        """The last drawn and kept in each slot, whole on every device."""
        return self._slots.last_tokens

    @property
    def kept(self) -> jax.Array:
        """After a plan with guesses, how many draws count in each of its slots. Whole on every device."""
        return self._slots.kept

    def submit(
        self,
        plan: StepPlan,
        rows: Sequence[int],
        forward: Callable[[int], jax.Array],
        after_draws: Callable[[], object] = lambda: None,
    ) -> Pending[StepResult]:
        """`forward(step)` launches one of the plan's steps and gives its logits, span i's from `rows[i]` on.

        It is called once for each step before this returns, or never if the plan is refused.
        `after_draws` is called once a step's draws are all launched, which may be in `constrain`.
        """
        if self._unmasked:
            raise ValueError("The last plan still waits for its masks.")
        drawing = self._prepare(plan.spans, rows)
        waits = bool(drawing.blocks) and any(span.constrained for span in plan.spans)
        if (waits or drawing.verifies) and plan.steps > 1:
            raise ValueError("In a plan of several steps, no span can be constrained or have guesses.")
        for step in range(plan.steps):
            logits = forward(step)
            if drawing.plain and drawing.verifies:
                self._draw_and_judge(drawing, logits)
            elif drawing.plain or not drawing.blocks:  # a step that draws nothing is still waited for
                self._draw_plain(drawing, logits, step)
            if waits:
                self._unmasked = drawing, logits, after_draws
            else:
                self._draw_steered(drawing, logits, step, {})
                after_draws()
        return drawing.result

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        if not self._unmasked:
            raise ValueError("No plan waits for masks.")
        drawing, logits, after_draws = self._unmasked
        draws = {span.slot: 1 + span.guesses for span in drawing.spans if span.constrained}
        if masks.keys() != draws.keys():
            raise ValueError("There must be a mask for each constrained span of the last plan, and no other.")
        by_draw = {slot: self._slots.split_masks(masks[slot], count) for slot, count in draws.items()}
        self._unmasked = None
        self._draw_steered(drawing, logits, 0, by_draw)
        after_draws()

    def warm_up(self, logits: jax.Array) -> None:
        """Run every program that logits of this size can meet, and wait for them."""
        drawing = Drawing((), (), [], [[None] * self._slots.block_rows], verifies=False)
        self._slots.count(self._slots.idle, History(token_array(), 0))
        self._draw_plain(drawing, logits, 0)
        if len(logits) in self._verifying_sizes:
            self._draw_and_judge(drawing, logits)
        self._draw_steered(drawing, logits, 0, {})
        drawing.result()

    def _prepare(self, spans: Sequence[Span], rows: Sequence[int]) -> Drawing:
        slots, plain, verifies = self._slots, [], any(span.guesses for span in spans)
        rank_rows = slots.block_rows // self._ranks
        steered: list[list[int]] = [[] for _ in range(self._ranks)]
        for index, span in enumerate(spans):
            if (sampling := span.sampling) is None:
                continue
            if sampling is not slots.sampling[span.slot]:
                slots.adopt(span.slot, sampling)
            if span.history:
                slots.count(span.slot, span.history)
            if span.constrained or slots.steered[span.slot]:
                steered[span.slot * self._ranks // slots.idle].append(index)
            else:
                plain.append(index)
        return Drawing(spans, rows, plain, in_blocks(spans, steered, rank_rows), verifies)

    def _draw_plain(self, drawing: Drawing, logits: jax.Array, step: int) -> None:
        slots, positions = [self._slots.idle] * len(logits), [0] * len(logits)
        for index in drawing.plain:
            span, row = drawing.spans[index], drawing.rows[index]
            slots[row], positions[row] = span.slot, span.start + span.length + step
        drawing.plain_tokens.append(self._slots.draw_plain(logits, slots, positions))

    def _draw_and_judge(self, drawing: Drawing, logits: jax.Array) -> None:
        draws = [self._no_draw] * len(logits)
        for index in drawing.plain:
            span = drawing.spans[index]
            for depth in range(1 + span.guesses):
                draws[drawing.rows[index] + depth] = _draw_of(span, depth, 0)
        drawing.plain_tokens.append(self._slots.draw_and_judge(logits, draws))

    def _draw_steered(
        self, drawing: Drawing, logits: jax.Array, step: int, masks: Mapping[int, Ints]
    ) -> None:
        rank_rows, outcomes = len(logits) // self._ranks, []
        for block in drawing.blocks:
            taken = [(drawing.rows[at[0]] + at[1]) % rank_rows if at else 0 for at in block]
            draws = [_draw_of(drawing.spans[at[0]], at[1], step) if at else self._no_draw for at in block]
            outcomes.append(self._slots.draw_steered(logits, taken, draws, masks))
        drawing.outcomes.append(outcomes)


def _draw_of(span: Span, depth: int, step: int) -> Draw:
    position = span.start + span.length - span.guesses + depth + step
    return Draw(span.slot, position, depth, span.tokens[depth] if depth and span.tokens else 0)
