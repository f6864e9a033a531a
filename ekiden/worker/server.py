"""One worker: an engine behind a gRPC server."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import uuid4

from ekiden.core.messages import Hello
from ekiden.core.runner import Runner
from ekiden.cost.model import Costs
from ekiden.rpc import worker_pb2_grpc
from ekiden.scheduler.role import Role
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.door import Door
from ekiden.worker.engine import Engine
from ekiden.worker.host_tier import HostMemory, HostTier
from ekiden.worker.service import WorkerService
from ekiden.worker.transport import Transport


@dataclass(frozen=True, slots=True)
class Equipment:
    runner: Runner
    transport: Transport
    roles: Sequence[Role]  # those that the runner has compiled; it starts in the first
    costs: Costs
    host_tier: HostTier | None = None  # by default, real memory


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
        runner, transport, costs = equipment.runner, equipment.transport, equipment.costs
        info = runner.info
        self.scheduler = Scheduler(info, equipment.roles, costs.step, transfer_timeout_s)
        host_tier = equipment.host_tier or HostMemory(info.identity.layout, info.host_pages)
        engine = Engine(self.scheduler, runner, transport, host_tier, self._tokenizer)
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
