"""What a trace says, whichever format it came in."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self


class Run(NamedTuple):
    """A stretch of a prompt, from the end of the run before it. Its tokens follow from `key` and position."""

    end: int
    key: int


@dataclass(frozen=True, slots=True)
class Shape:
    """A request's lengths, and what its prompt shares. Tokens past the last run are shared with nothing."""

    prompt_tokens: int
    output_tokens: int
    runs: tuple[Run, ...] = ()

    def scaled(self, scale: float) -> "Shape":
        """Every position moves by the same rule, so prompts still part at the same place."""
        if scale == 1:
            return self
        runs = tuple(Run(int(end * scale), key) for end, key in self.runs)
        return Shape(max(1, int(self.prompt_tokens * scale)), max(1, round(self.output_tokens * scale)), runs)


@dataclass(frozen=True, slots=True)
class Turn:
    shape: Shape
    think_s: float = 0.0  # from the end of the turn before; for a subagent's first, of the parent's turn
    subagents: tuple["Conversation", ...] = ()  # they run beside the turns that follow

    def joined_by(self, subagents: tuple["Conversation", ...]) -> Self:
        return replace(self, subagents=self.subagents + subagents)


Conversation = tuple[Turn, ...]


@dataclass(frozen=True, slots=True)
class TimedRequest:
    at_s: float
    shape: Shape
    conversation: int | None = None  # None where the trace cannot tell


def count_requests(conversation: Conversation) -> int:
    return sum(1 + sum(map(count_requests, turn.subagents)) for turn in conversation)
