"""One job on its way through the cluster."""

from dataclasses import dataclass

from ekiden.core.hashing import extend_chain, hash_seed
from ekiden.core.request import Request
from ekiden.core.runner import ModelIdentity
from router.generation import Job
from router.policy.fleet import Worker


@dataclass(eq=False, slots=True)
class Leg:
    """A job's stay on one worker. Each has a new id, so a late message is never taken for another's."""

    id: str
    worker: Worker
    flight: "Flight"
    expected: list[bytes]  # the pages that the index counts on for it


class Flight:
    """The legs of a relay: `lending` has passed the baton, `running` has it, `held` waits for it."""

    def __init__(self, key: int, job: Job, identity: ModelIdentity) -> None:
        self.key = key
        self.job = job
        self.identity = identity
        self.tokens = job.prompt[:]  # and all that has been generated
        self.lending: Leg | None = None
        self.running: Leg | None = None
        self.held: Leg | None = None
        self.next_worker: Worker | None = None  # where it goes when `running` parks
        self.losses = 0
        self.cached_tokens = 0
        self.prefill_worker = ""
        self._seed = hash_seed(identity, job.tenant)
        self._hashes: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    def hashes(self, length: int) -> list[bytes]:
        """The names of the whole pages within the first `length` tokens."""
        page_size = self.identity.layout.page_size
        extend_chain(self._hashes, self._seed, self.tokens, length - length % page_size, page_size)
        return self._hashes[: length // page_size]

    def request(self, leg_id: str) -> Request:
        job, hashes = self.job, tuple(self.hashes(len(self.tokens)))
        max_length = len(job.prompt) + job.max_tokens
        return Request(leg_id, self.tokens[:], max_length, job.sampling, job.stop_tokens, self._seed, hashes)

    def forget(self, leg: Leg) -> None:
        if leg is self.lending:
            self.lending = None
        elif leg is self.running:
            self.running = None
        else:
            self.held = None
