"""What clients see of the service, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_TTFT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)
_TPOT_BUCKETS_S = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1)


class ApiMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.requests = Counter(
            "ekiden_requests",
            "Ended requests. The outcome is ok, cancelled or an error code.",
            ["api", "outcome"],
            registry=registry,
        )
        self.in_flight = Gauge("ekiden_requests_in_flight", "Requests being answered.", registry=registry)
        self.prompt_tokens = Counter(
            "ekiden_prompt_tokens", "Prompt tokens, cached ones included.", registry=registry
        )
        self.cached_tokens = Counter(
            "ekiden_cached_tokens", "Prompt tokens that came from a cache.", registry=registry
        )
        self.completion_tokens = Counter("ekiden_completion_tokens", "Generated tokens.", registry=registry)
        self.ttft_s = Histogram(
            "ekiden_ttft_seconds",
            "From a request's arrival to its first token.",
            buckets=_TTFT_BUCKETS_S,
            registry=registry,
        )
        self.tpot_s = Histogram(
            "ekiden_tpot_seconds",
            "The mean gap between the tokens of a finished choice.",
            buckets=_TPOT_BUCKETS_S,
            registry=registry,
        )
