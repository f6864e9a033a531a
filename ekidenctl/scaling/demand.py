"""What the traffic asks of each pool, in workers, from their reports and their cost models."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, Self

from ekiden.config.schema import Config
from ekiden.core.settings import RoleName
from router.policy.worker import Worker

_PREFILL_USE = 0.85  # a prefill worker is full when prompts' tokens take this share of its time
_LOCAL_COST = 2  # beside streams a prompt costs this many times more, for they need shorter steps to make up
_MOST_LOCAL = 0.3  # the share of prompt work that comes in pieces small enough for a decode worker


class Split(NamedTuple):
    prefill: int
    decode: int


class Demand(NamedTuple):
    prefill: float = 0  # for all prompts, in prefill workers, wherever they are computed
    decode: float = 0

    def toward(self, other: "Demand", share: float) -> Self:
        return type(self)(*(own + (its - own) * share for own, its in zip(self, other, strict=True)))

    def use(self, split: Split, config: Config) -> float:
        """How full the busier pool would be. Decode workers take small prompts where that helps."""
        size_ratio = config.prefill.tensor_parallel / config.decode.tensor_parallel
        prompts = _LOCAL_COST * size_ratio * self.prefill  # in decode workers
        if not split.prefill:
            return (2 * prompts + self.decode) / split.decode
        most_local = _MOST_LOCAL if config.remote_prefill == "auto" else 0
        return min(
            max((1 - local) * self.prefill / split.prefill, (self.decode + local * prompts) / split.decode)
            for local in (most_local * eighth / 8 for eighth in range(9))
        )


class Meter:
    def __init__(self, config: Config) -> None:
        self._worth: dict[RoleName, float] = {
            "prefill": 1,
            "decode": config.decode.tensor_parallel / config.prefill.tensor_parallel,
        }
        self._busy_s: dict[Worker, float] = {}
        self._last_s = -math.inf

    def read(self, workers: Sequence[Worker], now: float) -> Demand:
        """Since the last reading."""
        busy_s = sum(
            (w.prefill_busy_s - self._busy_s.get(w, w.prefill_busy_s)) * self._worth[w.role] for w in workers
        )
        prefill = busy_s / (now - self._last_s) / _PREFILL_USE
        self._busy_s, self._last_s = {worker: worker.prefill_busy_s for worker in workers}, now
        return Demand(prefill, sum(map(_decode_use, workers)))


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
