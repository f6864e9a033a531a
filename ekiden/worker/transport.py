"""How pages get from one worker to another. The implementations are in `kvtransfer`."""

from collections.abc import AsyncGenerator
from typing import Protocol

import grpc

from ekiden.cache.leases import Offer
from ekiden.core.layout import CacheLayout
from ekiden.core.messages import Source
from ekiden.core.runner import Frame


class Peer(Protocol):
    """A worker's cache, as a receiver sees it. Every failure is a `TransferError`."""

    def lease(self, lease_id: str, hashes: list[bytes]) -> AsyncGenerator[Offer]:
        """Hold the named pages until the generator is closed. Yields whenever the peer makes progress."""

    async def read(self, lease_id: str, first: int, count: int) -> Frame:
        """Fetch some of the offered pages. `count` is one of the layout's `frame_sizes`."""


class Transport(Protocol):
    """One worker's end."""

    def attach(self, worker_id: str, server: grpc.aio.Server, own: Peer, layout: CacheLayout) -> None:
        """Let other workers reach this one's cache. Called once, before the server starts."""

    def reach(self, source: Source) -> tuple[Peer, str]:
        """The peer, and the name of the link that its frames take."""

    async def close(self) -> None: ...
