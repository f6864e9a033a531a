"""All the choices of a query, as one stream of events."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from router.api.choice import Choice, Delta
from router.api.metrics import ApiMetrics
from router.api.query import Query
from router.generation import Backend, Job, Progress
from router.text.model_text import ModelText
from router.text.stops import StopScanner


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int  # each prompt once, however often it is sampled
    cached_tokens: int  # among those
    completion_tokens: int


class Reply:
    """Call `start`, then `next` until `finished`. Call `close` whatever happens."""

    def __init__(self, query: Query, jobs: Sequence[Job], metrics: ApiMetrics) -> None:
        self._query = query
        self._jobs = jobs
        self._metrics = metrics
        self._choices: list[Choice] = []
        self._unfinished = len(jobs)
        # A lone choice is awaited directly. Several feed a short queue, which waits for a slow reader.
        self._feeders: list[asyncio.Task[None]] = []
        self._queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(jobs))

    def start(self, backend: Backend, text: ModelText) -> None:
        for index, job in enumerate(self._jobs):
            detokenizer = text.detokenizer(continues_text=self._query.continues_text)
            stops = StopScanner(self._query.stops)
            self._choices.append(Choice(index, backend.generate(job), detokenizer, stops))
        if len(self._choices) > 1:
            self._feeders = [asyncio.create_task(self._feed(choice)) for choice in self._choices]

    @property
    def finished(self) -> bool:
        return not self._unfinished

    async def next(self) -> Delta:
        event = await (self._queue.get() if self._feeders else self._choices[0].next())
        if isinstance(event, Exception):
            raise event
        if event.finish:
            self._unfinished -= 1
        return event

    def latest_progress(self) -> Progress:
        """Of the first choice that has any. Valid once `next` has returned."""
        return next(choice.latest for choice in self._choices if choice.latest)

    def usage(self) -> Usage:
        prompt_tokens = cached_tokens = 0
        for first in range(0, len(self._choices), self._query.samples):
            samples = self._choices[first : first + self._query.samples]
            if cached := [choice.latest.cached_tokens for choice in samples if choice.latest]:
                prompt_tokens += len(self._jobs[first].prompt)
                cached_tokens += min(cached)  # the others may have reused this sample's work
        return Usage(prompt_tokens, cached_tokens, sum(choice.completion_tokens for choice in self._choices))

    def close(self) -> None:
        for feeder in self._feeders:
            feeder.cancel()
        for choice in self._choices:
            choice.close()
            if choice.tpot_s is not None:
                self._metrics.tpot_s.observe(choice.tpot_s)
        usage = self.usage()
        self._metrics.prompt_tokens.inc(usage.prompt_tokens)
        self._metrics.cached_tokens.inc(usage.cached_tokens)
        self._metrics.completion_tokens.inc(usage.completion_tokens)

    async def _feed(self, choice: Choice) -> None:
        try:
            while True:
                delta = await choice.next()
                await self._queue.put(delta)
                if delta.finish:
                    return
        except Exception as error:
            await self._queue.put(error)
