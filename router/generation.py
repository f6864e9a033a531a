"""What the HTTP API asks of the cluster, and what it gets back. Tokens only, no text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

from ekiden.config.schema import Slo
from ekiden.core.hashing import Chain
from ekiden.core.request import Logprobs, Sampling, Tokens


@dataclass(frozen=True, slots=True)
class Targets:
    ttft_s: float = math.inf
    tpot_s: float = math.inf
    batch: bool = False  # no targets, and only capacity that nothing else wants

    @classmethod
    def of(cls, slo: Slo) -> Self:
        return cls((slo.ttft_ms or math.inf) / 1000, (slo.tpot_ms or math.inf) / 1000)

    def miss(self, ttft_s: float, tpot_s: float) -> Literal["slow_ttft", "slow_tpot"] | None:
        """The first target that a reply with these times misses."""
        if ttft_s > self.ttft_s:
            return "slow_ttft"
        return "slow_tpot" if tpot_s > self.tpot_s else None


@dataclass(frozen=True, slots=True)
class Job:
    prompt: Tokens = field(repr=False)
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    tenant: str = ""
    targets: Targets = Targets()
    follows: bool = False  # a later choice of one request, which is admitted or refused with its first
    age_s: float = field(default=0, compare=False)  # since the request arrived, which is when its TTFT began
    min_tokens: int = 0
    grammar: str = field(default="", repr=False)  # as in `Request`
    lasting_tokens: int | None = None  # as in `Request`; None if nothing is known of the next prompt
    settled_tokens: int = 0
    chain: Chain = field(default_factory=Chain, compare=False, repr=False)


class Progress(NamedTuple):
    """The tokens since the last one. A stop token that ends the job is the last of them."""

    tokens: Sequence[int]
    finish: Literal["stop", "length"] | None
    cached_tokens: int
    prefill_worker: str
    decode_worker: str
    logprobs: Sequence[Logprobs] = ()  # one for each token, if the job asks


@dataclass(slots=True)
class Journey:
    """Where a job's time went. It is filled in as the job goes on; a stage that has not ended is None."""

    queued_s: float | None = None  # in the router, until a worker was chosen
    prefill_s: float | None = None  # from then until the first token
    hand_off_s: float | None = None  # from then until the worker that decodes had the KV
    moves: int = 0  # to another worker, with its KV
    recoveries: int = 0  # from the loss of its worker
    cached_tokens: dict[str, int] = field(default_factory=dict)  # by tier: device, host and peer


class JobError(Exception):
    """The job cannot be finished. The message is for the client."""

    def __init__(
        self,
        kind: Literal["invalid", "overloaded", "unavailable", "failed"],
        message: str,
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after_s = retry_after_s


class Generation(Protocol):
    @property
    def journey(self) -> Journey: ...

    async def next(self) -> Progress:
        """Wait for at least one more token. Raises `JobError`."""

    def close(self) -> None:
        """Stop the work, if any is left. Must be called, and may be called again."""


class Backend(Protocol):
    """The cluster behind the API."""

    @property
    def unready_reason(self) -> str | None:
        """Why requests cannot be served now, or None if they can."""

    @property
    def max_context(self) -> int:
        """The longest sequence that every worker can hold. Valid while the cluster is ready."""

    @property
    def waiting(self) -> int:
        """How many jobs wait in the router: for admission, or for a worker in place of a lost one."""

    def generate(self, job: Job) -> Generation:
        """A refusal, like any failure, is raised by the generation."""

    def drain(self, worker_id: str) -> None:
        """Have every router move a worker's requests away, and give it no more."""

    def describe_workers(self) -> list[dict[str, object]]:
        """The rows of `/admin/cluster`."""
