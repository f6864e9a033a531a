"""Keeps the time: when the device will be free, and what steps really cost."""

from collections import deque

from ekiden.cost.model import Learner, StepCosts, Work

_LEAD_S = 0.02


class Pacer:
    def __init__(self, prior: StepCosts) -> None:
        self._learner = Learner(prior)
        self._plans: deque[tuple[Work, int, float]] = deque()  # work, steps, and when it was submitted
        self._last_end_s = 0.0
        self._free_s = 0.0
        self.prefill_busy_s = 0.0

    @property
    def costs(self) -> StepCosts:
        return self._learner.costs

    def free_s(self, now: float) -> float:
        return max(now, self._free_s) if self._plans else now

    def next_plan_s(self, now: float) -> float | None:
        """When to make the next plan: early enough that the device never waits, and no earlier, so that
        a prompt or a transfer that arrives during a long step is not queued behind another one."""
        if len(self._plans) != 1:
            return None if self._plans else now
        started_s = max(self._last_end_s, self._plans[0][2])
        return started_s + 0.8 * (self._free_s - started_s) - _LEAD_S

    def submitted(self, work: Work, steps: int, now: float) -> float:
        """Returns when the plan is expected to end."""
        self._free_s = self.free_s(now) + steps * self.costs.step_s(work)
        self._plans.append((work, steps, now))
        return self._free_s

    def finished(self, now: float) -> None:
        work, steps, submitted_s = self._plans.popleft()
        step_s = (now - max(submitted_s, self._last_end_s)) / steps
        self._learner.observe(work, step_s)
        self.prefill_busy_s += work.tokens * self.costs.token_s + work.pairs * self.costs.pair_s
        self._last_end_s = now
        self._free_s = now + sum(steps * self.costs.step_s(work) for work, steps, _ in self._plans)
