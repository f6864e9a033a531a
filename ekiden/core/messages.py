"""What routers and workers tell each other.

A hand-off, with the prefill worker P and the decode worker D:

    router → P   Start(hand_off)
    P → router   STARTED
    router → D   Start(held, source=P)    D pulls pages from P as they are computed
    P → router   the first token, PARKED
    router → D   Resume(that token)
    D → router   more tokens
    router → P   Cancel                   P lets go of the pages
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from ekiden.core.request import Request
from ekiden.core.runner import RunnerInfo
from ekiden.core.settings import RoleName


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


@dataclass(frozen=True, slots=True)
class Resume:
    id: str
    tokens: Sequence[int]  # what the source sampled; none if the source was lost


@dataclass(frozen=True, slots=True)
class Park:
    """Stop generating, and keep the pages under a lease for the worker that takes over."""

    id: str


@dataclass(frozen=True, slots=True)
class Cancel:
    id: str


Command: TypeAlias = Start | Resume | Park | Cancel


class Status(IntEnum):
    RUNNING = 0
    STARTED = 1  # a hand-off's first chunk is on the device
    PARKED = 2
    STOP = 3
    LENGTH = 4
    INVALID = 5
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


@dataclass(frozen=True, slots=True)
class CacheChanges:
    stored: Sequence[bytes] = ()
    removed: Sequence[bytes] = ()

    def __bool__(self) -> bool:
        return bool(self.stored or self.removed)


@dataclass(frozen=True, slots=True)
class Load:
    running: int = 0  # sequences that hold pages
    waiting: int = 0
    prefill_tokens: int = 0  # still to be computed, for both
    pages_in_use: int = 0  # pages that are only cached do not count
    leases: int = 0


@dataclass(frozen=True, slots=True)
class Report:
    """One step's news for one router. The first of a connection lists the whole cache."""

    number: int  # counts from 0 on each connection, so that a gap shows
    commands_seen: int  # from this router; `load` takes account of that many
    load: Load
    outputs: Sequence[Output] = ()
    device: CacheChanges = CacheChanges()
    host: CacheChanges = CacheChanges()
    compilations: int = 0
    pulled_bytes: Mapping[str, int] = field(default_factory=dict)  # by transport, since the last report


@dataclass(frozen=True, slots=True)
class Hello:
    """How a worker opens a connection."""

    id: str
    epoch: str  # new each time the worker starts
    role: RoleName
    pid: int
    info: RunnerInfo
