"""What happened to each request. Every event costs O(1), since a simulation sends millions."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from ekidenctl.load.replay import Call
from router.generation import Targets

GAP_BINS_PER_S = 10_000


@dataclass(frozen=True, slots=True)
class Window:
    """Requests that arrive after the ramp and within the duration are measured.

    The load goes on while they drain. To stop with the window would spare the last ones their competition,
    and to count only those that had finished would drop the slowest.
    """

    ramp_s: float
    duration_s: float
    drain_s: float

    @property
    def end_s(self) -> float:
        return self.ramp_s + self.duration_s

    @property
    def deadline_s(self) -> float:
        return self.end_s + self.drain_s

    def holds(self, at_s: float) -> bool:
        return self.ramp_s <= at_s < self.end_s


@dataclass(slots=True, eq=False)
class Record:
    arrived_s: float
    measured: bool
    prompt_tokens: int
    reusable_tokens: int
    retries: bool
    outcome: Literal["open", "finished", "refused", "failed"] = "open"
    refusals: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    first_token_s: float = 0.0  # these two mean nothing until there are output tokens
    last_token_s: float = 0.0
    finished_s: float = 0.0

    @property
    def ttft_s(self) -> float:
        return self.first_token_s - self.arrived_s

    @property
    def tpot_s(self) -> float:
        return (self.last_token_s - self.first_token_s) / max(1, self.output_tokens - 1)

    def attains(self, targets: Targets) -> bool:
        return self.outcome == "finished" and not targets.miss(self.ttft_s, self.tpot_s)


class Recorder:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.measured: list[Record] = []  # arrived within the window
        self.served: list[Record] = []  # finished within it, whenever they arrived
        self.gaps: defaultdict[int, int] = defaultdict(int)  # between the tokens of measured requests, by bin
        self.open = 0  # measured requests that are not over

    def arrived(self, call: Call, now: float) -> Record:
        """Once for a call, however often it is retried. The other events take the record."""
        record = Record(now, self.window.holds(now), call.prompt_tokens, call.reusable_tokens, call.retries)
        if record.measured:
            self.measured.append(record)
            self.open += 1
        return record

    def refused(self, record: Record) -> None:
        """The request is over, unless it retries."""
        record.refusals += 1
        if not record.retries:
            record.outcome = "refused"
            self.open -= record.measured

    def tokens(self, record: Record, now: float, count: int = 1, apart_s: float = 0) -> None:
        """The last of `count` tokens arrives now. Tokens that arrive together are no time apart."""
        first_s = now - (count - 1) * apart_s
        if not record.output_tokens:
            record.first_token_s = first_s
        elif record.measured:
            self.gaps[int((first_s - record.last_token_s) * GAP_BINS_PER_S + 0.5)] += 1
        if count > 1 and record.measured:
            self.gaps[int(apart_s * GAP_BINS_PER_S + 0.5)] += count - 1
        record.last_token_s = now
        record.output_tokens += count

    def recount(self, record: Record, output_tokens: int) -> None:
        """For a client that counts chunks, and learns at the end how many tokens they held."""
        if record.measured:
            self.gaps[0] += max(0, output_tokens - record.output_tokens)
        record.output_tokens = max(1, output_tokens)

    def finished(self, record: Record, now: float, cached_tokens: int | None) -> None:
        """It follows the request's last tokens. `cached_tokens` is None if the server does not say."""
        record.outcome, record.finished_s, record.cached_tokens = "finished", now, cached_tokens
        self.open -= record.measured
        if self.window.holds(now):
            self.served.append(record)

    def failed(self, record: Record) -> None:
        record.outcome = "failed"
        self.open -= record.measured

    def done(self, now: float) -> bool:
        """Whether the run can stop: the window is over, and its requests are too or have run out of time."""
        return now >= (self.window.deadline_s if self.open else self.window.end_s)
