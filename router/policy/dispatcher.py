"""A request's life: placement, hand-off, moves, and recovery when a worker is lost."""

from itertools import count
from typing import Literal, NamedTuple, TypeAlias

from ekiden.core.messages import Cancel, Command, Output, Park, Report, Resume, Source, Start, Status
from router.generation import Job, JobError, Progress
from router.policy.fleet import Fleet, Worker
from router.policy.flight import Flight, Leg
from router.policy.placement import Route, place

_MAX_LOSSES = 3  # a request that crashes each worker it reaches must not take the whole pool
_FINISHES: dict[Status, Literal["stop", "length"]] = {Status.STOP: "stop", Status.LENGTH: "length"}
_ERRORS: dict[Status, Literal["invalid", "failed"]] = {Status.INVALID: "invalid", Status.FAILED: "failed"}


class Send(NamedTuple):
    worker: Worker
    command: Command


class Reply(NamedTuple):
    key: int
    news: Progress | JobError


Effect: TypeAlias = Send | Reply


class Dispatcher:
    """Each method takes one event. `take_effects` then gives what to send, and to whom."""

    def __init__(self, fleet: Fleet, router_id: str, max_queue: int) -> None:
        self.fleet = fleet
        self._leg_ids = (f"{router_id}-{number}" for number in count())
        self._max_queue = max_queue
        self._flights: dict[int, Flight] = {}
        self._queued: set[int] = set()  # flights with no token yet
        self._legs: dict[str, Leg] = {}
        self._effects: list[Effect] = []

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    def submit(self, key: int, job: Job) -> None:
        """`key` names the job in replies. Raises `JobError` if the job is refused."""
        if self.fleet.identity is None:
            raise JobError("unavailable", "No worker is ready.")
        if len(self._queued) >= self._max_queue:
            raise JobError("overloaded", f"The queue is full: {self._max_queue} requests are waiting.")
        self._flights[key] = flight = Flight(key, job, self.fleet.identity)
        self._queued.add(key)
        self._launch(flight)

    def cancel(self, key: int) -> None:
        if flight := self._flights.pop(key, None):
            self._queued.discard(key)
            for leg in (flight.lending, flight.running, flight.held):
                self._drop(leg)

    def drain(self, worker: Worker) -> None:
        """Give a worker nothing new, and move its streams to others, with their KV."""
        worker.state = "draining"
        for leg in list(self._legs.values()):
            if leg.worker is worker:
                self._move_on(leg)

    def on_report(self, worker: Worker, report: Report) -> None:
        worker.note_report(report)
        self.fleet.index.update(worker.address, report.device, report.host)
        for output in report.outputs:
            leg = self._legs.get(output.id)
            if leg is None:
                continue
            if output.status is Status.STARTED:
                self._prepare_hand_off(leg)
            else:
                self._on_output(leg, output)

    def on_worker_lost(self, worker: Worker) -> None:
        lost = [leg for leg in self._legs.values() if leg.worker is worker]
        orphans = [leg.flight for leg in lost if leg is leg.flight.running]
        for leg in lost:
            self._forget(leg)
        self.fleet.remove(worker)
        for flight in orphans:
            flight.losses += 1
            if flight.losses == _MAX_LOSSES:
                self._fail(
                    flight, JobError("failed", f"{_MAX_LOSSES} workers died while running this request.")
                )
            elif flight.held:
                self._pass_baton(flight, Resume(flight.held.id, ()))
            else:
                self._launch(flight)

    def _route(self, flight: Flight) -> Route | None:
        """Fails the flight if there is none."""
        length, page_size = len(flight.tokens), flight.identity.layout.page_size
        same_model = flight.identity == self.fleet.identity
        route = place(self.fleet, flight.hashes(length - 1), length, page_size) if same_model else None
        if route is None:
            self._fail(flight, JobError("unavailable", "No worker is left to run this request."))
        return route

    def _launch(self, flight: Flight) -> None:
        if route := self._route(flight):
            hand_off = route.prefill is not route.decode and flight.job.max_tokens - flight.generated > 1
            flight.next_worker = route.decode if hand_off else None
            start = Start(flight.request(next(self._leg_ids)), route.source, hand_off=hand_off)
            flight.running = self._start(flight, route.prefill, start, route.new_tokens)

    def _prepare_hand_off(self, leg: Leg) -> None:
        """The prefill has begun, so the decode worker can take its pages as they are made."""
        flight, worker = leg.flight, leg.flight.next_worker
        if worker and self._is_ready(worker) and leg is flight.running:
            source = Source(leg.worker.id, leg.worker.address, len(flight.tokens))
            flight.held = self._start(
                flight, worker, Start(flight.request(next(self._leg_ids)), source, held=True)
            )

    def _on_output(self, leg: Leg, output: Output) -> None:
        flight, status = leg.flight, output.status
        if status.final:
            self._forget(leg)
        elif leg.expected:
            self._unexpect(leg)
        if kind := _ERRORS.get(status):
            self._fail(flight, JobError(kind, f"Worker {leg.worker.id}: {output.error}."))
            return

        if output.tokens:
            if not flight.generated:
                self._queued.discard(flight.key)
                flight.cached_tokens, flight.prefill_worker = output.cached_tokens, leg.worker.id
            flight.tokens.extend(output.tokens)
        if flight.lending:
            self._drop(flight.lending)  # the acknowledgement: this worker needs its pages no longer
        if status is Status.PARKED and not self._take_over(flight, leg, output):
            return

        if output.tokens:
            finish = _FINISHES.get(status)
            decoder = flight.running.worker if flight.running else flight.next_worker or leg.worker
            progress = Progress(
                output.tokens, finish, flight.cached_tokens, flight.prefill_worker, decoder.id
            )
            self._effects.append(Reply(flight.key, progress))
        if status.final:
            self.cancel(flight.key)
        elif flight.running and flight.running.worker.state == "draining":
            self._move_on(flight.running)

    def _take_over(self, flight: Flight, parked: Leg, output: Output) -> bool:
        flight.lending, flight.running = parked, None
        if flight.held:
            self._pass_baton(flight, Resume(flight.held.id, output.tokens))
        elif route := self._route(flight):
            source = Source(parked.worker.id, parked.worker.address, len(flight.tokens) - 1)
            start = Start(
                flight.request(next(self._leg_ids)), source if route.decode is not parked.worker else None
            )
            flight.running, flight.next_worker = self._start(flight, route.decode, start), None
        return flight.running is not None

    def _pass_baton(self, flight: Flight, resume: Resume) -> None:
        assert flight.held
        flight.running, flight.held, flight.next_worker = flight.held, None, None
        self._send(flight.running.worker, resume)

    def _move_on(self, leg: Leg) -> None:
        flight = leg.flight
        streaming = leg is flight.running and flight.generated and flight.next_worker is None
        if streaming and (others := self.fleet.ready("decode")):
            flight.next_worker = others[0]
            self._send(leg.worker, Park(leg.id))

    def _start(self, flight: Flight, worker: Worker, start: Start, new_tokens: int = 0) -> Leg:
        leg = Leg(start.request.id, worker, flight, list(start.request.page_hashes))
        self._legs[leg.id] = leg
        self.fleet.index.expect(worker.address, leg.expected)
        self._send(worker, start, new_tokens)
        return leg

    def _fail(self, flight: Flight, error: JobError) -> None:
        self._effects.append(Reply(flight.key, error))
        self.cancel(flight.key)

    def _drop(self, leg: Leg | None) -> None:
        if leg:
            self._forget(leg)
            self._send(leg.worker, Cancel(leg.id))

    def _forget(self, leg: Leg) -> None:
        del self._legs[leg.id]
        self._unexpect(leg)
        leg.flight.forget(leg)

    def _unexpect(self, leg: Leg) -> None:
        self.fleet.index.unexpect(leg.worker.address, leg.expected)
        leg.expected = []

    def _is_ready(self, worker: Worker) -> bool:
        return worker.state == "ready" and self.fleet.workers.get(worker.address) is worker

    def _send(self, worker: Worker, command: Command, new_tokens: int = 0) -> None:
        worker.note_sent(command, new_tokens)
        self._effects.append(Send(worker, command))
