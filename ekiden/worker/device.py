"""A runner, made safe to use from an event loop."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ekiden.core.runner import Frame, Pending, Runner
from ekiden.core.step import StepPlan, StepResult

T = TypeVar("T")


class Device:
    """Each method takes its place in the device's order when it is called, not when it is awaited.

    Cancelling the future does not take it out again, for the scheduler has counted on it.
    """

    def __init__(self, runner: Runner) -> None:
        self.unfinished: dict[asyncio.Future[Any], float] = {}  # oldest first, with its expected seconds
        self._runner = runner
        self._launcher = ThreadPoolExecutor(1, "launch")
        self._step_waiter = ThreadPoolExecutor(1, "step")
        self._copy_waiters = ThreadPoolExecutor(4, "copy")
        self._masking: Future[Future[None]] = Future()  # of the last plan that needed masks

    def step(self, plan: StepPlan, expected_s: float) -> asyncio.Future[StepResult]:
        launched = self._launcher.submit(self._runner.submit, plan)
        if not any(span.constrained for span in plan.spans):
            return self._track(self._await(launched, self._step_waiter), expected_s)
        self._masking = Future()
        masking = self._masking

        def result() -> StepResult:
            pending = launched.result()
            masking.result().result()
            return pending()

        return self._track(asyncio.wrap_future(self._step_waiter.submit(result)), expected_s)

    def constrain(self, make_masks: Callable[[], Mapping[int, bytes]]) -> None:
        """The masks are made off the event loop, while the device is on the plan's forward pass."""
        self._masking.set_result(self._launcher.submit(lambda: self._runner.constrain(make_masks())))

    def read(self, pages: Sequence[int]) -> asyncio.Future[Frame]:
        """A frame that stays on the device, and that may still be being filled."""
        return self._track(asyncio.wrap_future(self._launcher.submit(self._runner.read_pages, pages)))

    def write(self, pages: Sequence[int], frame: Frame) -> asyncio.Future[object]:
        launched = self._launcher.submit(self._runner.write_pages, pages, frame)
        return self._track(self._await(launched, self._copy_waiters))

    def close(self) -> None:
        self._masking.cancel()  # or a thread would wait for masks for ever
        for executor in (self._launcher, self._step_waiter, self._copy_waiters):
            executor.shutdown(wait=False)

    def _track(self, call: asyncio.Future[T], expected_s: float = 0) -> asyncio.Future[T]:
        self.unfinished[call] = expected_s
        call.add_done_callback(self.unfinished.pop)
        return call

    def _await(self, launched: Future[Pending[T]], waiter: ThreadPoolExecutor) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(waiter, lambda: launched.result()())
