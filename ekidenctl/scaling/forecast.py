"""The demand to provide for: what is measured, what refusals hide, and what is coming."""

from collections import deque
from collections.abc import Sequence

from ekiden.config.schema import Config
from ekiden.core.messages import Tally
from ekidenctl.scaling.demand import Demand, Meter
from ekidenctl.scaling.splits import Split
from router.policy.worker import Worker

# The memories of the running means, in readings, which come once a second.
_MISSES_S = 30
_LEVEL_S = 45
_TREND_S = 240
_LEARN_S = 60
_FORGET_S = 600

_TOLERATED = 0.1  # the share of requests that may miss their targets
_BENEFIT_OF_DOUBT = 10  # requests that are taken to have met them, so that a few misses prove nothing
_LEAST_FULL = 0.7  # pools that are emptier miss for a reason that more workers would not mend
_STEADY = 1.05
_MOST_GROWTH = 1.25  # a burst looks like a trend, and an overshoot is paid for until the hold ends


class Forecast:
    def __init__(self, config: Config) -> None:
        self._meter = Meter(config)
        self._readings = 0
        self._level = self._older = Demand()
        self._met = self._missed = 0.0  # lately
        self._full_at = 1.0  # the use, by the cost model, at which the pools really are full
        self._growth = 1.0
        self._levels: deque[tuple[float, Demand]] = deque()

    @property
    def missed(self) -> float:
        return self._missed / (self._met + self._missed + _BENEFIT_OF_DOUBT)

    @property
    def is_missing(self) -> bool:
        return self.missed > _TOLERATED

    def observe(self, config: Config, workers: Sequence[Worker], now: float) -> None:
        self._average(*self._meter.read(workers, now))
        roles = [worker.role for worker in workers if worker.state == "ready"]
        ready = Split(roles.count("prefill"), max(1, roles.count("decode")))
        use, older_use = self._level.use(ready, config), self._older.use(ready, config)

        # Each mean lags by its memory, so their difference is a slope.
        lead = (config.autoscale.start_up_s + _LEVEL_S) / (_TREND_S - _LEVEL_S)
        growth = 1 + lead * max(0, 1 - older_use / use) if use else 1
        if self.is_missing and use > _LEAST_FULL:
            if growth < _STEADY:  # otherwise the rise explains the misses
                self._full_at += (min(use, self._full_at) - self._full_at) / _LEARN_S
            growth = max(growth, max(1, self._full_at / use) / (1 - self.missed))
        else:
            self._full_at += (1 - self._full_at) / _FORGET_S
        self._growth = min(growth, _MOST_GROWTH)
        self._levels.append((now, self._level))
        while self._levels[0][0] < now - config.autoscale.hold_s:
            self._levels.popleft()

    def demand(self, config: Config, split: Split) -> Demand:
        """No less than it has lately been, for a worker that goes takes long to get back."""
        if config.autoscale.roles_only:
            return self._level
        demands = [self._level.times(self._growth), *(level for _, level in self._levels)]
        return max(demands, key=lambda demand: demand.use(split, config)).times(1 / self._full_at)

    def _average(self, demand: Demand, tally: Tally) -> None:
        self._readings += 1
        self._level = self._level.toward(demand, 1 / min(_LEVEL_S, self._readings))
        self._older = self._older.toward(demand, 1 / min(_TREND_S, self._readings))
        kept = 1 - 1 / _MISSES_S
        self._met = self._met * kept + tally.met
        self._missed = self._missed * kept + tally.missed
