"""A step while a role is filling it."""

import math

from ekiden.core.step import MAX_MIDWAYS, StepShape
from ekiden.cost.model import StepCosts, Work, joint_work
from ekiden.scheduler.sequence import Sequence

Grant = tuple[Sequence, int]  # a sequence, and how many tokens of its gap the step closes


def with_streams(ranks: list[Work], streams: list[Sequence]) -> list[Work]:
    """Each rank's work, with those of the streams that it holds."""
    held = [[sequence.length for sequence in streams if sequence.rank == rank] for rank in range(len(ranks))]
    return [work.with_streams(len(lengths), sum(lengths)) for work, lengths in zip(ranks, held, strict=True)]


class Draft:
    """Streams go in first, then prompts, once. Every rank fills the same shape."""

    def __init__(self, costs: StepCosts, shapes: list[StepShape], starts_s: float) -> None:
        """`shapes` are those that take prompts, in order."""
        self.costs = costs
        self.starts_s = starts_s  # when the device is expected to reach this step
        self.step_tokens = shapes[-1].tokens
        self.grants: list[Grant] = []
        self.work = Work()
        self._shapes = shapes
        self._ranks = [Work()] * round(costs.ranks)  # their streams

    def add_streams(self, streams: list[Sequence]) -> None:
        self.grants += [(sequence, 1) for sequence in streams]
        self._ranks = with_streams(self._ranks, streams)
        self.work = joint_work(self._ranks)

    def add_prompts(self, prompts: list[Sequence], limit_s: float = math.inf, least_tokens: int = 1) -> None:
        """Take from `prompts` in order, as much as keeps the step within `limit_s`, or else nothing."""
        streams, chunks = max(
            (
                (work.streams, [s.chunk() for s in prompts if s.rank == rank])
                for rank, work in enumerate(self._ranks)
            ),
            key=lambda rank: sum(rank[1]),
        )
        wanted = streams + sum(chunks[: self._shapes[-1].sequences - streams])
        shapes = []
        for shape in self._roomy_shapes(prompts[0]):
            shapes.append(shape)
            if shape.tokens >= wanted and shape.sequences >= streams + len(chunks):
                break
        # Padding is computed like any token, so it can be cheaper to leave some of the work to later steps.
        while len(shapes) > 1 and self._splitting_pays(streams, wanted - streams, *shapes[-2:]):
            shapes.pop()
        for shape in reversed(shapes):
            if shape.tokens - streams < min(least_tokens, prompts[0].chunk()) and shape != shapes[-1]:
                return
            grants, work = self._filled(prompts, shape)
            if self.costs.step_s(work) <= limit_s:
                self.grants += grants
                self.work = work
                return

    def remaining_s(self, prompt: Sequence) -> float:
        return self.costs.prefill_s(prompt.computed, prompt.gap, self.step_tokens)

    def smallest_chunk_s(self, prompt: Sequence) -> float:
        """The least time of a step that takes anything of `prompt`."""
        shapes = self._roomy_shapes(prompt)
        return self.costs.step_s(self._filled([prompt], shapes[0])[1]) if shapes else math.inf

    def _roomy_shapes(self, prompt: Sequence) -> list[StepShape]:
        rows = max(self._ranks[prompt.rank].streams + 1, *(work.streams for work in self._ranks))
        return [shape for shape in self._shapes if shape.sequences >= rows]

    def _splitting_pays(self, streams: int, tokens: int, smaller: StepShape, larger: StepShape) -> bool:
        costs = self.costs
        whole_steps, rest = divmod(tokens, max(1, smaller.tokens - streams))
        fitting = (s for s in self._shapes if s.sequences > streams and s.tokens >= streams + rest)
        last = next(fitting, larger).tokens if rest else 0
        saved_tokens = larger.tokens - whole_steps * smaller.tokens - last
        step_s = costs.fixed_s + costs.experts_s * costs.expert_miss**self.work.streams
        return saved_tokens * costs.token_s > max(1, whole_steps - (not rest)) * step_s

    def _filled(self, prompts: list[Sequence], shape: StepShape) -> tuple[list[Grant], Work]:
        grants, ranks = [], self._ranks[:]
        free_rows = [shape.sequences - work.streams for work in ranks]
        free_midways = [MAX_MIDWAYS] * len(ranks)
        for sequence in prompts:
            work = ranks[sequence.rank]
            if free_rows[sequence.rank] and (room := shape.tokens - work.streams - work.tokens):
                tokens = min(sequence.chunk(min(1, free_midways[sequence.rank])), room)
                free_midways[sequence.rank] -= tokens > sequence.chunk(0)
                grants.append((sequence, tokens))
                ranks[sequence.rank] = work.with_chunk(sequence.computed, tokens)
                free_rows[sequence.rank] -= 1
        return grants, joint_work(ranks, shape.tokens)
