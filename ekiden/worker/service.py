"""The gRPC service that routers connect to."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

import grpc

from ekiden.core.messages import Hello, Report
from ekiden.rpc import wire, worker_pb2, worker_pb2_grpc
from ekiden.worker.engine import Engine

_MAX_UNSENT_REPORTS = 10_000


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, hello: Hello, engine: Engine) -> None:
        self._hello = hello
        self._engine = engine

    async def Drain(self, request: worker_pb2.Empty, context: Any) -> worker_pb2.Empty:
        await self._engine.drain()
        return request

    async def Connect(  # type: ignore[override]  # it writes to the context, so `finally` runs on cancellation
        self,
        request_iterator: AsyncIterator[worker_pb2.Commands],
        context: grpc.aio.ServicerContext[worker_pb2.Commands, worker_pb2.News],
    ) -> None:
        reports: asyncio.Queue[Report | None] = asyncio.Queue()

        def deliver(report: Report) -> None:
            # A router this far behind sees a gap in the numbers, and connects afresh.
            if reports.qsize() < _MAX_UNSENT_REPORTS:
                reports.put_nowait(report)

        async def listen() -> None:
            try:
                async for message in request_iterator:
                    switchboard.receive(line, wire.decode_commands(message), monotonic())
                    self._engine.wake()
            finally:
                reports.put_nowait(None)

        switchboard = self._engine.switchboard
        line = switchboard.connect(deliver)
        listener = asyncio.create_task(listen())
        try:
            self._engine.wake()
            await context.write(wire.encode_hello(self._hello))
            while report := await reports.get():
                await context.write(wire.encode_report(report))
            await listener
        finally:
            listener.cancel()
            switchboard.disconnect(line, monotonic())
            self._engine.wake()
