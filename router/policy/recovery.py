"""When a job whose worker was lost starts again, and when it is given up on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from router.generation import JobError
from router.policy.admission import Verdict
from router.policy.flight import Flight
from router.policy.route import Policy
from router.policy.worker import Worker

_BACKLOG_S = 0.5  # of recomputation; a worker that has this much gets no more until some is done
_ROOM_WAIT_S = 30  # after which a job starts even if that slows other streams past their target
_PROOF_TOKENS = 8  # a job that gets this much further did not cause the loss
_LOSSES_IN_A_ROW = 3
_LOSSES = 8  # in all, for a job that gets a little further each time
_BARRED_S = 600


@dataclass(slots=True)
class _Case:
    length: int  # of the sequence, at its last loss
    lost_s: float = 0
    losses: int = 0
    in_a_row: int = 0
    workers: frozenset[Worker] = frozenset()  # of its present attempt
    work_s: float = 0


class Recovery:
    """Any of a lost worker's jobs may have crashed it. After two losses in a row a job shares no worker
    with another that is on trial, so a third loss is its own doing, and its neighbours are spared."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._cases: dict[Flight, _Case] = {}
        self._waiting: dict[Flight, _Case] = {}
        self._on_trial: dict[Flight, _Case] = {}
        self._barred: dict[int, float] = {}  # until when, by fingerprint

    def strand(self, flight: Flight, now: float, *, suspected: bool) -> JobError | None:
        """The flight has no legs. Unless this gives up on it, it waits for `review`."""
        case = self._cases.setdefault(flight, _Case(len(flight.tokens)))
        if _is_cleared(flight, case):
            case.in_a_row = 0
        case.length, case.lost_s = len(flight.tokens), now
        case.losses += suspected
        case.in_a_row += suspected
        if case.in_a_row == _LOSSES_IN_A_ROW:
            self._barred[flight.fingerprint] = now + _BARRED_S  # clients retry by themselves
        elif case.losses < _LOSSES:
            self._on_trial.pop(flight, None)
            self._waiting[flight] = case
            return None
        return JobError("failed", f"{case.losses} workers died while running this request.")

    def refusal(self, flight: Flight, now: float) -> JobError | None:
        self._barred = {key: until_s for key, until_s in self._barred.items() if until_s > now}
        if self._barred and flight.fingerprint in self._barred:
            return JobError("failed", "Workers died while running this prompt, so it is refused for now.")
        return None

    def forget(self, flight: Flight) -> None:
        for cases in (self._cases, self._waiting, self._on_trial):
            cases.pop(flight, None)

    def review(self, now: float) -> Iterator[Verdict]:
        """The caller acts on each verdict before it takes the next."""
        if not self._waiting:
            return
        self._on_trial = {one: case for one, case in self._on_trial.items() if not _is_cleared(one, case)}
        for flight, case in sorted(self._waiting.items(), key=_rank):
            route = self._policy.route(flight, now)
            if route is None or not (route.fits or now - case.lost_s > _ROOM_WAIT_S):
                return
            workers = frozenset(supply.worker for supply in (route.prefill, route.decode) if supply)
            if self._must_wait(flight, route.prefill.worker, workers):
                return
            case.workers = workers
            case.work_s = route.prefill.worker.prefill_s(route.prefill.tokens, len(flight.tokens))
            self._on_trial[flight] = self._waiting.pop(flight)
            _start_schedule_afresh(flight, now)
            yield flight, route

    def _must_wait(self, next_up: Flight, computer: Worker, workers: frozenset[Worker]) -> bool:
        case, backlog_s = self._cases[next_up], 0.0
        for flight, other in self._on_trial.items():
            if flight.job.targets.batch and not next_up.job.targets.batch:
                continue  # it may get no turn for a long time
            if other.workers & workers and max(case.in_a_row, other.in_a_row) == _LOSSES_IN_A_ROW - 1:
                return True
            leg = flight.running
            computing = leg and leg.worker is computer and len(flight.tokens) == other.length
            backlog_s += other.work_s if computing else 0
        return backlog_s >= _BACKLOG_S


def _is_cleared(flight: Flight, case: _Case) -> bool:
    return len(flight.tokens) >= case.length + _PROOF_TOKENS


def _rank(entry: tuple[Flight, _Case]) -> tuple[bool, int, float, int]:
    flight, case = entry
    return flight.job.targets.batch, case.in_a_row, case.lost_s, case.length


def _start_schedule_afresh(flight: Flight, now: float) -> None:
    """Its next token is due at once, which no worker can meet, and so new prompts may pass it.

    The slack that it had saved would pass for a deadline, and a debt would leave it behind for good.
    """
    if flight.generated and flight.tpot_s < math.inf:
        flight.first_token_s += now - flight.due_s()
