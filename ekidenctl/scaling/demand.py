"""What the traffic asks of each pool, in workers, from their reports and their cost models."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, Self

from ekiden.config.schema import Config
from ekiden.core.messages import Tally
from ekiden.core.settings import RoleName
from ekidenctl.scaling.splits import Split
from router.policy.worker import Worker

_PREFILL_USE = 0.85  # a prefill worker is full when prompts' tokens take this share of its time
_LOCAL_COST = (
    1.5  # beside streams a prompt costs this many times more, for they need shorter steps to make up
)
_COLOCATED_FACTOR = 1.5  # and this many times more again if the large ones come too
_MOST_LOCAL = 0.35  # the share of prompt work that comes in pieces small enough for a decode worker


class Demand(NamedTuple):
    prefill: float = 0  # for all prompts, in prefill workers, wherever they are computed
    decode: float = 0

    def times(self, factor: float) -> Self:
        return type(self)(self.prefill * factor, self.decode * factor)

    def toward(self, other: "Demand", share: float) -> Self:
        return type(self)(*(own + (its - own) * share for own, its in zip(self, other, strict=True)))

    def use(self, split: Split, config: Config) -> float:
        """How full the busier pool would be. Decode workers take small prompts where that helps."""
        size_ratio = config.prefill.devices / config.decode.devices
        prompts = _LOCAL_COST * size_ratio * self.prefill  # in decode workers
        if not split.prefill:
            return (_COLOCATED_FACTOR * prompts + self.decode) / split.decode
        most_local = _MOST_LOCAL if config.remote_prefill == "auto" else 0
        return min(
            max((1 - local) * self.prefill / split.prefill, (self.decode + local * prompts) / split.decode)
            for local in (most_local * eighth / 8 for eighth in range(9))
        )


class Meter:
    def __init__(self, config: Config) -> None:
        self._worth: dict[RoleName, float] = {
            "prefill": 1,
            "decode": config.decode.devices / config.prefill.devices,
        }
        self._totals: dict[Worker, tuple[float, Tally]] = {}
        self._last_s = -math.inf

    def read(self, workers: Sequence[Worker], now: float) -> tuple[Demand, Tally]:
        """Since the last reading."""
        before, self._totals = self._totals, {w: (w.prefill_busy_s, w.tally) for w in workers}
        busy_s, met, missed = 0.0, 0, 0
        for worker in workers:
            busy_before_s, tally = before.get(worker) or self._totals[worker]
            busy_s += (worker.prefill_busy_s - busy_before_s) * self._worth[worker.role]
            met += worker.tally.met - tally.met
            missed += worker.tally.missed - tally.missed
        prefill, self._last_s = busy_s / (now - self._last_s) / _PREFILL_USE, now
        return Demand(prefill, sum(map(_decode_use, workers))), Tally(met, missed)


def _decode_use(worker: Worker) -> float:
    """The tokens that it makes a second, as a share of the most that its targets and its memory allow.

    A count of streams would understate it: on a worker with room they run faster, and so are fewer.
    """
    load, info = worker.reported, worker.hello.info
    if not load.streams:
        return 0
    length = max(1, load.context // load.streams)

    def step_s(streams: int) -> float:
        return worker.own_costs.decode_s(streams, streams * length)

    most = min(worker.limits.max_sequences, info.pages * info.identity.layout.page_size // length)
    fit = max(1, bisect_right(range(1, most + 1), load.tpot_s, key=step_s))
    return load.streams / fit * step_s(fit) / step_s(min(fit, load.streams))
