"""For kv_transfer.py: a gRPC stream that sends the same MiB again and again, to a client that drops it."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import uvloop

_MESSAGE = os.urandom(1 << 20)
_METHOD = "/Bare/Read"


def _handlers(send: Any) -> list[Any]:
    return [
        grpc.method_handlers_generic_handler(
            "Bare", {"Read": grpc.unary_stream_rpc_method_handler(send, int)}
        )
    ]


def serve_sync(address: str) -> None:
    def send(size: int, context: Any) -> Iterator[bytes]:
        return (_MESSAGE for _ in range(size // len(_MESSAGE)))

    server = grpc.server(ThreadPoolExecutor(1), _handlers(send))
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def serve_asyncio(address: str) -> None:
    async def send(size: int, context: Any) -> None:
        for _ in range(size // len(_MESSAGE)):
            await context.write(_MESSAGE)

    async def serve() -> None:
        server = grpc.aio.server(handlers=_handlers(send))
        server.add_insecure_port(address)
        await server.start()
        await server.wait_for_termination()

    uvloop.run(serve())


def sync_client(address: str) -> Callable[[int], Awaitable[float]]:
    read: Any = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]).unary_stream(_METHOD)

    def speed(size: int) -> float:
        began_s = time.perf_counter()
        return sum(map(len, read(b"%d" % size, wait_for_ready=True))) / (time.perf_counter() - began_s)

    return lambda size: asyncio.to_thread(speed, size)


def asyncio_client(address: str) -> Callable[[int], Awaitable[float]]:
    read: Any = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]).unary_stream(_METHOD)

    async def speed(size: int) -> float:
        began_s = time.perf_counter()
        call = read(b"%d" % size, wait_for_ready=True)
        return sum([len(message) async for message in call]) / (time.perf_counter() - began_s)

    return speed


KINDS = {"bare sync": (serve_sync, sync_client), "bare asyncio": (serve_asyncio, asyncio_client)}
