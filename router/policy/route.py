"""What a placement policy decides."""

from typing import NamedTuple, Protocol

from router.policy.flight import Flight
from router.policy.index import Match
from router.policy.worker import Worker


class Supply(NamedTuple):
    """How a worker comes by as much of a request's prefix as it will have without computing."""

    worker: Worker
    found: Match  # there, before any pull
    tokens: int
    time_s: float = 0
    lender: Worker | None = None
    link_s: float = 0  # how long the pull from `lender` occupies the link


class Route(NamedTuple):
    prefill: Supply
    decode: Supply | None = None  # None if the prefill worker decodes too
    fits: bool = True  # whether the decode worker has room for one more stream within its targets
    ttft_s: float = 0  # predicted, from now
    idle_ttft_s: float = 0  # the part of that which is not due to load
    work_s: float = 0  # what it is likely to take of a worker's time in all


class Policy(Protocol):
    def route(self, flight: Flight, now: float) -> Route | None:
        """None if no worker is ready."""

    def new_home(self, flight: Flight, now: float) -> Route | None:
        """Another decode worker for a running stream."""

    def is_overloaded(self, worker: Worker) -> bool:
        """Whether its streams will miss their targets unless some move."""

    def note_finished(self, flight: Flight, now: float) -> None: ...
