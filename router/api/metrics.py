"""What clients see of the service, for Prometheus. Every label's values come from the code or the config."""

from collections.abc import Iterable
from functools import partial
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from router.api.record import REFUSALS, RESULTS, Record
from router.api.reply import TIERS

_WAIT_BUCKETS_S = (0.002, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)
_TPOT_BUCKETS_S = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1)


class ApiMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, namespace="ekiden", registry=registry)
        gauge = partial(Gauge, namespace="ekiden", registry=registry)
        histogram = partial(Histogram, namespace="ekiden", registry=registry, buckets=_WAIT_BUCKETS_S)
        self.in_flight = gauge("requests_in_flight", "Requests being answered.")
        self.waiting = gauge("requests_waiting", "Requests that wait in the router for a worker.")
        self.config_refused = gauge("config_refused", "1 while the config file's text is not in force.")
        self._requests = counter(
            "requests", "Ended requests. The outcome is ok, cancelled or an error code.", ["api", "outcome"]
        )
        self._results = counter(
            "results", "Requests, by how they fared against their targets.", ["class", "result"]
        )
        self._refusals = counter("refusals", "Requests that were told to retry.", ["tenant", "reason"])
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens that came from a cache.", ["tier"])
        self._completion_tokens = counter("completion_tokens", "Generated tokens.")
        self._moves = counter("moves", "Times that a stream moved to another worker, with its KV.")
        self._recoveries = counter("recoveries", "Times that a request lost its worker and went to another.")
        self._ttft_s = histogram("ttft_seconds", "From a request's arrival to its first token.")
        self._tpot_s = histogram(
            "tpot_seconds", "The mean gap between a reply's tokens.", buckets=_TPOT_BUCKETS_S
        )
        self._stage_s = histogram("stage_seconds", "The time that a request spent in each stage.", ["stage"])
        for tier in TIERS:
            self._cached_tokens.labels(tier)

    def expect(self, class_names: Iterable[str], tenants: Iterable[str]) -> None:
        """Prometheus's `rate` misses the first count of a series that did not start at zero."""
        for labels in product(class_names, RESULTS):
            self._results.labels(*labels)
        for tenant, reason in product(tenants, REFUSALS):
            self._refusals.labels(tenant, reason)

    def observe(self, record: Record) -> None:
        self._requests.labels(record.api, record.outcome).inc()
        if result := record.result:
            self._results.labels(record.class_name, result).inc()
        if result == "refused":
            self._refusals.labels(record.tenant, record.outcome).inc()
        self._prompt_tokens.inc(record.usage.prompt_tokens)
        self._completion_tokens.inc(record.usage.completion_tokens)
        for tier, tokens in record.usage.cached_by_tier.items():
            self._cached_tokens.labels(tier).inc(tokens)
        self._moves.inc(record.journey.moves)
        self._recoveries.inc(record.journey.recoveries)
        if record.ttft_s is not None:
            self._ttft_s.observe(record.ttft_s)
        if record.tpot_s is not None:
            self._tpot_s.observe(record.tpot_s)
        for stage, seconds in record.stages_s().items():
            if seconds is not None:
                self._stage_s.labels(stage).observe(seconds)
