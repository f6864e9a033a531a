"""A port of a worker process. Behind each, any host of a group says which workers the group has."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ekiden.rpc import worker_pb2_grpc
from ekiden.rpc.channels import PortError, open_server
from ekiden.rpc.worker_pb2 import Addresses, Empty


class Door(worker_pb2_grpc.GroupServicer):
    """It takes the first free port when made, which must be on the event loop that will run it."""

    def __init__(self, host: str, ports: Sequence[int]) -> None:
        self.group: Sequence[str] = ()  # the addresses of its workers
        for port in ports[:-1]:
            with suppress(PortError):
                self.server, self.address = open_server(host, port)
                break
        else:
            self.server, self.address = open_server(host, ports[-1])
        worker_pb2_grpc.add_GroupServicer_to_server(self, self.server)

    async def ListWorkers(self, request: Empty, context: Any) -> Addresses:
        return Addresses(addresses=self.group)

    async def stand_alone(self) -> None:
        """Until cancelled, on a host that leads no worker."""
        await self.server.start()
        try:
            await asyncio.Event().wait()
        finally:
            await self.server.stop(grace=None)
