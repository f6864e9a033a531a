"""For `runner: timed`: real leases over gRPC, and frames that only take time."""

from collections.abc import AsyncGenerator, Collection

from ekiden.cache.leases import Offer
from ekiden.core.messages import Source
from ekiden.core.runner import Frame
from ekiden.cost.model import Links
from ekiden.timed.runner import TimedLink
from ekiden.worker.transport import Peer
from kvtransfer.grpc_transport import GrpcTransport


class TimedTransport(GrpcTransport):
    """Pulls share the receiver's link. Unlike in the simulator, the sender's is never the limit."""

    def __init__(self, links: Links, page_size: int, group: Collection[str]) -> None:
        super().__init__()
        self._group = group
        self._near, self._far = TimedLink(links.group, page_size), TimedLink(links.network, page_size)

    def reach(self, source: Source) -> tuple[Peer, str]:
        link = self._near if source.worker in self._group else self._far
        return _TimedPull(self._peer_at(source), link), "timed"


class _TimedPull:
    def __init__(self, peer: Peer, link: TimedLink) -> None:
        self._peer = peer
        self._link = link
        self._pages = 0

    def lease(self, lease_id: str, hashes: list[bytes]) -> AsyncGenerator[Offer]:
        self._pages = len(hashes)
        return self._peer.lease(lease_id, hashes)

    async def read(self, lease_id: str, first: int, count: int) -> Frame:
        return await self._link.carry(count, ends_pull=first + count == self._pages)
