"""Prometheus metrics about the workers. Those about requests are in `router.api`."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily

from ekiden.core.messages import Report
from ekiden.core.settings import ROLES
from router.policy.fleet import Fleet
from router.policy.worker import Worker

_GAUGES: dict[str, tuple[str, Callable[[Worker], int]]] = {
    "running": ("Sequences that hold pages", lambda worker: worker.reported.running),
    "waiting": ("Sequences that wait for pages", lambda worker: worker.reported.waiting),
    "pages_in_use": (
        "Device pages held by sequences and leases",
        lambda worker: worker.reported.pages_in_use,
    ),
    "leases": ("Leases under which peers may pull pages", lambda worker: worker.reported.leases),
    "pages": ("Device pages in all", lambda worker: worker.hello.info.pages),
    "compilations": ("Programs compiled or loaded", lambda worker: worker.compilations),
}


class ClusterMetrics:
    def __init__(self, registry: CollectorRegistry, fleet: Fleet) -> None:
        self._fleet = fleet
        self._transfer_bytes = Counter(
            "ekiden_kv_transfer_bytes", "KV that workers have pulled", ["transport"], registry=registry
        )
        self._transfer_bytes.labels("grpc")
        registry.register(self)

    def count(self, report: Report) -> None:
        for transport, pulled in report.pulled_bytes.items():
            self._transfer_bytes.labels(transport).inc(pulled)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        census = GaugeMetricFamily("ekiden_workers", "Connected workers", labels=["role", "state"])
        counts = {(role, "ready"): 0 for role in ROLES}  # an empty pool is news too
        for worker in list(self._fleet.workers.values()):
            counts[worker.role, worker.state] = counts.get((worker.role, worker.state), 0) + 1
        for labels, count in counts.items():
            census.add_metric(labels, count)
        yield census
        for name, (description, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"ekiden_worker_{name}", description, labels=["worker", "role"])
            for worker in list(self._fleet.workers.values()):
                gauge.add_metric([worker.id, worker.role], read(worker))
            yield gauge
