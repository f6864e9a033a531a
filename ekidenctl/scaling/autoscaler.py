"""Sizes the pools: the fewest chips that will carry the demand when a worker started now is ready."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

from ekiden.config.schema import Config
from ekidenctl.scaling.demand import Demand, Meter, Split
from ekidenctl.scaling.steps import Counts, Unit, count_workers
from router.policy.worker import Worker

PERIOD_S = 1.0
_MEMORY_S = 30  # of the demand's level
_TREND_S = 120
_REST_S = 30  # after a change, until its effect shows
_LEAST_HOLD_S = 60
_GROW_ABOVE = 0.95
_AIM = 0.9
_FULL = 0.97
_HIDDEN = 1.3
_CALM = 0.5  # below this use of both pools, any split serves
_LEAST_GAIN = 0.05


class Autoscaler:
    def __init__(self, config: Config, units: Collection[Unit], now: float) -> None:
        """`units` were running before it."""
        self._meter = Meter(config)
        self._level = self._older = Demand()
        self._readings = 0
        self._forecasts: deque[tuple[float, Demand]] = deque()
        self._config = config
        self._split = _as_written(config)
        present = count_workers(units)
        self._settle(Split(present["prefill"], present["decode"]) if units else _as_written(config), now)

    def configure(self, config: Config, now: float) -> None:
        """An edit to `workers` is obeyed at once, and is where scaling goes on from."""
        before, self._config = self._config, config
        if _as_written(config) != _as_written(before):
            self._settle(_as_written(config), now)
        elif (config.prefill, config.decode, config.autoscale) != (
            before.prefill,
            before.decode,
            before.autoscale,
        ):
            self._settle(self._split, now)

    def decide(self, workers: Sequence[Worker], now: float) -> Counts:
        """Call every `PERIOD_S`, with the workers that are heard from."""
        config = self._config
        if config.has_ranges and workers:
            self._observe(workers, now)
            demand = self._level if config.autoscale.roles_only else self._plan(workers, now)
            if (split := self._choose(demand, now)) != self._split:
                self._split, self._changed_s = split, now
        return {"prefill": self._split.prefill, "decode": self._split.decode}

    def _settle(self, near: Split, now: float) -> None:
        def distance(split: Split) -> int:
            return abs(split.prefill - near.prefill) + abs(split.decode - near.decode)

        self._split = min(self._splits(lambda split: split.decode >= near.decode), key=distance)
        self._changed_s = self._settled_s = now

    def _observe(self, workers: Sequence[Worker], now: float) -> None:
        latest = self._meter.read(workers, now)
        self._readings += 1
        self._level = self._level.toward(latest, max(PERIOD_S / _MEMORY_S, 1 / self._readings))
        self._older = self._older.toward(latest, max(PERIOD_S / _TREND_S, 1 / self._readings))

    @property
    def _hold_s(self) -> float:
        return max(_LEAST_HOLD_S, self._config.autoscale.start_up_s)

    def _plan(self, workers: Sequence[Worker], now: float) -> Demand:
        config = self._config
        lead = (config.autoscale.start_up_s + _MEMORY_S) / (_TREND_S - _MEMORY_S)
        roles = [worker.role for worker in workers if worker.state == "ready"]
        ready = Split(roles.count("prefill"), max(1, roles.count("decode")))
        use = self._level.use(ready, config)
        growth = 1 + lead * max(0, 1 - self._older.use(ready, config) / use) if use else 1
        if use > _FULL:
            growth = max(growth, _HIDDEN)
        self._forecasts.append((now, Demand().toward(self._level, growth)))
        while self._forecasts[0][0] < now - self._hold_s:
            self._forecasts.popleft()
        return max(
            (demand for _, demand in self._forecasts), key=lambda demand: demand.use(self._split, config)
        )

    def _choose(self, demand: Demand, now: float) -> Split:
        config, present = self._config, self._split

        def use(split: Split) -> float:
            return demand.use(split, config)

        def devices(split: Split) -> int:
            return (
                split.prefill * config.prefill.tensor_parallel + split.decode * config.decode.tensor_parallel
            )

        if now - self._changed_s < _REST_S:
            return present
        splits = list(self._splits(lambda split: use(split) <= _AIM))
        best = min(splits, key=lambda split: (round(max(_AIM, use(split)), 6), devices(split), use(split)))
        if devices(best) < devices(present):
            return best if now - self._settled_s >= self._hold_s else present
        threshold = _GROW_ABOVE if devices(best) > devices(present) else _CALM
        return best if use(present) > max(threshold, use(best) / (1 - _LEAST_GAIN)) else present

    def _splits(self, suffices: Callable[[Split], bool]) -> Iterator[Split]:
        """For each allowed count of prefill workers, the fewest decode workers that suffice, or the most."""
        config, written = self._config, _as_written(self._config)
        decodes = range(config.decode.fewest, config.decode.most + 1)
        for prefill in range(config.prefill.fewest, config.prefill.most + 1):
            if config.autoscale.roles_only:
                decode = sum(written) - prefill
            elif config.kv_transfer == "ici":  # whole groups, of the shape that `workers` gives
                decode, odd = divmod(prefill * written.decode, written.prefill)
                if odd:
                    continue
            else:
                decode = decodes[0] + bisect_left(
                    decodes[:-1], True, key=lambda n: suffices(Split(prefill, n))
                )
            if decode in decodes:
                yield Split(prefill, decode)


def _as_written(config: Config) -> Split:
    return Split(config.prefill.workers, config.decode.workers)
