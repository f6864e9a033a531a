"""The workers, as this router knows them."""

from collections import deque
from dataclasses import asdict
from typing import Literal

from ekiden.core.messages import Command, Hello, Load, Report, Start
from ekiden.core.runner import ModelIdentity
from ekiden.core.settings import RoleName
from router.policy.index import PrefixIndex


class Worker:
    def __init__(self, address: str, hello: Hello) -> None:
        self.address = address
        self.hello = hello
        self.id = hello.id
        self.role: RoleName = hello.role
        self.state: Literal["ready", "draining", "incompatible"] = "ready"
        self.problem = ""
        self.load = Load()
        self.compilations = 0
        self._commands_sent = 0
        self._unseen: deque[tuple[int, int]] = deque()  # a Start's number, and the tokens it will compute

    @property
    def sequences(self) -> int:
        """The load as last reported, plus what has been sent since. Likewise `prefill_tokens`."""
        return self.load.running + self.load.waiting + len(self._unseen)

    @property
    def prefill_tokens(self) -> int:
        return self.load.prefill_tokens + sum(tokens for _, tokens in self._unseen)

    def note_sent(self, command: Command, prefill_tokens: int) -> None:
        self._commands_sent += 1
        if isinstance(command, Start):
            self._unseen.append((self._commands_sent, prefill_tokens))

    def note_report(self, report: Report) -> None:
        self.load, self.compilations = report.load, report.compilations
        while self._unseen and self._unseen[0][0] <= report.commands_seen:
            self._unseen.popleft()


class Fleet:
    """It serves one model: that of the worker that has been here longest. Others get no requests."""

    def __init__(self, vocab_size: int) -> None:
        self.workers: dict[str, Worker] = {}  # by address
        self.index = PrefixIndex()
        self.identity: ModelIdentity | None = None
        self._vocab_size = vocab_size

    def ready(self, role: RoleName | None = None) -> list[Worker]:
        return [w for w in self.workers.values() if w.state == "ready" and role in (None, w.role)]

    def add(self, address: str, hello: Hello) -> Worker:
        self.workers[address] = worker = Worker(address, hello)
        self.index.add_worker(address)
        self._vet()
        return worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.address]
        self.index.remove_worker(worker.address)
        self._vet()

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
