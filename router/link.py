"""Connections to workers: one long-lived stream to each."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sized
from contextlib import suppress
from typing import Protocol

import grpc

from ekiden.core.messages import Command, Hello, Report
from ekiden.patience import until_stuck
from ekiden.rpc import wire, worker_pb2, worker_pb2_grpc
from ekiden.rpc.channels import open_channel, refusal

log = logging.getLogger(__name__)

_RETRY_S = 0.5
_GUESSES_PER_S = 50  # each takes the loop that writes tokens up to a millisecond
_DISCOVERY_PERIOD_S = 0.5
_GREETING_TIMEOUT_S = 5
_SILENCE_S = 5  # a worker reports at least once a second
_COMMANDS_PER_MESSAGE = 16  # prompts of a million tokens stay below the message limit

Call = grpc.aio.StreamStreamCall


class Listener(Protocol):
    def on_hello(self, address: str, hello: Hello) -> bool:
        """Whether to keep the connection."""

    def on_report(self, address: str, report: Report) -> None: ...

    def on_lost(self, address: str) -> None: ...


class Links:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._links: dict[str, tuple[Link, asyncio.Task[None]]] = {}

    @property
    def all_tried(self) -> bool:
        return all(link.tried for link, _ in self._links.values())

    @property
    def refusals(self) -> dict[str, str]:
        """Why workers turn this router away, by address."""
        return {address: link.refusal for address, (link, _) in self._links.items() if link.refusal}

    def send(self, address: str, command: Command) -> None:
        self._links[address][0].send(command)

    async def run(self, discover: Callable[[], Awaitable[set[str]]]) -> None:
        """Keep a link to every address that `discover` gives, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                addresses = await discover()
                for address in addresses - self._links.keys():
                    link = Link(address, self._listener)
                    self._links[address] = link, tasks.create_task(link.run(self._links))
                # A live worker stays, so that a hiccup in DNS costs no streams.
                for address in self._links.keys() - addresses:
                    if not self._links[address][0].connected:
                        self._links.pop(address)[1].cancel()
                await asyncio.sleep(_DISCOVERY_PERIOD_S)


class Link:
    """It reconnects for ever. Each connection starts from nothing, with the worker's whole cache."""

    def __init__(self, address: str, listener: Listener) -> None:
        self.address = address
        self.tried = self.connected = self._has_answered = False
        self.refusal: str | None = None
        self._reports = 0  # on this connection
        self._listener = listener
        self._outbox: list[Command] = []
        self._has_mail = asyncio.Event()

    def send(self, command: Command) -> None:
        self._outbox.append(command)
        self._has_mail.set()

    async def run(self, all_links: Sized = ()) -> None:
        """Routers may be given eight ports on every host, so most addresses never answer, and take turns."""
        while True:
            reason = None
            try:
                async with open_channel(self.address) as channel:
                    await self._converse(worker_pb2_grpc.WorkerStub(channel).Connect())
            except (grpc.aio.AioRpcError, TimeoutError) as error:
                log.debug("no connection to %s: %s", self.address, error)
                reason = refusal(error) if isinstance(error, grpc.aio.AioRpcError) else None
            if reason and reason != self.refusal:
                log.error("%s refuses this router: %s", self.address, reason)
            self.tried, self.refusal = True, reason
            turn_s = 0 if self._has_answered else len(all_links) / _GUESSES_PER_S
            await asyncio.sleep(max(_RETRY_S, random.uniform(0.5, 1.5) * turn_s))

    async def _converse(self, call: "Call[worker_pb2.Commands, worker_pb2.News]") -> None:
        news = aiter(call)
        async with asyncio.timeout(_GREETING_TIMEOUT_S):
            greeting = await anext(news, None)
        if greeting is None or not self._listener.on_hello(self.address, wire.decode_hello(greeting.hello)):
            return
        self.tried = self.connected = self._has_answered = True
        self.refusal, self._reports = None, 0
        try:
            async with asyncio.TaskGroup() as tasks:  # so that a fault in writing is not silent
                writer = tasks.create_task(self._write(call))
                endings = [tasks.create_task(self._read(news)), tasks.create_task(self._outlast_silence())]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                for task in (writer, *endings):
                    task.cancel()
        finally:
            self.connected = False
            self._listener.on_lost(self.address)
            self._outbox.clear()

    async def _read(self, news: AsyncIterator[worker_pb2.News]) -> None:
        with suppress(grpc.aio.AioRpcError):
            async for message in news:
                if message.report.number != self._reports:
                    log.warning("reports from %s were lost; connecting afresh", self.address)
                    return
                self._reports += 1
                self._listener.on_report(self.address, wire.decode_report(message.report))

    async def _outlast_silence(self) -> None:
        await until_stuck(lambda: self._reports, lambda _: _SILENCE_S)
        log.warning("%s has been silent for %d s", self.address, _SILENCE_S)

    async def _write(self, call: "Call[worker_pb2.Commands, worker_pb2.News]") -> None:
        # Either error means that the call has ended, as `_read` learns too.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._has_mail.wait()
                self._has_mail.clear()
                while batch := self._outbox[:_COMMANDS_PER_MESSAGE]:
                    del self._outbox[:_COMMANDS_PER_MESSAGE]
                    await call.write(wire.encode_commands(batch))
