"""What all requests share: the cluster, the config in force, and whether the router is stopping."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic

from prometheus_client import CollectorRegistry

from ekiden.config.schema import Config
from router.api.auth import Keys
from router.api.errors import ApiError, ShuttingDownError
from router.api.metrics import ApiMetrics
from router.api.recent import Recent
from router.api.record import Record, log_record
from router.api.targets import TargetRules
from router.generation import Backend
from router.text.model_text import ModelText

log = logging.getLogger(__name__)

_POLL_S = 0.05


class Service:
    def __init__(
        self,
        backend: Backend,
        text: ModelText,
        config: Config,
        config_problem: Callable[[], str],
        registry: CollectorRegistry,
    ) -> None:
        self.backend = backend
        self.text = text
        self.config_problem = config_problem
        self.registry = registry
        self.recent = Recent()
        self._cutoffs: set[asyncio.Timeout] = set()  # one for each request being answered
        self.stopping = False
        self._metrics = ApiMetrics(registry)
        self._metrics.in_flight.set_function(lambda: self.in_flight)
        self._metrics.waiting.set_function(lambda: backend.waiting)
        self._metrics.config_refused.set_function(lambda: bool(config_problem()))
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Requests that have arrived keep the tenant and the targets that they had."""
        self.config, self.keys, self.rules = config, Keys(config), TargetRules(config)
        self._metrics.expect(self.rules.class_names, config.api_keys or [""])

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.config.name):
            message = f"The model `{name}` is not served here. This server has `{self.config.name}`."
            raise ApiError(404, "model_not_found", message, "model")

    def check_ready(self) -> None:
        if (reason := self.backend.unready_reason) is not None:
            raise ApiError(503, "unavailable", reason)

    @property
    def in_flight(self) -> int:
        return len(self._cutoffs)

    @asynccontextmanager
    async def open_request(self) -> AsyncIterator[None]:
        """`wind_down` waits for the block, and `cut_off` ends it."""
        cutoff = asyncio.timeout(None)
        self._cutoffs.add(cutoff)
        try:
            async with cutoff:
                yield
        except TimeoutError:
            if cutoff.expired():
                raise ShuttingDownError from None
            raise
        finally:
            self._cutoffs.remove(cutoff)

    def account_for(self, record: Record) -> None:
        self._metrics.observe(record)
        self.recent.add(record)
        log_record(record)

    async def wind_down(self) -> None:
        """Take no more requests, and wait for the open ones until the grace period is over."""
        self.stopping, grace_s = True, self.config.shutdown_grace_s
        log.info("Stopping within %g s. Open requests: %d", grace_s, self.in_flight)
        deadline_s = monotonic() + grace_s
        while self._cutoffs and monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    def cut_off(self) -> None:
        """End every open request with an error."""
        self.stopping = True
        for cutoff in self._cutoffs:
            cutoff.reschedule(0)
