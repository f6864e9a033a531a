"""Shares one scheduler among any number of routers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ekiden.core.messages import Cancel, Command, Drain, Output, Report, Start, Tally
from ekiden.scheduler.scheduler import Scheduler

_DRIFT_S = 0.1  # how late a router hears of a load that changes only because streams grow


@dataclass(eq=False, slots=True)
class Line:
    """One router's connection."""

    deliver: Callable[[Report], None]
    reports: int = 0
    commands_seen: int = 0
    told: object = None
    told_s: float = 0
    told_state: object = None
    outputs: list[Output] = field(default_factory=list)


class Switchboard:
    """Every router hears of the cache and the load. Only a request's own router hears its tokens."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.draining = False
        self._scheduler = scheduler
        self._tally = Tally()
        self._lines: list[Line] = []
        self._owners: dict[str, Line] = {}

    def connect(self, deliver: Callable[[Report], None]) -> Line:
        self._lines.append(Line(deliver))
        return self._lines[-1]

    def disconnect(self, line: Line, now: float) -> None:
        self.receive(line, [Cancel(key) for key, owner in self._owners.items() if owner is line], now)
        self._lines.remove(line)

    def receive(self, line: Line, commands: Iterable[Command], now: float) -> None:
        for command in commands:
            line.commands_seen += 1
            if isinstance(command, Drain):
                self.draining = True
                continue
            if isinstance(command, Tally):
                self._tally += command
                continue
            if isinstance(command, Start):
                self._owners[command.request.id] = line
            elif isinstance(command, Cancel):
                self._owners.pop(command.id, None)
            self._scheduler.handle(command, now)

    def beat(self) -> None:
        """Have the next `report` go to every router, even with nothing new."""
        for line in self._lines:
            line.told = None

    def report(self, now: float, compilations: int, pulled_bytes: Mapping[str, int]) -> None:
        """Send each router what is new to it, if anything is."""
        for output in self._scheduler.take_outputs():
            if owner := self._owners.get(output.id):
                owner.outputs.append(output)
                if output.status and output.status.final:
                    del self._owners[output.id]
        scheduler, tiers = self._scheduler, self._scheduler.cache.tiers
        load, role = scheduler.load(now), scheduler.role.name
        state = load, role, scheduler.costs, scheduler.pacer.prefill_busy_s
        steady = (load._replace(pages_in_use=0, context=0, slack_s=0), role) if load.streams else state
        ranks = [pool.take_changes() for pool in tiers.ranks]
        changes = ranks if any(ranks) else [], tiers.host.take_changes()
        for line in self._lines:
            device, host = changes
            if not line.reports:
                device, host = [pool.contents() for pool in tiers.ranks], tiers.host.contents()
            telling = (line.commands_seen, steady, self.draining, self._tally)
            drifted = now - line.told_s >= _DRIFT_S and line.told_state != state
            if line.outputs or device or host or pulled_bytes or drifted or line.told != telling:
                report = Report(
                    line.reports,
                    line.commands_seen,
                    *state,
                    line.outputs,
                    device,
                    host,
                    compilations,
                    pulled_bytes,
                    self.draining,
                    self._tally,
                )
                line.deliver(report)
                line.reports += 1
                line.outputs, line.told, line.told_s, line.told_state = [], telling, now, state
