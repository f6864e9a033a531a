"""One worker, as this router knows it."""

from collections import deque
from typing import Literal

from ekiden.core.ledger import Ledger
from ekiden.core.messages import Command, Hello, Load, Report, Start, Tally
from ekiden.core.settings import RoleName
from ekiden.cost.model import Link
from router.policy.index import PrefixIndex


class Worker:
    def __init__(self, address: str, hello: Hello) -> None:
        self.address = address
        self.hello = hello
        self.id = hello.id
        self.limits = hello.info.limits
        self.role: RoleName = hello.role
        self.state: Literal["ready", "draining", "incompatible"] = "ready"
        self.problem = ""
        self.index = PrefixIndex(self.limits.ranks, hello.info.identity.layout.snapshot_pages)
        self.own_costs = hello.costs.step  # as it has measured them
        self.costs = hello.costs.step  # as the router reckons with them
        self.reported = Load()
        self.load = Load()  # as reported, plus what this router has given it since
        self.compilations = 0
        self.tally = Tally()
        self.prefill_busy_s = 0.0
        self.sending_until_s = 0.0  # when its links are free of the pulls that this router has ordered
        self.receiving_until_s = 0.0
        self._commands_sent = self._commands_seen = 0
        self._bookings = Ledger()
        self._unseen: deque[tuple[int, str]] = deque()  # the number of each Start, and its request

    @property
    def sequences(self) -> int:
        return self.load.running + self.load.waiting

    @property
    def unanswered(self) -> int:
        """How many of this router's commands its reports do not reflect yet."""
        return self._commands_sent - self._commands_seen

    @property
    def running_step_s(self) -> float:
        """The longest that prompts can keep its present step running."""
        return min(self.load.prefill_s, self.prefill_s(0, self.limits.max_step_tokens))

    def prefill_s(self, cached: int, length: int) -> float:
        """To compute the rest of a prompt, with the device to itself."""
        return self.costs.prefill_s(cached, length - cached, self.limits.max_step_tokens)

    def link_from(self, other: "Worker") -> Link:
        links = self.hello.costs.links
        return links.group if other.hello.group == self.hello.group else links.network

    def book(self, request_id: str, load: Load) -> None:
        """Count a request's load until the worker's own reports do."""
        self._bookings.enter(request_id, load)
        self.load = self.load.plus(load)

    def book_pull(self, lender: "Worker", link_s: float, now: float) -> None:
        lender.sending_until_s = max(lender.sending_until_s, now) + link_s
        self.receiving_until_s = max(self.receiving_until_s, now) + link_s

    def unbook(self, request_id: str) -> None:
        if self._bookings.strike(request_id):
            self._add_up()

    def note_sent(self, command: Command) -> None:
        self._commands_sent += 1
        if isinstance(command, Start):
            self._unseen.append((self._commands_sent, command.request.id))

    def note_report(self, report: Report) -> None:
        self.reported, self.role, self.own_costs = report.load, report.role, report.costs
        self.compilations, self.prefill_busy_s = report.compilations, report.prefill_busy_s
        self.tally = report.tally
        if report.draining and self.state == "ready":
            self.state = "draining"
        if report.device or report.host:
            self.index.update(report.device, report.host)
        self._commands_seen = report.commands_seen
        while self._unseen and self._unseen[0][0] <= report.commands_seen:
            self._bookings.strike(self._unseen.popleft()[1])
        self._add_up()

    def _add_up(self) -> None:
        self.load = self.reported.plus(self._bookings.total) if self._bookings else self.reported
