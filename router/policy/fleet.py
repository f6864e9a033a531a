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
        if hello.info.identity != self.identity:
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
            mean = _mean_costs(pool)
            alike = [worker for worker in pool if not _straggles(worker, mean)] or pool
            mean = mean if len(alike) == len(pool) else _mean_costs(alike)
            for worker in pool:
                worker.costs = worker.own_costs
            for worker in alike:
                worker.costs = mean

    def _vet(self) -> None:
        identities = [worker.hello.info.identity for worker in self.workers.values()]
        if self.identity not in identities:
            self.identity = next((one for one in identities if one.vocab_size == self._vocab_size), None)
        wanted = _flatten(self.identity) if self.identity else {"vocab_size": self._vocab_size}
        for worker, identity in zip(self.workers.values(), identities, strict=True):
            own = wanted if identity == self.identity else _flatten(identity)
            worker.problem = ", ".join(
                f"its {name} is {own[name]} where the cluster's is {value}"
                for name, value in wanted.items()
                if own[name] != value
            )
            if worker.problem:
                worker.state = "incompatible"
            elif worker.state == "incompatible":
                worker.state = "ready"


def _mean_costs(workers: list[Worker]) -> StepCosts:
    return StepCosts(
        *(sum(prices) / len(workers) for prices in zip(*(w.own_costs for w in workers), strict=True))
    )


def _straggles(worker: Worker, usual: StepCosts) -> bool:
    """An idle worker's prices may be stale, so it gets another chance."""
    work = Work(worker.load.streams, worker.load.prefill_tokens, worker.load.context)
    return worker.sequences > 0 and worker.own_costs.step_s(work) > _STRAGGLER * usual.step_s(work)


def _flatten(identity: ModelIdentity) -> dict[str, object]:
    return {**asdict(identity.layout), "vocab_size": identity.vocab_size, "weights digest": identity.weights}
