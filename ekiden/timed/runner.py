"""A device and a host tier that only take time."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Iterable, Sequence

import numpy as np

from ekiden.cache.leases import Location
from ekiden.core.runner import Frame, Pending, RunnerInfo
from ekiden.core.step import Span, StepPlan, StepResult, StepShape
from ekiden.cost.model import Link, StepCosts
from ekiden.timed.work import work_of

NO_BYTES: Frame = np.empty(0)
_ORDINARY_TOKENS = range(300, 30_000)  # in most vocabularies, neither control tokens nor raw bytes


class TimedRunner:
    """Its tokens mean nothing. Like a real runner's, they follow from the seed and the position."""

    compilations = 0

    def __init__(self, info: RunnerInfo, costs: StepCosts, shapes: Iterable[StepShape]) -> None:
        self.info = info
        self._costs = costs
        self._shapes = sorted(shapes)
        self._vocabulary = _ORDINARY_TOKENS[: max(1, info.identity.vocab_size - _ORDINARY_TOKENS.start)]
        self._free_s = 0.0

    def submit(self, plan: StepPlan) -> Pending[StepResult]:
        step_s = self._costs.step_s(work_of(plan, self._shapes, self.info.limits))
        ends_s = self._free_s = max(self._free_s, time.monotonic()) + plan.steps * step_s

        def result() -> StepResult:
            tokens = [self._sample(span, plan.steps) for span in plan.spans]
            time.sleep(max(0, ends_s - time.monotonic()))
            return StepResult(tokens)

        return result

    def read_pages(self, pages: Sequence[int]) -> Frame:
        return NO_BYTES

    def write_pages(self, pages: Sequence[int], frame: Frame) -> Pending[object]:
        return lambda: None

    def _sample(self, span: Span, steps: int) -> list[int]:
        if span.sampling is None:
            return []
        seed, first = span.sampling.seed, span.start + span.length
        draws = (zlib.crc32(b"%d %d" % (seed, position)) for position in range(first, first + steps))
        return [self._vocabulary[draw % len(self._vocabulary)] for draw in draws]


class TimedLink:
    """Carries one frame at a time."""

    def __init__(self, link: Link, page_size: int) -> None:
        self._link = link
        self._page_size = page_size
        self._free_s = 0.0

    async def carry(self, pages: int, *, ends_pull: bool = False) -> Frame:
        time_s = pages * self._page_size * self._link.token_s + ends_pull * self._link.fixed_s
        self._free_s = max(self._free_s, time.monotonic()) + time_s
        await asyncio.sleep(self._free_s - time.monotonic())
        return NO_BYTES


class TimedHostTier:
    def __init__(self, link: Link, page_size: int) -> None:
        self._down, self._up = TimedLink(link, page_size), TimedLink(link, page_size)

    async def store(self, pages: Sequence[int], frame: Awaitable[Frame]) -> None:
        await frame
        await self._down.carry(len(pages))

    async def load(self, locations: Sequence[Location], from_device: Frame | None) -> Frame:
        return await self._up.carry(len(locations))
