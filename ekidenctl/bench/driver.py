"""Sends a replay's calls at their times, and records what comes back."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator

from ekidenctl.bench.endpoint import Endpoint, Refusal
from ekidenctl.bench.stream import StreamError, Usage
from ekidenctl.load.recorder import Record, Recorder
from ekidenctl.load.replay import Arrival, Call, Replay

_TICK_S = 0.1
_WARM_UP_STREAMS = 16
_PAUSE_AFTER_FAILURE_S = 1.0  # or a closed loop would spin against a server that has died
_LATE_S = 0.1
_MAX_WARNINGS = 20


class Driver:
    """Its clock is the workload's: the wall's, divided by the time scale."""

    def __init__(self, endpoint: Endpoint, replay: Replay, recorder: Recorder, time_scale: float) -> None:
        self._endpoint = endpoint
        self._replay = replay
        self._recorder = recorder
        self._time_scale = time_scale
        self._start_s = 0.0
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self.stopped_s = 0.0
        self.warnings: Counter[str] = Counter()  # what casts doubt on the figures, and for how many requests

    async def warm_up(self, on_warmed: Callable[[], None]) -> None:
        async def work(calls: Iterator[Call]) -> None:
            for call in calls:
                try:
                    await self._attempt(call, lambda _: None, lambda: None)
                except StreamError as error:
                    self._warn(f"failed in the warm-up: {error}")
                on_warmed()

        calls = iter(self._replay.warm_up())
        async with asyncio.TaskGroup() as group:
            for _ in range(_WARM_UP_STREAMS):
                group.create_task(work(calls))

    async def run(self, on_tick: Callable[[float], None]) -> None:
        self._start_s = time.monotonic()
        async with self._group:
            try:
                self._spawn(self._send_in_order())
                while not self._recorder.done(now := self._now()):
                    on_tick(now)
                    await asyncio.sleep(_TICK_S)
            finally:
                self.stopped_s = self._now()
                for task in self._tasks:
                    task.cancel()

    def _now(self) -> float:
        return (time.monotonic() - self._start_s) / self._time_scale

    async def _sleep_until(self, at_s: float) -> None:
        await asyncio.sleep(max(0, at_s - self._now()) * self._time_scale)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _send_in_order(self) -> None:
        for arrival in self._replay.begin():
            await self._sleep_until(arrival.at_s)
            self._spawn(self._send(arrival))

    async def _send(self, arrival: Arrival) -> None:
        at_s, call = arrival
        await self._sleep_until(at_s)
        if self._now() - at_s > _LATE_S:
            self._warn(
                f"sent over {_LATE_S * 1000:g} ms late, which counts in TTFT: this client is short of CPU"
            )
        # Timing from when it was due keeps a stall of this process from hiding the wait it caused.
        record = self._recorder.arrived(call, min(at_s, self._now()))
        try:
            await self._measure(call, record)
        except StreamError as error:
            self._recorder.failed(record)
            self._warn(f"failed: {error}")
            await self._sleep_until(self._now() + _PAUSE_AFTER_FAILURE_S)
        for following in self._replay.after(call, self._now()):
            self._spawn(self._send(following))

    async def _measure(self, call: Call, record: Record) -> None:
        def on_chunks(chunks: int) -> None:
            # Some servers close with a chunk that holds no token.
            if count := min(chunks, call.output_tokens - record.output_tokens):
                self._recorder.tokens(record, self._now(), count)

        result = await self._attempt(call, on_chunks, lambda: self._recorder.refused(record))
        if not isinstance(result, Refusal):
            self._finish(call, record, result)

    async def _attempt(
        self, call: Call, on_chunks: Callable[[int], None], on_refused: Callable[[], None]
    ) -> Usage | Refusal | None:
        while isinstance(result := await self._endpoint.complete(call, on_chunks), Refusal):
            on_refused()
            if not call.retries:
                break
            await asyncio.sleep(result.retry_after_s)  # the header is in the wall's seconds
        return result

    def _finish(self, call: Call, record: Record, usage: Usage | None) -> None:
        if usage is None:
            self._warn("had no usage, so each chunk counts as one token")
        else:
            self._recorder.recount(record, usage.output_tokens)
            if usage.output_tokens < call.output_tokens:
                self._warn("ended early, which lightens the load: does the server honour ignore_eos?")
            if abs(usage.prompt_tokens - call.prompt_tokens) > 1:
                self._warn("had a prompt of another length at the server: is --tokenizer the model's own?")
        self._recorder.finished(record, self._now(), usage.cached_tokens if usage else None)

    def _warn(self, what: str) -> None:
        room = what in self.warnings or len(self.warnings) < _MAX_WARNINGS
        self.warnings[what if room else "had other problems"] += 1
