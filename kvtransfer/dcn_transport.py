"""Frames by `jax.experimental.transfer`: over the host network, without passing through Python.

Its server has no authentication and no checksum, cannot call off a pull, and waits for ever on a
stalled peer. Leases and the request for each frame go over gRPC.
"""

import asyncio
import secrets
import socket
from datetime import datetime, timedelta
from typing import Any

import grpc
import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import JaxRuntimeError
from jax.experimental import transfer

from ekiden.core.errors import EkidenError, TransferError
from ekiden.core.layout import CacheLayout
from ekiden.core.messages import Source
from ekiden.core.runner import Frame, Runner
from ekiden.multihost.collectives import on_device
from ekiden.rpc import pages_pb2, pages_pb2_grpc
from ekiden.rpc.channels import join_address
from ekiden.worker.transport import Peer
from kvtransfer.control import failures, refusals
from kvtransfer.grpc_transport import Detour, GrpcTransport

_SOCKETS = 2
_COPIES = 8
_COPY_BYTES = 2 << 20
_POLL_S = 0.001  # a thread that waited instead could not be got back from a stalled peer


@jax.jit
def checksum(frame: jax.Array) -> jax.Array:
    """Each element is weighted by an odd number that follows from its place, so any one change shows."""
    bits = frame.reshape(-1).astype(jnp.uint32)
    return jnp.sum(bits * (2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1))


class DcnTransport(GrpcTransport, pages_pb2_grpc.DcnServicer):
    """A frame goes from the source's first device to the receiver's, so their layouts do not matter.

    It is never staged in JAX's unpinned host memory, which is known to corrupt bfloat16.
    """

    def __init__(self, runner: Runner, device: jax.Device, host: str, timeout_s: float) -> None:
        if host in ("0.0.0.0", "::"):
            raise EkidenError(
                f"kv_transfer: dcn has no authentication, so it does not listen on {host}. "
                "Give --host the address at which other workers reach this one."
            )
        super().__init__()
        self._device = device
        self._layout = runner.info.identity.layout
        self._timeout_s = timeout_s
        self._connections: dict[str, Any] = {}
        self._fetches: set[asyncio.Task[Frame]] = set()
        try:
            address = join_address(str(socket.getaddrinfo(host, 0)[0][4][0]), 0)
            self._server = transfer.start_transfer_server(
                device.client, address, [address] * _SOCKETS, _COPIES, _COPY_BYTES
            )
            asyncio.run(self._try_out(runner))
        except (OSError, RuntimeError, TransferError) as error:
            raise EkidenError(
                f"kv_transfer: dcn does not work here ({error}). Set `kv_transfer: grpc`."
            ) from error

    def attach(self, worker_id: str, server: grpc.aio.Server, own: Peer, layout: CacheLayout) -> None:
        super().attach(worker_id, server, own, layout)
        pages_pb2_grpc.add_DcnServicer_to_server(self, server)

    def reach(self, source: Source) -> tuple[Peer, str]:
        return Detour(self._peer_at(source), self._fetch), "dcn"

    async def close(self) -> None:
        for fetch in self._fetches:
            fetch.cancel()
        await super().close()

    async def Display(self, request: pages_pb2.FrameRequest, context: Any) -> pages_pb2.Displayed:
        async with refusals(context):
            frame = await self._own.read(request.lease, request.first, request.count)
        return await self._display(frame)

    async def _fetch(self, channel: grpc.aio.Channel, request: pages_pb2.FrameRequest) -> Frame:
        """If the caller is cancelled, the frame is still collected, which frees it at the source."""

        async def ask_and_collect() -> Frame:
            call = pages_pb2_grpc.DcnStub(channel).Display(request, timeout=self._timeout_s)
            with failures(call):
                displayed = await call
            return await self._collect(displayed, request.count)

        def forget(fetch: asyncio.Task[Frame]) -> None:
            self._fetches.discard(fetch)
            if not fetch.cancelled():
                fetch.exception()  # or asyncio would log that of an abandoned fetch

        fetch = asyncio.create_task(ask_and_collect())
        self._fetches.add(fetch)
        fetch.add_done_callback(forget)
        await asyncio.wait([fetch])  # unlike a plain await, this passes no cancellation on
        return fetch.result()

    async def _display(self, frame: Frame) -> pages_pb2.Displayed:
        key, loop = secrets.randbits(63) + 1, asyncio.get_running_loop()

        def display() -> None:
            array = on_device(frame, self._device)
            self._server.await_pull(key, [array, checksum(array)], self._deadline())

        await asyncio.to_thread(display)
        # The server drops what has expired only when it is next used.
        loop.call_later(1.1 * self._timeout_s, self._use_server)
        return pages_pb2.Displayed(address=self._server.address(), key=key)

    def _use_server(self) -> None:
        self._server.await_pull(0, [], self._deadline())

    async def _collect(self, displayed: pages_pb2.Displayed, pages: int) -> jax.Array:
        address = displayed.address
        if address not in self._connections:
            self._connections[address] = self._server.connect(address)
        connection, sharding = (
            self._connections[address],
            jax.sharding.make_single_device_sharding(self._device),
        )
        shapes = [
            jax.ShapeDtypeStruct(
                self._layout.frame_shape(pages), self._layout.frame_dtype, sharding=sharding
            ),
            jax.ShapeDtypeStruct((), jnp.uint32, sharding=sharding),
        ]
        try:
            pulled: list[Any] = connection.pull(displayed.key, shapes, self._deadline())
            frame: jax.Array = pulled[0]
            async with asyncio.timeout(self._timeout_s):
                # No program may take the frame sooner: the device would stand still until it came.
                while not all(array.is_ready() for array in pulled):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
            intact = await asyncio.to_thread(lambda: int(checksum(frame)) == int(pulled[1]))
        except (JaxRuntimeError, TimeoutError) as error:
            if connection in self._connections.values():
                del self._connections[address]
                connection._poison_connection()  # the only way to get back the buffers of its pulls
            raise TransferError(f"no frame came from {address}: {error!r}") from None
        if not intact:
            raise TransferError("a frame arrived with the wrong checksum")
        return frame

    async def _try_out(self, runner: Runner) -> None:
        """Pull a frame of each size from ourselves, which also compiles all that a pull needs."""
        for size in self._layout.frame_sizes:
            bits = np.random.default_rng(size).bytes(size * self._layout.page_bytes)
            sample = np.frombuffer(bits, self._layout.frame_dtype).reshape(self._layout.frame_shape(size))
            for frame in (sample, runner.read_pages([0] * size)):
                await self._collect(await self._display(frame), size)

    def _deadline(self) -> datetime:
        return datetime.now() + timedelta(seconds=self._timeout_s)
