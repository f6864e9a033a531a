"""Frames over gRPC: works between any two workers."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any
from weakref import WeakValueDictionary

import grpc
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from ekiden.cache.leases import Offer
from ekiden.core.errors import TransferError
from ekiden.core.layout import CacheLayout
from ekiden.core.messages import Source
from ekiden.core.runner import Frame
from ekiden.rpc import pages_pb2, pages_pb2_grpc
from ekiden.rpc.channels import open_channel
from ekiden.worker.buffers import empty_frame
from ekiden.worker.transport import Peer
from kvtransfer.control import LeaseService, failures, lease_from, refusals

_SERVICE = "ekiden.rpc.Frames"
_SLICE_BYTES = 1 << 20
_CONNECTIONS_PER_PEER = 2


class GrpcTransport:
    """The others extend it, since their leases go this way too."""

    def __init__(self) -> None:
        self._peers: dict[str, GrpcPeer] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def attach(self, worker_id: str, server: grpc.aio.Server, own: Peer, layout: CacheLayout) -> None:
        self._id, self._own = worker_id, own
        self._layout = layout
        pages_pb2_grpc.add_PagesServicer_to_server(LeaseService(own), server)
        read: Any = grpc.unary_stream_rpc_method_handler(self._send, pages_pb2.FrameRequest.FromString)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, {"Read": read})])

    def reach(self, source: Source) -> tuple[Peer, str]:
        return self._peer_at(source), "grpc"

    async def close(self) -> None:
        for peer in self._peers.values():
            for channel in peer.channels:
                await channel.close()

    def _peer_at(self, source: Source) -> "GrpcPeer":
        # A channel that has failed backs off for up to minutes, though its worker may be back.
        self._peers = {address: peer for address, peer in self._peers.items() if not peer.failed}
        if source.address not in self._peers:
            self._peers[source.address] = GrpcPeer(source.address, self._layout)
        return self._peers[source.address]

    async def _send(
        self, request: pages_pb2.FrameRequest, context: grpc.aio.ServicerContext[Any, bytes]
    ) -> None:
        async with refusals(context):
            frame = await self._own.read(request.lease, request.first, request.count)
        data = await asyncio.to_thread(_bytes_of, frame)
        digest = xxh3_64()
        # Frames that shared a connection would all end together, and leave it idle while they land.
        async with self._turns.setdefault(context.peer(), asyncio.Lock()):
            for start in range(0, len(data), _SLICE_BYTES):
                piece = data[start : start + _SLICE_BYTES].tobytes()
                digest.update(piece)
                await context.write(piece)
        await context.write(digest.digest())


class GrpcPeer:
    def __init__(self, address: str, layout: CacheLayout) -> None:
        self._layout = layout
        self.channels = [open_channel(address) for _ in range(_CONNECTIONS_PER_PEER)]
        self._readers: Iterator[grpc.aio.UnaryStreamMultiCallable[pages_pb2.FrameRequest, bytes]] = cycle(
            channel.unary_stream(f"/{_SERVICE}/Read", pages_pb2.FrameRequest.SerializeToString)
            for channel in self.channels
        )

    @property
    def failed(self) -> bool:
        return any(c.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE for c in self.channels)

    def lease(self, lease_id: str, hashes: list[bytes]) -> AsyncGenerator[Offer]:
        return lease_from(self.channels[0], lease_id, hashes)

    async def read(self, lease_id: str, first: int, count: int) -> Frame:
        frame = empty_frame(self._layout, count)
        data, filled, digest = _bytes_of(frame), 0, xxh3_64()
        call = next(self._readers)(pages_pb2.FrameRequest(lease=lease_id, first=first, count=count))
        with failures(call):
            async for piece in call:
                if filled + len(piece) <= len(data):
                    data[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
                    filled += len(piece)
                    digest.update(piece)
                elif filled == len(data) and piece == digest.digest():
                    return frame
                else:
                    break
        raise TransferError("a frame arrived with the wrong length or checksum")


@dataclass(frozen=True, slots=True)
class Detour:
    """A peer whose frames take another way. They are asked for on the channel that has the leases."""

    control: GrpcPeer
    fetch: Callable[[grpc.aio.Channel, pages_pb2.FrameRequest], Awaitable[Frame]]

    def lease(self, lease_id: str, hashes: list[bytes]) -> AsyncGenerator[Offer]:
        return self.control.lease(lease_id, hashes)

    async def read(self, lease_id: str, first: int, count: int) -> Frame:
        request = pages_pb2.FrameRequest(lease=lease_id, first=first, count=count)
        return await self.fetch(self.control.channels[0], request)


def _bytes_of(frame: Frame) -> NDArray[np.uint8]:
    return np.ascontiguousarray(frame).reshape(-1).view(np.uint8)
