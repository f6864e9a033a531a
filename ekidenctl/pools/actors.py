"""The processes that Ray runs. Each imports only its own half, so the router never loads JAX."""

import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any

import ray
import uvloop

from ekiden.config.live import LiveConfig
from ekiden.config.schema import Config
from ekiden.config.topology import Group
from ekiden.console import configure_logging, first_error
from ekiden.rpc.channels import join_address
from router.port import listen


class _Actor:
    """Runs a server on an event loop of its own, so that Ray's calls never delay a token."""

    def _launch(self, server: Coroutine[Any, Any, None]) -> None:
        self._ended: Future[Any] = Future()

        async def run() -> None:
            """Reports before the loop closes, which waits for threads that may be stuck."""
            try:
                await server
                self._ended.set_result(None)
            except BaseException as error:
                self._ended.set_exception(first_error(error))

        configure_logging()
        threading.Thread(target=uvloop.run, args=[run()], daemon=True).start()

    def ended(self) -> None:
        """Blocks while the server lives, then raises what ended it."""
        self._ended.result()


class WorkerActor(_Actor):
    """One host of a group."""

    def __init__(self, config: Config, group: Group) -> None:
        self._config = config
        self._group = group
        self._host = ray.util.get_node_ip_address() if config.ray_address else "127.0.0.1"

    def free_address(self) -> str:
        with listen(self._host, 0) as probe:
            return join_address(self._host, probe.getsockname()[1])

    def start(self, engines_on_host: int, host_index: int, coordinator: str) -> list[str]:
        """Blocks until the group is ready, then gives the addresses of the workers that this host leads."""
        from ekiden.worker.process import Site, serve_group
        from ekidenctl.parts import PARTS

        addresses: Future[list[str]] = Future()
        site = Site(self._host, {}, engines_on_host, host_index, coordinator)
        self._launch(serve_group(self._config, self._group, site, PARTS, addresses.set_result))
        wait([addresses, self._ended], return_when="FIRST_COMPLETED")
        if self._ended.done():
            self.ended()
        return addresses.result()


class RouterActor(_Actor):
    def __init__(self, live: LiveConfig, folder: str) -> None:
        from router.server import serve_router

        async def discover() -> set[str]:  # not a method: Ray would run all of them on one event loop
            return self._addresses

        os.chdir(folder)  # the config's paths are relative to it
        self._addresses: set[str] = set()
        self._launch(serve_router(live, discover))

    def set_addresses(self, addresses: set[str]) -> None:
        self._addresses = addresses
