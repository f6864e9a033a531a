"""The workers that this router is connected to."""

from collections import defaultdict
from dataclasses import asdict

from ekiden.core.messages import Hello
from ekiden.core.runner import ModelIdentity
from ekiden.core.settings import RoleName
from ekiden.cost.model import StepCosts, Work
from router.policy.worker import Worker

_STRAGGLER = 1.15  # a worker this much slower than its like really is slow


class Fleet:
    """It serves one model: that of the worker that has been here longest. Others get no requests."""

    def __init__(self, vocab_size: int) -> None:
        self.workers: dict[str, Worker] = {}  # by address
        self.identity: ModelIdentity | None = None
        self._vocab_size = vocab_size

    def ready(self, role: RoleName | None = None) -> list[Worker]:
        return [w for w in self.workers.values() if w.state == "ready" and role in (None, w.role)]

    def add(self, address: str, hello: Hello) -> Worker:
        self.workers[address] = worker = Worker(address, hello)
        self._vet()
        return worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.address]
        self._vet()

    def pool_costs(self) -> None:
        """Like workers get their mean prices, for their noise would outweigh a cached prefix."""
        pools = defaultdict(list)
        for worker in self.workers.values():
            pools[worker.role, worker.limits, worker.hello.costs.links].append(worker)
        for pool in pools.values():
            mean = StepCosts(
                *(sum(prices) / len(pool) for prices in zip(*(w.own_costs for w in pool), strict=True))
            )
            for worker in pool:
                work = Work(worker.load.streams, worker.load.prefill_tokens, worker.load.context)
                straggles = worker.sequences and worker.own_costs.step_s(work) > _STRAGGLER * mean.step_s(
                    work
                )
                worker.costs = worker.own_costs if straggles else mean

    def _vet(self) -> None:
        identities = [worker.hello.info.identity for worker in self.workers.values()]
        if self.identity not in identities:
            self.identity = next((one for one in identities if one.vocab_size == self._vocab_size), None)
        wanted = _flatten(self.identity) if self.identity else {"vocab_size": self._vocab_size}
        for worker, identity in zip(self.workers.values(), identities, strict=True):
            own = _flatten(identity)
            worker.problem = ", ".join(
                f"its {name} is {own[name]} where the cluster's is {value}"
                for name, value in wanted.items()
                if own[name] != value
            )
            if worker.problem:
                worker.state = "incompatible"
            elif worker.state == "incompatible":
                worker.state = "ready"


def _flatten(identity: ModelIdentity) -> dict[str, object]:
    return {**asdict(identity.layout), "vocab_size": identity.vocab_size, "weights digest": identity.weights}
