"""Opens and closes a flight's stays on workers, and keeps the books on each."""

from collections.abc import Callable
from itertools import count

from ekiden.core.messages import Cancel, Command, Load, Source, Start
from ekiden.scheduler.deadlines import is_short
from router.policy.flight import Flight, Leg
from router.policy.route import Supply
from router.policy.worker import Worker


class Legs:
    def __init__(self, router_id: str, send: Callable[[Worker, Command], None]) -> None:
        self.by_id: dict[str, Leg] = {}
        self._by_worker: dict[Worker, dict[Leg, None]] = {}
        self._ids = (f"{router_id}-{number}" for number in count())
        self._send = send

    def on(self, worker: Worker) -> list[Leg]:
        return list(self._by_worker.get(worker, ()))

    def open(self, flight: Flight, supply: Supply, now: float, *, computes: bool, decodes: bool) -> Leg:
        """Count it against the worker from now, though it may be started later."""
        worker, lender, length = supply.worker, supply.lender, len(flight.tokens)
        source = Source(lender.id, lender.address, supply.tokens) if lender else None
        leg = Leg(next(self._ids), worker, flight, source, supply.tokens, hands_off=not decodes)
        self.by_id[leg.id] = leg
        self._by_worker.setdefault(worker, {})[leg] = None
        if lender:
            worker.book_pull(lender, supply.link_s, now)

        load = Load(waiting=1, pages_in_use=length // flight.page_size)
        if computes and not flight.job.targets.batch:
            worker.index.expect(leg.id, flight.hashes(length))
            work_s = worker.prefill_s(supply.tokens, length)
            urgent_s = work_s * is_short(work_s, flight.due_s() - now)
            load = load._replace(prefill_tokens=length - supply.tokens, prefill_s=work_s, urgent_s=urgent_s)
        if decodes and not flight.job.targets.batch:
            load = load._replace(streams=1, context=length, tpot_s=flight.tpot_s)
        worker.book(leg.id, load)
        return leg

    def start(self, leg: Leg, now: float) -> None:
        flight = leg.flight
        leg.length = len(flight.tokens)
        request = flight.request(leg.id, now)
        self.send(leg, Start(request, leg.source, leg.hands_off, leg is flight.held, leg.expected_tokens))

    def send(self, leg: Leg, command: Command) -> None:
        self._send(leg.worker, command)

    def cancel(self, leg: Leg | None) -> None:
        if leg:
            self.forget(leg)
            if leg.length:
                self.send(leg, Cancel(leg.id))

    def cancel_all(self, flight: Flight) -> None:
        for leg in (flight.lending, flight.running, flight.held):
            self.cancel(leg)

    def forget(self, leg: Leg) -> None:
        del self.by_id[leg.id], self._by_worker[leg.worker][leg]
        if not self._by_worker[leg.worker]:
            del self._by_worker[leg.worker]
        leg.worker.unbook(leg.id)
        leg.worker.index.stop_expecting(leg.id)
        leg.flight.forget(leg)
