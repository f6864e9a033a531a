"""One worker: an engine behind a gRPC server."""

import asyncio
import os
from uuid import uuid4

from ekiden.core.messages import Hello
from ekiden.rpc import worker_pb2_grpc
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.door import Door
from ekiden.worker.engine import Engine, Equipment
from ekiden.worker.service import WorkerService


class WorkerServer:
    def __init__(self, worker_id: str, group: str, door: Door, tokenizer: str = "") -> None:
        """`tokenizer` names a model or a folder. Only grammars need it."""
        self.id = worker_id
        self.started = asyncio.Event()
        self._group = group
        self._tokenizer = tokenizer
        self._server, self.address = door.server, door.address

    async def run(self, equipment: Equipment, transfer_timeout_s: float, hang_timeout_s: float) -> None:
        """Serve until cancelled."""
        info, transport, costs = equipment.runner.info, equipment.transport, equipment.costs
        self.scheduler = Scheduler(info, equipment.roles, costs.step, transfer_timeout_s)
        engine = Engine(self.scheduler, equipment, self._tokenizer)
        hello = Hello(self.id, uuid4().hex, self._group, self.scheduler.role.name, os.getpid(), info, costs)
        worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(hello, engine), self._server)
        transport.attach(self.id, self._server, engine.lender, info.identity.layout)
        await self._server.start()
        self.started.set()
        try:
            await engine.run(self.id, hang_timeout_s)
        finally:
            await self._server.stop(grace=None)
            await transport.close()
