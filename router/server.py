"""A router process: the HTTP server and the cluster behind it."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import uvicorn
from prometheus_client import CollectorRegistry

from ekiden.config.live import LiveConfig
from ekiden.config.schema import Config
from ekiden.console import allow_many_connections, return_free_heap, settle_garbage_collector
from ekiden.rpc.channels import join_address, secure
from router.api.app import create_app
from router.api.record import log_records_to_stdout
from router.api.service import Service
from router.cluster import Cluster
from router.port import listen
from router.text.model_text import ModelText

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # longer than clients and load balancers keep theirs, so they never reuse a closed one
_YOUNG_OBJECTS = 10_000  # more than a step's tokens make for a moment, or each step would cost a collection
_LAST_ERRORS_S = 1
_LAST_BYTES_S = 5  # for slow clients to read what is already written, before the process exits


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process's owner handles them, and cancels `serve_router`


async def serve_router(
    live: LiveConfig, discover: Callable[[], Awaitable[set[str]]], stopping: asyncio.Event
) -> None:
    """Serve until cancelled, or until `stopping` is set and the open requests have ended.

    `discover` gives the workers' addresses, and is asked again and again.
    """
    await live.catch_up()  # a key may have been revoked since this copy was made
    config = live.current
    config.check_exposure()
    secure(config)
    log_records_to_stdout()
    allow_many_connections()
    with listen(config.host, config.port) as port:
        text = ModelText.load(config.model, config.tokenizer)
        registry = CollectorRegistry()
        cluster = Cluster(config, text.vocab_size, registry)
        service = Service(cluster, text, config, lambda: live.problem, registry)
        server = _Server(_http_settings(service))
        settle_garbage_collector()
        return_free_heap()
        gc.set_threshold(_YOUNG_OBJECTS)
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(server.serve([port]))
            chores = (cluster.run(discover), _apply_edits(live, cluster, service), _announce(config, cluster))
            others = [tasks.create_task(chore) for chore in chores]
            try:
                await stopping.wait()
                await service.wind_down()
            finally:  # on Ctrl-C too, clients get an error rather than a dead connection
                service.cut_off()
                server.should_exit = True
                await asyncio.wait([serving], timeout=_LAST_ERRORS_S)
            await serving
            for task in others:
                task.cancel()


def _http_settings(service: Service) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(service),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_LAST_BYTES_S,
    )


async def _apply_edits(live: LiveConfig, cluster: Cluster, service: Service) -> None:
    async for config in live.changes():
        cluster.reconfigure(config)
        service.configure(config)


async def _announce(config: Config, cluster: Cluster) -> None:
    while cluster.unready_reason:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    url = f"http://{join_address(config.host, config.port)}"
    log.info("Serving %s at %s/v1, with a status page at %s/", config.name, url, url)
