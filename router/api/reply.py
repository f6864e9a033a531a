"""All the choices of a query, as one stream of events."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from router.api.choice import Choice, Delta
from router.api.logprobs import HeldPositions
from router.api.query import Query
from router.generation import Backend, Job
from router.text.model_text import ModelText, Prompt
from router.text.stops import StopScanner

TIERS = ("device", "host", "peer")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0  # each prompt once, however often it is sampled
    cached_tokens: int = 0  # among those
    completion_tokens: int = 0
    cached_by_tier: Mapping[str, int] = field(default_factory=dict)
    reasoning_tokens: int = 0  # among the completion's


class Reply:
    """Call `start`, then `next` until `finished`. Call `close` whatever happens."""

    def __init__(self, query: Query, jobs: Sequence[tuple[Job, Prompt]]) -> None:
        self._query = query
        self._jobs = jobs
        self._choices: list[Choice] = []
        self._unfinished = len(jobs)
        self.finished = False
        # A lone choice is awaited directly. Several feed a short queue, which waits for a slow reader.
        self._feeders: list[asyncio.Task[None]] = []
        self._queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(jobs))

    def start(self, backend: Backend, text: ModelText) -> None:
        for index, (job, prompt) in enumerate(self._jobs):
            readers = prompt.parser(), StopScanner(self._query.stops), HeldPositions(text.token_bytes)
            self._choices.append(Choice(index, backend.generate(job), *readers, job.min_tokens))
        if len(self._choices) > 1:
            self._feeders = [asyncio.create_task(self._feed(choice)) for choice in self._choices]

    @property
    def admitted(self) -> bool:
        """Whether a worker has been chosen, after which load is no reason to refuse it."""
        return any(choice.journey.queued_s is not None for choice in self._choices)

    async def next(self) -> Delta:
        event = await (self._queue.get() if self._feeders else self._choices[0].next())
        if isinstance(event, Exception):
            raise event
        if event.finish:
            self._unfinished -= 1
            self.finished = not self._unfinished
        return event

    def leader(self) -> Choice | None:
        """The choice that stands for all in headers and records: the first that has a token, if any has."""
        return max(self._choices, key=lambda choice: choice.latest is not None, default=None)

    def tpot_s(self) -> float | None:
        """Of the slowest finished choice."""
        return max((choice.tpot_s for choice in self._choices if choice.tpot_s is not None), default=None)

    def usage(self) -> Usage:
        prompt_tokens = cached_tokens = 0
        by_tier: Counter[str] = Counter()
        for first in range(0, len(self._choices), self._query.samples):
            samples = self._choices[first : first + self._query.samples]
            if begun := {choice.latest.cached_tokens: choice for choice in samples if choice.latest}:
                least = min(begun)  # the others may have reused this sample's work
                prompt_tokens += len(self._jobs[first][0].prompt)
                cached_tokens += least
                by_tier.update(begun[least].journey.cached_tokens)
        completion_tokens = sum(choice.completion_tokens for choice in self._choices)
        reasoning_tokens = sum(choice.reasoning_tokens for choice in self._choices)
        return Usage(prompt_tokens, cached_tokens, completion_tokens, by_tier, reasoning_tokens)

    def close(self) -> None:
        for feeder in self._feeders:
            feeder.cancel()
        for choice in self._choices:
            choice.close()

    async def _feed(self, choice: Choice) -> None:
        try:
            while True:
                delta = await choice.next()
                await self._queue.put(delta)
                if delta.finish:
                    return
        except Exception as error:
            await self._queue.put(error)
