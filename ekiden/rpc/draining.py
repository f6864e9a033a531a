"""Asking workers to drain, from outside any router."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

import grpc

from ekiden.core.errors import EkidenError
from ekiden.rpc.channels import open_channel, refusal
from ekiden.rpc.worker_pb2 import Addresses, Empty
from ekiden.rpc.worker_pb2_grpc import GroupStub, WorkerStub

T = TypeVar("T")

_LIST_TIMEOUT_S = 5


async def drain_workers(addresses: Collection[str], timeout_s: float) -> list[str]:
    """Returns when they hold nothing, or else at the timeout, with those that still may.

    One that cannot be reached counts as drained.
    """

    async def is_late(address: str) -> bool:
        try:
            async with asyncio.timeout(timeout_s):
                await _ask(address, lambda channel: WorkerStub(channel).Drain(Empty()))
        except TimeoutError:
            return True
        return False

    late = await asyncio.gather(*map(is_late, addresses))
    return [address for address, overdue in zip(addresses, late, strict=True) if overdue]


async def workers_behind(addresses: Collection[str]) -> set[str]:
    """Those that would end with the processes at these addresses: all the workers of their groups."""

    def list_workers(channel: grpc.aio.Channel) -> Awaitable[Addresses]:
        return GroupStub(channel).ListWorkers(Empty(), timeout=_LIST_TIMEOUT_S)

    groups = await asyncio.gather(*(_ask(address, list_workers) for address in addresses))
    return {address for group in groups if group for address in group.addresses}


async def _ask(address: str, call: Callable[[grpc.aio.Channel], Awaitable[T]]) -> T | None:
    async with open_channel(address) as channel:
        try:
            return await call(channel)
        except grpc.aio.AioRpcError as error:
            if reason := refusal(error):
                raise EkidenError(f"The worker at {address} cannot be drained: {reason}.") from None
            return None
