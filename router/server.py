"""A router process: the HTTP server and the cluster behind it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import uvicorn
from prometheus_client import CollectorRegistry

from ekiden.config.live import LiveConfig
from ekiden.console import settle_garbage_collector
from ekiden.rpc.channels import join_address
from router.api.app import create_app
from router.cluster import Cluster
from router.port import listen
from router.text.model_text import ModelText

log = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # longer than clients and load balancers keep theirs, so they never reuse a closed one


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process's owner handles them, and cancels `serve_router`


async def serve_router(live: LiveConfig, discover: Callable[[], Awaitable[set[str]]]) -> None:
    """Serve until cancelled. `discover` gives the workers' addresses, and is asked again and again."""
    config = live.current
    with listen(config.host, config.port) as port:
        text = ModelText.load(config.model, config.tokenizer)
        registry = CollectorRegistry()
        cluster = Cluster(config, text.vocab_size, registry)
        app = create_app(cluster, text, config, registry)
        settings = uvicorn.Config(
            app, lifespan="off", log_level="warning", access_log=False, timeout_keep_alive=_KEEP_ALIVE_S
        )
        settle_garbage_collector()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(cluster.run(discover))
            tasks.create_task(_Server(settings).serve([port]))
            while cluster.unready_reason:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            log.info("Serving %s at http://%s/v1", config.name, join_address(config.host, config.port))
