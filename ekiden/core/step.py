"""All that passes between the scheduler and a runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ekiden.core.request import Logprobs, Sampling, Tokens

MAX_MIDWAYS = 4

# What a draw gives in place of a token.
NOT_FINITE = -1  # the model's logits were not
NONE_ALLOWED = -2  # by its mask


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
    max_guesses: int = 0  # in one span; 0 turns speculation off
    head_guesses: int = 0  # the most that the model's own prediction head gives; 0 if it is not used

    @property
    def rank_sequences(self) -> int:
        return self.max_sequences // self.ranks


class StepShape(NamedTuple):
    """One compiled size, of one rank. A plan is padded to the smallest that holds each rank's spans."""

    tokens: int
    sequences: int
    verifies: bool = False  # it takes only streams, with or without guesses, and draws after every token

    def decodes_only(self, limits: Limits) -> bool:
        """A shape with a token for each sequence takes only one-token spans, if a larger one can exist."""
        return self.tokens == self.sequences < limits.max_step_tokens and not self.verifies


class History(NamedTuple):
    """What penalties count."""

    tokens: Tokens
    prompt_length: int


class Midway(NamedTuple):
    """A snapshot of the recurrent state inside a span, which so need not end there."""

    length: int  # of the sequence, at that point
    pages: Sequence[int]


@dataclass(slots=True)
class Span:
    """One sequence's part of a step: compute the KV of positions `start` to `start + length`.

    Nothing changes it once it is in a plan. It is not frozen only because a step makes hundreds.
    """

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
    # How many of `tokens`, all but the first, are guesses. It draws after each token, and keeps the draws
    # up to the first that is not the next guess. They are those that it would have made one at a time.
    # Its slot then stands as if it had never seen the rest. It saves no snapshot.
    guesses: int = 0
    next_token: int = -1  # after a span that does not sample, for the prediction head

    @property
    def guessed(self) -> tuple[int, ...]:
        return tuple(self.tokens[1:]) if self.tokens and self.guesses else ()


def kept_draws(span: Span, draws: list[int]) -> list[int]:
    """Of a span's draws, one after each guess and one before them, those that count."""
    guesses = span.guessed
    return draws[: 1 + next((at for at, guess in enumerate(guesses) if guess != draws[at]), len(guesses))]


def by_rank(spans: Sequence[Span], limits: Limits) -> Sequence[Sequence[Span]]:
    if limits.ranks == 1:
        return [spans]
    ranks: list[list[Span]] = [[] for _ in range(limits.ranks)]
    slots = limits.rank_sequences
    for span in spans:
        ranks[span.slot // slots].append(span)
    return ranks


def smallest_shape(shapes: Sequence[StepShape], limits: Limits, spans: Sequence[Span]) -> StepShape:
    """The one that a plan is padded to. `shapes` are in order."""
    ranks = by_rank(spans, limits)
    tokens, sequences = [sum([span.length for span in own]) for own in ranks], list(map(len, ranks))
    verifies = tokens != sequences and any(span.guesses for span in spans)
    for shape in shapes:
        holds = (
            max(tokens) <= shape.tokens and max(sequences) <= shape.sequences and shape.verifies == verifies
        )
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
    # How many tokens the prediction head is to guess after each span's last draw. Pages reach that far.
    head_guesses: int = 0

    @property
    def head_reach(self) -> int:
        """How many positions past a span's end the head writes: it reads every guess but its last."""
        return max(0, self.head_guesses - 1)


@dataclass(frozen=True, slots=True)
class StepResult:
    # For each span, a token per step and per right guess, or none if it does not sample.
    # A negative one is `NOT_FINITE` or `NONE_ALLOWED`.
    tokens: Sequence[Sequence[int]]
    # By the index of each span that asks for them, one for each of its tokens.
    logprobs: Mapping[int, Sequence[Logprobs]] = field(default_factory=dict)
    guesses: Sequence[Sequence[int]] = ()  # the head's, for each span; a runner may also give none
