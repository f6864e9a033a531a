"""Keeps the time: when the device will be free, and what steps really cost."""

from collections import deque
from typing import NamedTuple

from ekiden.core.step import StepShape
from ekiden.cost.model import HEAD_SHARE, Learner, StepCosts, Work

_LEAD_S = 0.02
_MOST_STEPS = 4  # in a plan
_CALM_STEPS = 4  # plain ones in a row, for each step that a plan gains
_LEARNING_RATE = 0.25
_FORGETTING_RATE = 0.0005  # for each step, so that a kind that once seemed slow is tried again


class Speculation(NamedTuple):
    """A kind of step that the prices do not describe well. Each has its own correction."""

    verifying_shape: StepShape | None
    head_guesses: int


class _Plan(NamedTuple):
    work: Work
    steps: int
    submitted_s: float
    speculation: Speculation | None


class Pacer:
    def __init__(self, prior: StepCosts) -> None:
        self._learner = Learner(prior)
        self._corrections: dict[Speculation, float] = {}
        self._plans: deque[_Plan] = deque()
        self._last_end_s = 0.0
        self._free_s = 0.0
        self._calm_steps = 0
        self._step_s = 0.0  # in the last plan
        self.prefill_busy_s = 0.0

    @property
    def costs(self) -> StepCosts:
        return self._learner.costs

    def plain_s(self, work: Work) -> float:
        return self.costs.step_s(work)

    def speculative_s(self, work: Work, kind: Speculation) -> float:
        return self.plain_s(work) * (1 + HEAD_SHARE * kind.head_guesses) * self._corrections.get(kind, 1)

    def free_s(self, now: float) -> float:
        return max(now, self._free_s) if self._plans else now

    def next_plan_s(self, now: float) -> float | None:
        """When to make the next plan: early enough that the device never waits, and no earlier, so that
        a prompt or a transfer that arrives during a long step is not queued behind another one."""
        if len(self._plans) != 1:
            return None if self._plans else now
        started_s = max(self._last_end_s, self._plans[0].submitted_s)
        return started_s + 0.8 * (self._free_s - started_s) - _LEAD_S

    def steps_within(self, plan_s: float) -> int:
        """Prompts and guesses wait for a plan's end, so plans grow only while none come."""
        fitting = int(plan_s / self._step_s) if self._step_s else 1
        return max(1, min(fitting, _MOST_STEPS, 1 + self._calm_steps // _CALM_STEPS))

    def submitted(self, work: Work, steps: int, now: float, speculation: Speculation | None = None) -> float:
        """Returns when the plan is expected to end."""
        plan = _Plan(work, steps, now, speculation)
        self._free_s = self.free_s(now) + self._expected_s(plan)
        self._plans.append(plan)
        self._calm_steps = 0 if work.tokens or speculation else self._calm_steps + steps
        return self._free_s

    def finished(self, now: float) -> None:
        plan = self._plans.popleft()
        work, measured_s = plan.work, now - max(plan.submitted_s, self._last_end_s)
        self._step_s = measured_s / plan.steps
        if kind := plan.speculation:
            error = min(2, max(0.5, measured_s / self._expected_s(plan)))
            known = self._corrections.get(kind)
            self._corrections[kind] = known * error**_LEARNING_RATE if known else error
        else:
            self._learner.observe(work, self._step_s)
            for kind, correction in self._corrections.items():
                self._corrections[kind] = correction ** (1 - _FORGETTING_RATE)
        self.prefill_busy_s += work.tokens * self.costs.token_s + work.pairs * self.costs.pair_s
        self._last_end_s = now
        self._free_s = now + sum(map(self._expected_s, self._plans))

    def _expected_s(self, plan: _Plan) -> float:
        if plan.speculation:
            return self.speculative_s(plan.work, plan.speculation)
        return plan.steps * self.plain_s(plan.work)
