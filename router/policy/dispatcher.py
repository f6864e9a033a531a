"""A request's life: admission, hand-off, moves, and recovery when a worker is lost."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from ekiden.core.messages import Command, Drain, Fetch, Output, Park, Report, Resume, Source, Status
from router.generation import Job, JobError, Journey, Progress
from router.policy.admission import Admission, Verdict
from router.policy.fleet import Fleet
from router.policy.flight import Flight, Leg
from router.policy.journal import Journal
from router.policy.legs import Legs
from router.policy.recovery import Recovery
from router.policy.route import Policy, Route
from router.policy.score import Score
from router.policy.worker import Worker

TICK_S = 0.05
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
    """Each method takes one event. `take_effects` then gives what to send, and to whom.

    `ekiden.core.messages` shows the messages of a hand-off and of a move.
    """

    def __init__(
        self, fleet: Fleet, policy: Policy, admission: Admission, router_id: str, restart_wait_s: float = 120
    ) -> None:
        self._fleet = fleet
        self._policy = policy
        self._admission = admission
        self._effects: list[Effect] = []
        self._legs = Legs(router_id, self._tell)
        self._flights: dict[int, Flight] = {}
        self._journals: dict[Flight, Journal] = {}
        self._recovery = Recovery(policy)
        self._score = Score()
        self._restart_wait_s = restart_wait_s
        self._served_s = 0.0  # the last time that a worker was ready, or was lost

    @property
    def waiting(self) -> int:
        return sum(flight.running is None for flight in self._flights.values())

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    def submit(self, key: int, job: Job, now: float) -> Journey:
        """`key` names the job in replies."""
        journey = Journey()
        if self._fleet.identity is None:
            self._effects.append(Reply(key, JobError("unavailable", "No worker is ready.")))
            return journey
        self._flights[key] = flight = Flight(key, job, self._fleet.identity, now)
        self._journals[flight] = Journal(journey, now)
        if refusal := self._recovery.refusal(flight, now):
            self._fail(flight, refusal)
        else:
            self._obey(self._admission.arrive(flight, now), now)
        return journey

    def cancel(self, key: int) -> None:
        if flight := self._flights.pop(key, None):
            del self._journals[flight]
            self._admission.answered(flight)
            self._recovery.forget(flight)
            self._legs.cancel_all(flight)

    def drain(self, worker: Worker) -> None:
        worker.state = "draining"
        self._tell(worker, Drain())

    def tick(self, now: float) -> None:
        """Call about every `TICK_S`."""
        self._fleet.pool_costs()
        if not self._fleet.ready():
            if now - self._served_s > self._restart_wait_s:
                for flight in [flight for flight in self._flights.values() if flight.running is None]:
                    self._fail(flight, _no_worker())
            return
        self._served_s = now
        for worker in self._fleet.workers.values():
            if worker.state == "draining":
                self._evacuate(worker, now)
            elif worker.load.streams and (worker.role == "prefill" or self._policy.is_overloaded(worker)):
                self._move_streams(worker, now, urgently=False)
        self._review(now)
        if tally := self._score.take(now):
            self._tell(self._fleet.ready()[0], tally)

    def on_report(self, worker: Worker, report: Report, now: float) -> None:
        streams = worker.load.streams
        worker.note_report(report)
        for output in report.outputs:
            if leg := self._legs.by_id.get(output.id):
                if output.status is Status.READY:
                    self._on_ready(leg, now)
                else:
                    self._on_output(leg, output, now)
        if worker.load.streams < streams and self._fleet.ready():
            self._review(now)

    def on_worker_lost(self, worker: Worker, now: float) -> None:
        lost = self._legs.on(worker)
        orphans = [leg for leg in lost if leg is leg.flight.running]
        unstarted = [leg.flight.running for leg in lost if leg is leg.flight.held]
        for leg in lost:
            self._legs.forget(leg)
        self._fleet.remove(worker)
        self._served_s = now
        for running in unstarted:
            self._start_if_waiting(running, now)
        for leg in orphans:
            self._strand(leg.flight, now, suspected=leg.length > 0 and worker.state == "ready")

    def _strand(self, flight: Flight, now: float, *, suspected: bool) -> None:
        """Whatever its other legs have pulled stays in their caches, where the next route finds it."""
        self._legs.cancel_all(flight)
        self._journals[flight].journey.recoveries += 1
        if error := self._recovery.strand(flight, now, suspected=suspected):
            self._fail(flight, error)

    def _review(self, now: float) -> None:
        self._obey(self._recovery.review(now), now)
        self._obey(self._admission.review(now), now)

    def _obey(self, verdicts: Iterable[Verdict], now: float) -> None:
        for flight, verdict in verdicts:
            if isinstance(verdict, JobError):
                self._fail(flight, verdict)
            else:
                self._launch(flight, verdict, now)

    def _launch(self, flight: Flight, route: Route, now: float) -> None:
        if flight.identity != self._fleet.identity:
            self._fail(flight, _no_worker())
            return
        self._journals[flight].launched(flight, route.prefill, now)
        flight.running = self._legs.open(flight, route.prefill, now, computes=True, decodes=not route.decode)
        # The decode worker goes first, so that a first token is never followed by a wait for room.
        if route.decode and flight.job.max_tokens - flight.generated > 1:
            flight.held = self._legs.open(flight, route.decode, now, computes=False, decodes=True)
            giver, taker = route.prefill.worker, route.decode.worker
            taker.book_pull(
                giver, taker.link_from(giver).pull_s(len(flight.tokens) - route.decode.tokens), now
            )
        self._legs.start(flight.held or flight.running, now)

    def _start_if_waiting(self, running: Leg | None, now: float) -> None:
        """For when the leg that was to be ready first is gone."""
        if running and not running.length:
            self._legs.start(running, now)

    def _on_ready(self, leg: Leg, now: float) -> None:
        running, held = leg.flight.running, leg.flight.held
        if leg is running:
            self._legs.cancel(leg.flight.lending)  # the acknowledgement
            self._journals[leg.flight].decoding(now)
        if not (running and held):
            return
        if leg is running:
            self._legs.send(held, Fetch(held.id, _source(running.worker, running.length)))
        elif not running.length:
            self._legs.start(running, now)
        else:
            self._legs.send(running, Park(running.id))

    def _on_output(self, leg: Leg, output: Output, now: float) -> None:
        flight, status = leg.flight, output.status
        if status.final:
            self._legs.forget(leg)
            if kind := _ERRORS.get(status):
                self._fail(flight, JobError(kind, f"Worker {leg.worker.id}: {output.error}."))
                return
        if len(flight.tokens) == leg.length:
            leg.worker.index.stop_expecting(leg.id)
            if not flight.generated:
                self._admission.answered(flight)
                flight.first_token_s, flight.prefill_worker = now, leg.worker.id
                flight.cached_tokens = self._journals[flight].first_token(
                    output.cached_tokens, now, hands_off=leg.hands_off
                )
            else:
                self._journals[flight].decoding(now)
        flight.tokens.extend(output.tokens)
        if flight.lending:
            self._legs.cancel(flight.lending)
        if status is Status.PARKED:
            self._take_over(flight, leg, now)

        if output.tokens and flight.key in self._flights:
            decoder = flight.running or flight.held or leg
            finish = _FINISHES.get(status)
            progress = Progress(
                output.tokens,
                finish,
                flight.cached_tokens,
                flight.prefill_worker,
                decoder.worker.id,
                output.logprobs,
            )
            self._effects.append(Reply(flight.key, progress))
            if finish:
                self.cancel(flight.key)
                self._admission.finished(flight, now)
                self._score.note_finished(flight, now)

    def _take_over(self, flight: Flight, parked: Leg, now: float) -> None:
        flight.lending, flight.running = parked, None
        if leg := flight.held:
            flight.running, flight.held = leg, None
            self._journals[flight].journey.moves += not parked.hands_off
            source = None if parked.hands_off else _source(parked.worker, len(flight.tokens) - 1)
            self._legs.send(leg, Resume(leg.id, flight.tokens[leg.length :], flight.pace(now), source))
        elif route := self._policy.new_home(flight, now):
            # The worker that was to take over is gone. The next finds the pages in the cache.
            self._legs.cancel(parked)
            self._launch(flight, route, now)
        else:
            self._strand(flight, now, suspected=False)

    def _evacuate(self, worker: Worker, now: float) -> None:
        """A prompt starts again elsewhere, and pulls what is computed. With nowhere to go, a job stays."""
        if not self._fleet.ready("decode"):
            return
        for leg in self._legs.on(worker):
            flight = leg.flight
            if leg is flight.held:
                self._legs.cancel(leg)
                self._start_if_waiting(flight.running, now)
            elif (
                leg is flight.running and not flight.generated and (route := self._policy.route(flight, now))
            ):
                self._legs.cancel_all(flight)
                self._launch(flight, route, now)
        self._move_streams(worker, now, urgently=True)

    def _move_streams(self, worker: Worker, now: float, *, urgently: bool) -> None:
        """All of them if `urgently`. Otherwise one at a time, and only to a worker that has room."""
        flights = [
            leg.flight for leg in self._legs.on(worker) if leg is leg.flight.running and not leg.hands_off
        ]
        movable = [flight for flight in flights if flight.generated and not (flight.held or flight.lending)]
        if not urgently:
            moving = any(flight.held for flight in flights)
            movable = [] if moving else sorted(movable, key=lambda flight: len(flight.tokens))[:1]
        for flight in movable:
            route = self._policy.new_home(flight, now)
            if route and (urgently or route.fits):
                flight.held = self._legs.open(flight, route.prefill, now, computes=False, decodes=True)
                self._legs.start(flight.held, now)

    def _tell(self, worker: Worker, command: Command) -> None:
        worker.note_sent(command)
        self._effects.append(Send(worker, command))

    def _fail(self, flight: Flight, error: JobError) -> None:
        if error.kind == "overloaded":
            self._score.note_refused(flight)
        self._effects.append(Reply(flight.key, error))
        self.cancel(flight.key)


def _no_worker() -> JobError:
    return JobError("unavailable", "No worker is left to run this request.")


def _source(worker: Worker, tokens: int) -> Source:
    return Source(worker.id, worker.address, tokens)
