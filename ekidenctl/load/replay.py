"""What a driver sees of a workload.

It sends `warm_up()` and waits, starts its clock at zero, and sends each call of `begin()` at its time. When a
call is over, whether finished, failed or refused for good, `after()` gives the calls that follow from it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ekiden.core.errors import EkidenError
from ekiden.core.request import Tokens
from ekidenctl.load.script import Shape
from ekidenctl.load.tokens import Namespace, mix

MAX_PROMPT_TOKENS = 256_000


@dataclass(frozen=True, slots=True)
class ReplaySettings:
    load: float  # live agents or clients; for a timed trace, a multiple of the recorded rate
    until_s: float  # a timed trace repeats up to this time
    vocab_size: int
    max_context: int | None = None
    seed: int = 0
    scale: float = 1.0  # of all lengths
    nonce: int = 0  # changes the tokens and nothing else, so that a run finds nothing cached by the last

    def fit(self, shape: Shape) -> Shape | None:
        """The request as it is sent, or None if it is left out."""
        scaled = shape.scaled(self.scale)
        too_long = (
            self.max_context is not None and scaled.prompt_tokens + scaled.output_tokens > self.max_context
        )
        return None if too_long or shape.prompt_tokens > MAX_PROMPT_TOKENS else scaled

    def nothing_fits(self) -> EkidenError:
        if self.max_context is None:
            return EkidenError(f"Every prompt of the workload is over {MAX_PROMPT_TOKENS:,} tokens.")
        return EkidenError(
            f"No request of the workload fits a context of {self.max_context:,} tokens. "
            "Shrink the lengths with --scale, or serve a longer context."
        )

    def namespace(self, name: str) -> Namespace:
        return Namespace(self.vocab_size, mix(self.nonce, self.seed, name))


class Call:
    """One request. It is small: the prompt is made on demand."""

    def __init__(
        self, id: str, conversation: str, shape: Shape, namespace: Namespace, *, retries: bool
    ) -> None:
        self.id = id  # unique within a replay, and the same at any load and speed
        self.conversation = conversation
        self.prompt_tokens = shape.prompt_tokens
        self.output_tokens = shape.output_tokens
        self.reusable_tokens = namespace.remember(shape)  # what a cache with no limit would hold
        self.retries = retries  # whether it comes back after a refusal's Retry-After
        self._shape = shape
        self._namespace = namespace

    def prompt(self) -> Tokens:
        return self._namespace.expand(self._shape, mix(self.id))


class Arrival(NamedTuple):
    at_s: float
    call: Call


class Replay(Protocol):
    left_out: int  # of the workload's requests, how many are too long to be sent

    def warm_up(self) -> list[Call]:
        """One-token calls, not to be measured, that put each agent's history in the cache."""

    def begin(self) -> Iterable[Arrival]:
        """The arrivals that wait for no reply, in the order of time. There is an end to them."""

    def after(self, call: Call, now: float) -> Iterable[Arrival]:
        """The arrivals that waited for this call, which is over. Not for the calls of `warm_up`."""
