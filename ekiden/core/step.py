"""All that passes between the scheduler and a runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ekiden.core.request import Logprobs, Sampling, Tokens

MAX_MIDWAYS = 4


@dataclass(frozen=True, slots=True)
class Limits:
    """The sizes that an engine was built for.

    With data-parallel attention its devices form several ranks. Each has an equal run of the slots and
    of the pages, and a sequence uses those of one rank. All ranks take every step together.
    """

    max_context: int
    max_sequences: int  # of all ranks together; a multiple of `ranks`
    max_step_tokens: int  # of each rank
    ranks: int = 1

    @property
    def rank_sequences(self) -> int:
        return self.max_sequences // self.ranks


class StepShape(NamedTuple):
    """One compiled size, of one rank. A plan is padded to the smallest that holds each rank's spans."""

    tokens: int
    sequences: int

    def decodes_only(self, limits: Limits) -> bool:
        """A shape with a token for each sequence takes only one-token spans, if a larger one can exist."""
        return self.tokens == self.sequences < limits.max_step_tokens


class History(NamedTuple):
    """What penalties count."""

    tokens: Tokens
    prompt_length: int


class Midway(NamedTuple):
    """A snapshot of the recurrent state inside a span, which so need not end there."""

    length: int  # of the sequence, at that point
    pages: Sequence[int]


class Span(NamedTuple):
    """One sequence's part of a step: compute the KV of positions `start` to `start + length`."""

    slot: int  # the sequence's own row of device-side state, below `max_sequences`
    start: int
    length: int
    # None stands for the one token last sampled in `slot`, which the host may not have seen yet.
    tokens: Sequence[int] | None
    pages: Sequence[int]  # from position 0 to the last that the plan writes, at least
    sampling: Sampling | None  # None in the middle of a prompt, where nothing is sampled
    # With penalties, on the first span that samples in this slot. The runner counts on from there.
    history: History | None = None
    constrained: bool = False  # its draw waits for `Runner.constrain`
    # A slot's recurrent state is zero at position 0. These are the pages of a snapshot, or none.
    restore: Sequence[int] = ()  # copied to the slot before the plan
    save: Sequence[int] = ()  # copied from it after the plan
    midway: Midway | None = None  # in at most `MAX_MIDWAYS` spans of a rank


def smallest_shape(shapes: Sequence[StepShape], limits: Limits, spans: Sequence[Span]) -> StepShape:
    """The one that a plan is padded to. `shapes` are in order."""
    tokens, sequences, slots = [0] * limits.ranks, [0] * limits.ranks, limits.rank_sequences
    for span in spans:
        tokens[span.slot // slots] += span.length
        sequences[span.slot // slots] += 1
    for shape in shapes:
        holds = max(tokens) <= shape.tokens and max(sequences) <= shape.sequences
        if holds and (tokens == sequences or not shape.decodes_only(limits)):
            return shape
    raise ValueError(f"No compiled shape holds {max(tokens)} tokens of {max(sequences)} sequences.")


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One ragged batch. Spans of one token come first, as attention kernels want them.

    With `steps` above 1, every span is one token long and samples freely; each further step feeds
    every sequence the token that it has just sampled, at the next position.
    """

    spans: Sequence[Span]
    steps: int = 1


@dataclass(frozen=True, slots=True)
class StepResult:
    # For each span, a token per step, or none if it does not sample.
    # A negative token says that the logits were not finite.
    tokens: Sequence[Sequence[int]]
    # By the index of each span that asks for them, one for each of its tokens.
    logprobs: Mapping[int, Sequence[Logprobs]] = field(default_factory=dict)
