"""Sizes the pools: the fewest chips that will carry the demand when a worker started now is ready."""

import math
from collections.abc import Collection, Sequence

from ekiden.config.schema import Config
from ekidenctl.scaling.forecast import Forecast
from ekidenctl.scaling.splits import Split, allowed_splits
from ekidenctl.scaling.steps import Counts, Unit, count_workers
from router.policy.worker import Worker

PERIOD_S = 1.0
_AIM = 1.0  # how full the pools are made, at the highest demand of late
_GROW_ABOVE = 1.08
_CALM = 0.5  # below this use of both pools, any split of the same workers serves
_TIE = 1.1  # the cost model cannot rank splits whose use is this close
_REST_S = 30  # after a change, until its effect shows
_REGRET_S = 400  # growing again this soon after shrinking rules out another shrink for as long
_TRIAL_S = 60
_VERDICT_S = 600  # for how long a trial's result is believed


class Autoscaler:
    def __init__(self, config: Config, units: Collection[Unit], now: float) -> None:
        """`units` were running before it."""
        self._config = config
        self._forecast = Forecast(config)
        self._changed_s = self._held_until_s = now
        self._shrunk_s = -math.inf
        self._trials: dict[Split, tuple[float, float]] = {}  # the share of requests that missed, and when
        present = count_workers(units)
        self._split = Split(present["prefill"], present["decode"]) if units else Split.of(config)
        self._settle(self._split, now)

    def configure(self, config: Config, now: float) -> None:
        """An edit to `workers` is obeyed at once, and is where scaling goes on from."""
        before, self._config = self._config, config
        if any(getattr(config, key) != getattr(before, key) for key in ("prefill", "decode", "autoscale")):
            self._settle(self._split if Split.of(config) == Split.of(before) else Split.of(config), now)

    def decide(self, workers: Sequence[Worker], now: float) -> Counts:
        """Call every `PERIOD_S`, with the workers that are heard from."""
        if self._config.has_ranges and workers:
            self._forecast.observe(self._config, workers, now)
            if now - self._changed_s >= _REST_S and (split := self._choose(now)) != self._split:
                self._split, self._changed_s = split, now
        return {"prefill": self._split.prefill, "decode": self._split.decode}

    def _settle(self, near: Split, now: float) -> None:
        splits = allowed_splits(self._config, lambda split: split.decode >= near.decode)
        self._split = min(splits, key=lambda split: math.dist(split, near))
        self._changed_s = now
        self._hold(now)

    def _hold(self, now: float, least_s: float = 0) -> None:
        settings = self._config.autoscale
        self._held_until_s = max(
            self._held_until_s, now + settings.start_up_s + settings.hold_s, now + least_s
        )

    def _choose(self, now: float) -> Split:
        config, present = self._config, self._split
        demand = self._forecast.demand(config, present)
        splits = allowed_splits(config, lambda split: demand.use(split, config) <= _AIM)
        use = {split: demand.use(split, config) for split in (*splits, present)}
        best = min(splits, key=lambda split: (max(_AIM, use[split]), split.devices(config), use[split]))
        size = present.devices(config)
        if best.devices(config) > size and use[present] > _GROW_ABOVE:
            self._hold(now, _REGRET_S if now - self._shrunk_s < _REGRET_S else 0)
            return best
        if best.devices(config) < size and use[best] <= _AIM and now >= self._held_until_s:
            self._shrunk_s = now
            return best

        alike = [split for split in use if split.devices(config) == size]
        best = min(alike, key=use.__getitem__)
        tied = [split for split in alike if use[split] <= _TIE * use[best]]
        if use[present] < _CALM or not config.roles_change:
            return present
        return self._try(tied, now) if present in tied else best

    def _try(self, tied: list[Split], now: float) -> Split:
        """While requests miss their targets, the split under which fewest did. An untried one goes first."""
        if not self._forecast.is_missing or now - self._changed_s < _TRIAL_S:
            return self._split
        self._trials[self._split] = self._forecast.missed, now
        missed = {split: share for split, (share, at_s) in self._trials.items() if now - at_s < _VERDICT_S}
        return min(tied, key=lambda split: (missed.get(split, 0), math.dist(split, self._split)))
