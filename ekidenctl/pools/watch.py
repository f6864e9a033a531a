"""What the workers report. The controller listens as a router does, and sends no requests."""

from dataclasses import replace

from ekiden.core.messages import CacheChanges, Hello, Report
from router.link import Links
from router.policy.worker import Worker


class Watch:
    def __init__(self) -> None:
        self.links = Links(self)
        self.workers: dict[str, Worker] = {}  # by address, from their first report
        self._greeted: dict[str, Worker] = {}

    def on_hello(self, address: str, hello: Hello) -> bool:
        self._greeted[address] = Worker(address, hello)
        return True

    def on_report(self, address: str, report: Report) -> None:
        worker = self.workers[address] = self._greeted[address]
        worker.note_report(replace(report, device=(), host=CacheChanges()))

    def on_lost(self, address: str) -> None:
        del self._greeted[address]
        self.workers.pop(address, None)
