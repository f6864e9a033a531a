"""How much each tenant has had lately."""

import math
from collections import defaultdict
from collections.abc import Mapping

_MEMORY_S = 30


class Shares:
    """Usage is worker-seconds, decaying, divided by the tenant's weight."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.weights = weights
        self._usage: defaultdict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))  # and as of when
        self._squeezed_s: dict[str, float] = {}

    def usage(self, tenant: str, now: float) -> float:
        usage, then = self._usage[tenant]
        return usage and usage * math.exp((then - now) / _MEMORY_S)

    def charge(self, tenant: str, work_s: float, now: float) -> None:
        self._usage[tenant] = self.usage(tenant, now) + work_s / self.weights.get(tenant, 1), now

    def note_refused(self, tenant: str, now: float) -> None:
        self._squeezed_s[tenant] = now

    def must_yield(self, tenant: str, now: float) -> bool:
        """Whether a tenant that has had less was refused lately."""
        usage = self.usage(tenant, now)
        return any(
            now - then < _MEMORY_S and self.usage(other, now) < usage
            for other, then in self._squeezed_s.items()
        )
