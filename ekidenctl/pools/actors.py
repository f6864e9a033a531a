"""The processes that Ray runs. Each imports only its own half, so the router never loads JAX.

No call blocks, so a process that does not answer is frozen, and a new controller finds every actor free.
No method is `async` either, for Ray would then call them off the main thread, which alone can catch SIGTERM.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial

import ray
import uvloop

from ekiden.config.live import LiveConfig
from ekiden.config.schema import Config
from ekiden.config.topology import Group
from ekiden.console import catch_sigterm, configure_logging, first_error, fulfil
from ekiden.core.errors import EkidenError
from ekiden.rpc.channels import join_address
from router.port import listen


class _Actor:
    """Runs a server on an event loop of its own, so that Ray's calls never delay a token."""

    def __init__(self) -> None:
        self._ended: Future[None] = Future()
        self._terminated = catch_sigterm()
        configure_logging()
        threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()

    def _launch(self, serve: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            """Reports before the loop closes, which waits for threads that may be stuck."""
            try:
                await serve()
                os._exit(0)  # it was told to stop, and has drained
            except BaseException as error:
                self._ended.set_exception(first_error(error))

        threading.Thread(target=uvloop.run, args=[run()], daemon=True).start()

    def _raise_if_ended(self) -> None:
        if self._ended.done():
            self._ended.result()


class WorkerActor(_Actor):
    """One host of a group."""

    def __init__(self, config: Config, group: Group, host_index: int) -> None:
        super().__init__()
        self._config, self._group, self._host_index = config, group, host_index
        self._host = ray.util.get_node_ip_address() if config.ray_address else "127.0.0.1"
        self._started = False
        self._led: list[str] | None = None

    def locate(self) -> tuple[str, str]:
        """Its node, and a free address there."""
        with listen(self._host, 0) as probe:
            return ray.get_runtime_context().get_node_id(), join_address(self._host, probe.getsockname()[1])

    def start(self, engines_on_host: int, coordinator: str) -> None:
        """Only the first call counts."""
        if not self._started:
            self._started = True
            self._launch(partial(self._serve, engines_on_host, coordinator))

    def check(self) -> list[str] | None:
        """Once the group is ready, the addresses of the workers that this host leads."""
        self._raise_if_ended()
        return self._led

    def _serve(self, engines_on_host: int, coordinator: str) -> Awaitable[None]:
        from ekiden.worker.process import Site, serve_group
        from ekidenctl.parts import PARTS

        def on_ready(addresses: list[str]) -> None:
            self._led = addresses

        site = Site(self._host, {}, engines_on_host, self._host_index, coordinator)
        return serve_group(self._config, self._group, site, PARTS, on_ready, self._terminated)


class RouterActor(_Actor):
    def __init__(self, live: LiveConfig, folder: str) -> None:
        from router.server import serve_router

        async def discover() -> set[str]:
            return self._addresses

        async def serve() -> None:
            stopping = asyncio.Event()
            asyncio.wrap_future(self._terminated).add_done_callback(lambda _: stopping.set())
            await serve_router(live, discover, stopping)
            raise EkidenError("it was told to stop")  # Ray would report an exit as a crash

        super().__init__()
        logging.getLogger(LiveConfig.__module__).setLevel(logging.CRITICAL)  # the controller logs each edit
        os.chdir(folder)  # the config's paths are relative to it
        self._addresses: set[str] = set()
        self._launch(serve)

    def check(self, addresses: set[str], stopping: bool) -> None:
        self._raise_if_ended()
        self._addresses = addresses
        if stopping:
            fulfil(self._terminated)


def _exit_with_parent(raylet_pid: int) -> None:
    """Ray's own check can fail while its head is away, and the orphan would hold its chips for ever."""
    while os.getppid() == raylet_pid:
        time.sleep(0.5)
    os._exit(1)
