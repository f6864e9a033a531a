"""A device and a host tier that only take time."""

import asyncio
import math
import time
import zlib
from collections.abc import Awaitable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ekiden.cache.leases import Location
from ekiden.core.request import Logprobs
from ekiden.core.runner import Frame, Pending, RunnerInfo
from ekiden.core.step import NONE_ALLOWED, Span, StepPlan, StepResult, StepShape, kept_draws
from ekiden.cost.model import Link, StepCosts
from ekiden.timed.work import work_of

NO_BYTES: Frame = np.empty(0)
_ORDINARY_TOKENS = range(300, 30_000)  # in most vocabularies, neither control tokens nor raw bytes


class TimedRunner:
    """Its tokens mean nothing. Like a real runner's, they follow from the seed and the position."""

    compilations = 0

    def __init__(
        self, info: RunnerInfo, costs: StepCosts, shapes: Iterable[StepShape], head_acceptance: float = 0
    ) -> None:
        self._head_acceptance = head_acceptance
        self.info = info
        self._costs = costs
        self._shapes = sorted(shapes)
        self._vocabulary = _ORDINARY_TOKENS[: max(1, info.identity.vocab_size - _ORDINARY_TOKENS.start)]
        self._masks: dict[int, bytes] = {}  # the last plan's
        self._free_s = 0.0

    def submit(self, plan: StepPlan) -> Pending[StepResult]:
        step_s = self._costs.step_s(work_of(plan, self._shapes, self.info.limits))
        ends_s = self._free_s = max(self._free_s, time.monotonic()) + plan.steps * step_s
        masks: dict[int, bytes] = {}
        self._masks = masks

        def result() -> StepResult:
            tokens = [self._sample(span, plan.steps, masks) for span in plan.spans]
            logprobs = {
                index: [self._logprobs(token, span.sampling.top_logprobs) for token in tokens[index]]
                for index, span in enumerate(plan.spans)
                if span.sampling and span.sampling.top_logprobs is not None
            }
            ahead = (
                [
                    self._guess(span, len(own), plan.head_guesses)
                    for span, own in zip(plan.spans, tokens, strict=True)
                ]
                if plan.head_guesses
                else []
            )
            time.sleep(max(0, ends_s - time.monotonic()))
            return StepResult(tokens, logprobs, ahead)

        return result

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        self._masks.update(masks)

    def read_pages(self, pages: Sequence[int]) -> Frame:
        return NO_BYTES

    def write_pages(self, pages: Sequence[int], frame: Frame) -> Pending[object]:
        return lambda: None

    def _sample(self, span: Span, steps: int, masks: Mapping[int, bytes]) -> list[int]:
        draws = _draws(span, 0, steps + span.guesses)
        if span.constrained:
            own = np.frombuffer(masks[span.slot], np.uint32).reshape(len(draws), -1)
            tokens = [_allowed_token(mask, draw) for mask, draw in zip(own, draws, strict=True)]
        else:
            tokens = [self._vocabulary[draw % len(self._vocabulary)] for draw in draws]
        return kept_draws(span, tokens) if span.guesses else tokens

    def _guess(self, span: Span, drawn: int, count: int) -> list[int]:
        """As a prediction head would, which is right most of the time."""
        draws = _draws(span, drawn, count)
        return [
            self._vocabulary[(draw + (draw > self._head_acceptance * 2**32)) % len(self._vocabulary)]
            for draw in draws
        ]

    def _logprobs(self, token: int, wanted: int) -> Logprobs:
        """As if the token had half of the probability, and each next one half of the rest."""
        tokens = [(token + rank) % self.info.identity.vocab_size for rank in range(wanted)]
        return Logprobs(math.log(0.5), tokens, [(1 + rank) * math.log(0.5) for rank in range(wanted)])


def _draws(span: Span, skipped: int, count: int) -> list[int]:
    """A random 32-bit number for each position, from the span's first draw on."""
    if span.sampling is None:
        return []
    first = span.start + span.length - span.guesses + skipped
    return [zlib.crc32(b"%d %d" % (span.sampling.seed, at)) for at in range(first, first + count)]


def _allowed_token(words: NDArray[np.uint32], draw: int) -> int:
    """A word and then a bit of it, which is far quicker than listing every token."""
    if not len(used := np.flatnonzero(words)):
        return NONE_ALLOWED
    rest, place = divmod(draw, len(used))
    index = int(used[place])
    bits = [bit for bit in range(32) if int(words[index]) >> bit & 1]
    return 32 * index + bits[rest % len(bits)]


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
