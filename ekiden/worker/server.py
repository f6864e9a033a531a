"""One worker: an engine behind a gRPC server."""

import asyncio
import os
from uuid import uuid4

from ekiden.core.messages import Hello
from ekiden.core.runner import Runner
from ekiden.rpc import worker_pb2_grpc
from ekiden.rpc.channels import open_server
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.engine import Engine
from ekiden.worker.service import WorkerService
from ekiden.worker.transport import Transport


class WorkerServer:
    """It takes its port when made, which must be on the event loop that will run it."""

    def __init__(self, worker_id: str, host: str, port: int) -> None:
        self.id = worker_id
        self.started = asyncio.Event()
        self._server, self.address = open_server(host, port)

    async def run(self, scheduler: Scheduler, runner: Runner, transport: Transport) -> None:
        """Serve until cancelled."""
        engine = Engine(scheduler, runner, transport)
        hello = Hello(self.id, uuid4().hex, scheduler.role.name, os.getpid(), runner.info)
        worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(hello, engine), self._server)
        transport.attach(self.id, self._server, engine.lender, scheduler.cache.layout)
        await self._server.start()
        self.started.set()
        try:
            await engine.run()
        finally:
            await self._server.stop(grace=None)
            await transport.close()
