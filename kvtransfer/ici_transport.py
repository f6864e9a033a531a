"""Frames from device to device, between the workers of one group. Any other peer is reached over gRPC."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from ekiden.config.topology import Member
from ekiden.core.errors import TransferError
from ekiden.core.layout import CacheLayout
from ekiden.core.messages import Source
from ekiden.core.runner import Frame
from ekiden.multihost.host import Host
from ekiden.rpc import pages_pb2, pages_pb2_grpc
from ekiden.rpc.group_pb2 import Crossing
from ekiden.worker.transport import Peer
from kvtransfer.control import failures, refusals
from kvtransfer.ferry import Ferry
from kvtransfer.grpc_transport import Detour, GrpcTransport


def make_ici_transports(host: Host) -> dict[Member, "IciTransport"]:
    afar = frozenset(member.id for member in host.group.members if member not in host.runners)
    links = Links(afar, Ferry(host, host.post) if host.post and host.runners else None)
    return {member: IciTransport(links) for member in host.runners}


@dataclass(frozen=True, slots=True)
class Links:
    """How the workers of one process reach the rest of their group."""

    afar: frozenset[str] = frozenset()  # the ids of those on other hosts
    ferry: Ferry | None = None
    # Those in this process are read directly, and `write_pages` moves the frame with a `device_put`.
    near: dict[str, Peer] = field(default_factory=dict)


class IciTransport(GrpcTransport, pages_pb2_grpc.IciServicer):
    def __init__(self, links: Links) -> None:
        super().__init__()
        self._links = links

    def attach(self, worker_id: str, server: grpc.aio.Server, own: Peer, layout: CacheLayout) -> None:
        self._links.near[worker_id] = own
        super().attach(worker_id, server, own, layout)
        pages_pb2_grpc.add_IciServicer_to_server(self, server)

    def reach(self, source: Source) -> tuple[Peer, str]:
        if source.worker in self._links.near:
            return self._links.near[source.worker], "ici"
        if self._links.ferry and source.worker in self._links.afar:
            return Detour(self._peer_at(source), partial(self._fetch, self._links.ferry)), "ici"
        return super().reach(source)

    async def Book(self, request: pages_pb2.BookRequest, context: Any) -> pages_pb2.Booked:
        wanted, ferry = request.frame, self._links.ferry
        async with refusals(context):
            if ferry is None or request.receiver not in self._links.afar:
                raise TransferError(f"{request.receiver} is not on another host of {self._id}'s group")
            frame = await self._own.read(wanted.lease, wanted.first, wanted.count)
            crossing = Crossing(
                id=request.crossing, source=self._id, receiver=request.receiver, pages=wanted.count
            )
            ferry.book(crossing, frame)
        return pages_pb2.Booked()

    async def _fetch(self, ferry: Ferry, channel: grpc.aio.Channel, wanted: pages_pb2.FrameRequest) -> Frame:
        """From another host of this slice."""
        with ferry.expect() as (crossing, frame):
            request = pages_pb2.BookRequest(frame=wanted, crossing=crossing, receiver=self._id)
            with failures(call := pages_pb2_grpc.IciStub(channel).Book(request)):
                await call
            return await frame
