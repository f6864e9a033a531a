"""A step while a role is filling it."""

import math

from ekiden.core.step import StepShape
from ekiden.cost.model import StepCosts, Work, attention_pairs
from ekiden.scheduler.sequence import Sequence

Grant = tuple[Sequence, int]  # a sequence, and how many tokens of its gap the step closes


class Draft:
    """Streams go in first, then prompts, once."""

    def __init__(self, costs: StepCosts, shapes: list[StepShape], starts_s: float) -> None:
        """`shapes` are those that take prompts, in order."""
        self.costs = costs
        self.starts_s = starts_s  # when the device is expected to reach this step
        self.step_tokens = shapes[-1].tokens
        self.grants: list[Grant] = []
        self.work = Work()
        self._shapes = shapes

    def add_streams(self, streams: list[Sequence]) -> None:
        self.grants += [(sequence, 1) for sequence in streams]
        self.work = Work(len(self.grants), 0, self.work.context + sum(s.length for s in streams))

    def add_prompts(self, prompts: list[Sequence], limit_s: float = math.inf, least_tokens: int = 1) -> None:
        """Take from `prompts` in order, as much as keeps the step within `limit_s`, or else nothing."""
        streams = len(self.grants)
        wanted = streams + sum(sequence.gap for sequence in prompts[: self._shapes[-1].sequences - streams])
        shapes = []
        for shape in self._roomy_shapes():
            shapes.append(shape)
            if shape.tokens >= wanted and shape.sequences >= streams + len(prompts):
                break
        # Padding is computed like any token, so it can be cheaper to leave some of the work to later steps.
        while len(shapes) > 1 and self._splitting_pays(wanted - streams, *shapes[-2:]):
            shapes.pop()
        for shape in reversed(shapes):
            if shape.tokens - streams < min(least_tokens, prompts[0].gap) and shape != shapes[-1]:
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
        shapes = self._roomy_shapes()
        return self.costs.step_s(self._filled([prompt], shapes[0])[1]) if shapes else math.inf

    def _roomy_shapes(self) -> list[StepShape]:
        return [shape for shape in self._shapes if shape.sequences > len(self.grants)]

    def _splitting_pays(self, tokens: int, smaller: StepShape, larger: StepShape) -> bool:
        costs, streams = self.costs, len(self.grants)
        whole_steps, rest = divmod(tokens, smaller.tokens - streams)
        last = (
            next(shape.tokens for shape in self._roomy_shapes() if shape.tokens >= streams + rest)
            if rest
            else 0
        )
        saved_tokens = larger.tokens - whole_steps * smaller.tokens - last
        step_s = costs.fixed_s + costs.experts_s * costs.expert_miss**streams
        return saved_tokens * costs.token_s > max(1, whole_steps - (not rest)) * step_s

    def _filled(self, prompts: list[Sequence], shape: StepShape) -> tuple[list[Grant], Work]:
        streams, _, context, pairs = self.work
        grants, room = [], shape.tokens - streams
        for sequence in prompts[: shape.sequences - streams]:
            if tokens := min(sequence.gap, room):
                grants.append((sequence, tokens))
                room -= tokens
                context += sequence.computed + tokens
                pairs += attention_pairs(sequence.computed, tokens)
        return grants, Work(streams, shape.tokens - streams, context, pairs)
