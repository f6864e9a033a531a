"""Leases over gRPC. Every transport that crosses processes uses these, whatever carries its frames."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

import grpc

from ekiden.cache.leases import Offer
from ekiden.core.errors import TransferError
from ekiden.rpc import pages_pb2, pages_pb2_grpc
from ekiden.rpc.wire import split_hashes
from ekiden.worker.transport import Peer


class LeaseService(pages_pb2_grpc.PagesServicer):
    def __init__(self, own: Peer) -> None:
        self._own = own

    async def Lease(  # type: ignore[override]  # it writes to the context, so `finally` runs on cancellation
        self, request: pages_pb2.LeaseRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        offers = self._own.lease(request.lease, split_hashes(request.hashes))
        async with refusals(context), aclosing(offers):
            async for offer in offers:
                await context.write(pages_pb2.Offer(pages=offer.pages, final=offer.final))


async def lease_from(channel: grpc.aio.Channel, lease_id: str, hashes: list[bytes]) -> AsyncGenerator[Offer]:
    request = pages_pb2.LeaseRequest(lease=lease_id, hashes=b"".join(hashes))
    call = pages_pb2_grpc.PagesStub(channel).Lease(request)
    with failures(call):
        async for offer in call:
            yield Offer(offer.pages, offer.final)


@asynccontextmanager
async def refusals(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """On the server: send a `TransferError` to the caller."""
    try:
        yield
    except TransferError as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


@contextmanager
def failures(call: grpc.aio.Call) -> Iterator[None]:
    """On the client: any failure of the call is a `TransferError`, and leaving early cancels it."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise TransferError(f"{error.code().name}: {error.details()}") from None
    finally:
        call.cancel()
