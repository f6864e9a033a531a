"""The processes that Ray runs. Each imports only its own half, so the router never loads JAX."""

import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any

import ray
import uvloop

from ekiden.config.schema import Config
from ekiden.config.topology import Group
from ekiden.console import configure_logging, first_error


class _Actor:
    """Runs a server on an event loop of its own, so that Ray's calls never delay a token."""

    def _launch(self, server: Coroutine[Any, Any, None]) -> None:
        self._ended: Future[Any] = Future()

        def run() -> None:
            try:
                self._ended.set_result(uvloop.run(server))
            except BaseException as error:
                self._ended.set_exception(first_error(error))

        configure_logging()
        threading.Thread(target=run, daemon=True).start()

    def ended(self) -> None:
        """Blocks while the server lives, then raises what ended it."""
        self._ended.result()


class WorkerActor(_Actor):
    def __init__(self, config: Config, group: Group, engines_on_host: int) -> None:
        from ekiden.worker.process import Site, serve_group
        from ekidenctl.parts import PARTS

        host = ray.util.get_node_ip_address() if config.ray_address else "127.0.0.1"
        self._addresses: Future[list[str]] = Future()
        site = Site(host, 0, engines_on_host)
        self._launch(serve_group(config, group, site, PARTS, self._addresses.set_result))

    def addresses(self) -> list[str]:
        """Blocks until the workers are ready."""
        wait([self._addresses, self._ended], return_when="FIRST_COMPLETED")
        if self._ended.done():
            self.ended()
        return self._addresses.result()


class RouterActor(_Actor):
    def __init__(self, config: Config) -> None:
        from router.server import serve_router

        async def discover() -> set[str]:  # not a method: Ray would run all of them on one event loop
            return self._addresses

        self._addresses: set[str] = set()
        self._launch(serve_router(config, discover))

    def set_addresses(self, addresses: set[str]) -> None:
        self._addresses = addresses
