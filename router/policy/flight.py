"""One job on its way through the cluster."""

from dataclasses import dataclass
from functools import cached_property

from xxhash import xxh3_64_intdigest

from ekiden.core.hashing import extend_chain, hash_seed
from ekiden.core.messages import Source
from ekiden.core.request import Pace, Request
from ekiden.core.runner import ModelIdentity
from router.generation import Job
from router.policy.worker import Worker

TTFT_AIM = 0.9  # of the target; the rest is for errors of prediction
_REWRITTEN_TOKENS = 64  # 93% of recorded coding agents' turns keep all but this much of the last prompt


@dataclass(eq=False, slots=True)
class Leg:
    """A job's stay on one worker. Each has a new id, so a late message is never taken for another's."""

    id: str
    worker: Worker
    flight: "Flight"
    source: Source | None
    expected_tokens: int
    length: int = 0  # of the sequence that the worker was sent; 0 until it has been
    hands_off: bool = False


class Flight:
    """The legs of a relay: `lending` has passed the baton, `running` has it, `held` waits for it."""

    def __init__(self, key: int, job: Job, identity: ModelIdentity, now: float) -> None:
        self.key = key
        self.job = job
        self.identity = identity
        self.page_size = identity.layout.page_size
        self.tokens = job.prompt[:]  # and all that has been generated
        self.arrived_s = now - job.age_s
        self.first_token_s = 0.0
        self.tpot_s = job.targets.tpot_s
        self.lending: Leg | None = None
        self.running: Leg | None = None
        self.held: Leg | None = None
        self.short_reply = Pace().short_reply
        self.ceiling = 1.0  # the one that it was placed under
        self.late = False  # allowed to miss its TTFT target
        self.cached_tokens = 0
        self.prefill_worker = ""
        self._seed = hash_seed(identity, job.tenant)
        self._hashes = job.chain.of(job.prompt, self._seed, self.page_size)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @cached_property
    def fingerprint(self) -> int:
        """Equal for a request and its retry."""
        return xxh3_64_intdigest(self.job.prompt, xxh3_64_intdigest(self._seed))

    def due_s(self) -> float:
        """When the next token is due."""
        if self.generated:
            return self.first_token_s + self.generated * self.tpot_s
        return self.arrived_s + self.job.targets.ttft_s

    def pace(self, now: float) -> Pace:
        return Pace(self.due_s() - now, self.tpot_s, self.generated, self.short_reply, self.job.targets.batch)

    def hashes(self, length: int) -> list[bytes]:
        """The names of the whole pages within the first `length` tokens."""
        extend_chain(self._hashes, self._seed, self.tokens, length - length % self.page_size, self.page_size)
        return self._hashes[: length // self.page_size]

    def request(self, leg_id: str, now: float) -> Request:
        job, hashes = self.job, tuple(self.hashes(len(self.tokens)))
        tokens = self.tokens[:] if self.generated else job.prompt
        max_length = len(job.prompt) + job.max_tokens
        return Request(
            leg_id,
            tokens,
            max_length,
            job.sampling,
            job.stop_tokens,
            self._seed,
            hashes,
            self.pace(now),
            min_length=len(job.prompt) + job.min_tokens,
            grammar=job.grammar,
            lasting_tokens=_lasting_tokens(job),
            settled_tokens=job.settled_tokens,
        )

    def forget(self, leg: Leg) -> None:
        if leg is self.lending:
            self.lending = None
        elif leg is self.running:
            self.running = None
        else:
            self.held = None


def _lasting_tokens(job: Job) -> int:
    length = len(job.prompt)
    return length - min(_REWRITTEN_TOKENS, length // 8) if job.lasting_tokens is None else job.lasting_tokens
