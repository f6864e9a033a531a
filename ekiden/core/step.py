"""All that passes between the scheduler and a runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ekiden.core.request import Sampling


@dataclass(frozen=True, slots=True)
class Limits:
    """The sizes that an engine was built for."""

    max_context: int
    max_sequences: int
    max_step_tokens: int


class StepShape(NamedTuple):
    """One compiled size. A plan is padded to the smallest shape that holds it."""

    tokens: int
    sequences: int

    def decodes_only(self, limits: Limits) -> bool:
        """A shape with a token for each sequence takes only one-token spans, if a larger one can exist."""
        return self.tokens == self.sequences < limits.max_step_tokens


def smallest_shape(shapes: Sequence[StepShape], limits: Limits, tokens: int, sequences: int) -> StepShape:
    """The one that a plan is padded to. `shapes` are in order."""
    for shape in shapes:
        holds = tokens <= shape.tokens and sequences <= shape.sequences
        if holds and (tokens == sequences or not shape.decodes_only(limits)):
            return shape
    raise ValueError(f"No compiled shape holds {tokens} tokens of {sequences} sequences.")


class Span(NamedTuple):
    """One sequence's part of a step: compute the KV of positions `start` to `start + length`."""

    slot: int  # the sequence's own row of device-side state, below `max_sequences`
    start: int
    length: int
    # None stands for the one token last sampled in `slot`, which the host may not have seen yet.
    tokens: Sequence[int] | None
    pages: Sequence[int]  # from position 0 to the last that the plan writes, at least
    sampling: Sampling | None  # None in the middle of a prompt, where nothing is sampled


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One ragged batch. Spans of one token come first, as attention kernels want them.

    With `steps` above 1, every span is one token long and samples; each further step feeds
    every sequence the token that it has just sampled, at the next position.
    """

    spans: Sequence[Span]
    steps: int = 1


@dataclass(frozen=True, slots=True)
class StepResult:
    # For each span, a token per step, or none if it does not sample.
    # A negative token says that the logits were not finite.
    tokens: Sequence[Sequence[int]]
