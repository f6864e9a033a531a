"""What routers and workers tell each other.

A hand-off, with the prefill worker P and the decode worker D:

    router → D   Start(held)              D makes room, and fetches the history if it lacks that
    D → router   READY
    router → P   Start(hand_off)
    P → router   READY
    router → D   Fetch(source=P)          D pulls pages from P as they are computed
    P → router   the first token, PARKED
    router → D   Resume(that token)
    D → router   READY, then more tokens
    router → P   Cancel                   P lets go of the pages

A move from A to B starts the same way, with A as the source of the history. Then the router sends A
`Park`, and B `Resume` with the tokens since and with A as the source of their pages.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from operator import add
from typing import NamedTuple, TypeAlias

from ekiden.core.request import Logprobs, Pace, Request
from ekiden.core.runner import RunnerInfo
from ekiden.core.settings import RoleName
from ekiden.cost.model import Costs, StepCosts


@dataclass(frozen=True, slots=True)
class Source:
    """A worker that holds, or is computing, the KV of a request's first `tokens` tokens."""

    worker: str
    address: str
    tokens: int


@dataclass(frozen=True, slots=True)
class Start:
    request: Request
    source: Source | None = None
    hand_off: bool = False  # park after the first token
    held: bool = False  # pull, but compute nothing before `Resume`
    expected_tokens: int = 0  # how many the router expects it to find or fetch, for reports of load


@dataclass(frozen=True, slots=True)
class Fetch:
    id: str
    source: Source


@dataclass(frozen=True, slots=True)
class Resume:
    id: str
    tokens: Sequence[int] = field(repr=False)  # generated since `Start`
    pace: Pace
    source: Source | None = None


@dataclass(frozen=True, slots=True)
class Park:
    """Stop generating, and keep the pages under a lease for the worker that takes over."""

    id: str


@dataclass(frozen=True, slots=True)
class Cancel:
    id: str


@dataclass(frozen=True, slots=True)
class SetRole:
    """From the controller. A role that the worker has not compiled is ignored."""

    role: RoleName


@dataclass(frozen=True, slots=True)
class Drain:
    """From then on the worker asks every router to take its requests away. It still serves what it has."""


@dataclass(frozen=True, slots=True)
class Tally:
    """Requests that met their targets, and that were late or refused.

    Only routers know, and the autoscaler hears only workers. So any worker adds these up, and reports them.
    """

    met: int = 0
    missed: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.met + other.met, self.missed + other.missed)


Order: TypeAlias = Start | Fetch | Resume | Park | Cancel | SetRole  # for the scheduler
Command: TypeAlias = Order | Drain | Tally


class Status(IntEnum):
    RUNNING = 0
    READY = 1  # it needs no source any longer; or, for a hand-off, its first chunk is on the device
    PARKED = 2
    STOP = 3
    LENGTH = 4
    INVALID = 5  # the request is at fault, though that may show only midway
    FAILED = 6

    @property
    def final(self) -> bool:
        """Whether the worker has forgotten the request. A parked one still awaits its `Cancel`."""
        return self > Status.PARKED


class Output(NamedTuple):
    id: str
    tokens: Sequence[int] = ()
    status: Status = Status.RUNNING
    cached_tokens: int = 0
    error: str = ""
    logprobs: Sequence[Logprobs] = ()  # one for each token, if the request asks


@dataclass(frozen=True, slots=True)
class CacheChanges:
    stored: Sequence[bytes] = ()
    removed: Sequence[bytes] = ()

    def __bool__(self) -> bool:
        return bool(self.stored or self.removed)


class Load(NamedTuple):
    running: int = 0  # sequences that hold pages
    waiting: int = 0
    pages_in_use: int = 0  # pages that are only cached do not count
    leases: int = 0
    # The rest leaves out batch requests, which give way.
    streams: int = 0  # sequences that decode here, or will
    context: int = 0  # the tokens of those
    tpot_s: float = math.inf  # the tightest of their targets
    slack_s: float = math.inf  # how long they can all be held up
    prefill_tokens: int = 0  # still to be computed
    prefill_s: float = 0  # for those
    urgent_s: float = 0  # the part of that which even a short prompt must wait for

    def plus(self, other: "Load") -> "Load":
        total = Load(*map(add, self, other))
        return total._replace(tpot_s=min(self.tpot_s, other.tpot_s), slack_s=min(self.slack_s, other.slack_s))


@dataclass(frozen=True, slots=True)
class Report:
    """One step's news for one router. The first of a connection lists the whole cache.

    With no news there is still one a second, as a sign of life.
    """

    number: int  # counts from 0 on each connection, so that a gap shows
    commands_seen: int  # from this router; `load` takes account of that many
    load: Load
    role: RoleName
    costs: StepCosts
    prefill_busy_s: float = 0  # spent on prompts' tokens since the worker started, steps' overheads aside
    outputs: Sequence[Output] = ()
    device: Sequence[CacheChanges] = ()  # by rank; empty if none has changed
    host: CacheChanges = CacheChanges()
    compilations: int = 0
    pulled_bytes: Mapping[str, int] = field(default_factory=dict)  # by transport, since the last report
    draining: bool = False
    tally: Tally = Tally()  # since the worker started


@dataclass(frozen=True, slots=True)
class Hello:
    """How a worker opens a connection."""

    id: str
    epoch: str  # new each time the worker starts
    group: str  # equal for workers that share a runtime
    role: RoleName
    pid: int
    info: RunnerInfo
    costs: Costs
