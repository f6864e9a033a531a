"""Letters between the hosts of a group. They arrive in the order sent, or the group ends."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal

import grpc

from ekiden.core.errors import EkidenError
from ekiden.rpc import group_pb2_grpc
from ekiden.rpc.channels import open_channel, open_server
from ekiden.rpc.group_pb2 import Letter, Nothing

Kind = Literal["call", "booking", "ticket", "arrived"]


class Post(group_pb2_grpc.PostServicer):
    """Make it on the event loop that will run it. `send` and `launch` may be called from any thread."""

    def __init__(self, host: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._server, self.address = open_server(host, 0)
        group_pb2_grpc.add_PostServicer_to_server(self, self._server)
        self._handlers: dict[str, Callable[[Any], None]] = {}
        self._outboxes: dict[int, asyncio.Queue[Letter]] = {}
        self._launches: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._failures: asyncio.Queue[Exception] = asyncio.Queue()

    async def open(self) -> None:
        await self._server.start()
        # A daemon, because a collective whose partner has died may never return.
        threading.Thread(target=self._launch_in_order, name="collectives", daemon=True).start()

    async def run(self, index: int, addresses: Sequence[str]) -> None:
        """Until cancelled, or until it raises because a host is lost or a launch has failed."""
        self._addresses = addresses
        try:
            async with asyncio.TaskGroup() as self._carriers:
                # Host 0 watches every host, and every host watches it, so any death reaches all.
                for host in range(len(addresses)) if index == 0 else [0]:
                    self._outbox(host)
                raise await self._failures.get()
        finally:
            await self._server.stop(grace=None)

    def on(self, kind: Kind, handler: Callable[[Any], None]) -> None:
        """The handler gets the letter's contents, on the event loop."""
        self._handlers[kind] = handler

    def send(self, host: int, letter: Letter) -> None:
        self._loop.call_soon_threadsafe(lambda: self._outbox(host).put_nowait(letter))

    def launch(self, work: Callable[..., object], *arguments: object) -> None:
        """Run what a letter asked for, after all that was asked for before. It may block."""
        self._launches.put(partial(work, *arguments))

    async def Deliver(self, request_iterator: AsyncIterator[Letter], context: Any) -> Nothing:
        async for letter in request_iterator:
            kind = str(letter.WhichOneof("kind"))
            self._handlers[kind](getattr(letter, kind))
        return Nothing()

    def _outbox(self, host: int) -> asyncio.Queue[Letter]:
        if host not in self._outboxes:
            self._outboxes[host] = asyncio.Queue()
            self._carriers.create_task(self._carry(host))
        return self._outboxes[host]

    async def _carry(self, host: int) -> None:
        async def letters() -> AsyncIterator[Letter]:
            while True:
                yield await self._outboxes[host].get()

        address = self._addresses[host]
        async with open_channel(address) as channel:
            try:
                await group_pb2_grpc.PostStub(channel).Deliver(letters())
            except grpc.aio.AioRpcError as error:
                raise EkidenError(
                    f"Host {host} of this group, at {address}, is lost, so the group stops: {error.details()}"
                ) from None

    def _launch_in_order(self) -> None:
        try:
            while True:
                self._launches.get()()
        except Exception as error:
            self._loop.call_soon_threadsafe(self._failures.put_nowait, error)
