"""Decides when a worker changes role, so that the split between the pools follows the load."""

from ekiden.config.schema import Config
from ekiden.core.settings import RoleName
from router.policy.worker import Worker

PERIOD_S = 1.0
_MEMORY_PERIODS = 30
_REST_PERIODS = 30  # after a change, until its effect shows
_LEAST_GAIN = 0.05
_CALM = 0.5  # below this use of both pools, any split serves
_PREFILL_USE = 0.85  # a prefill worker is full when prompts' tokens take this share of its time
_LOCAL_COST = 2  # beside streams a prompt costs this many times more, for they need shorter steps to make up
_MOST_LOCAL = 0.3  # the share of prompt work that comes in pieces small enough for a decode worker


class Balancer:
    """Each pool's demand is measured in workers. The split is right when the busier pool is least busy."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._demand: dict[RoleName, float] = {"prefill": 0.0, "decode": 0.0}
        self._busy_s: dict[Worker, float] = {}
        self._last_s = 0.0
        self._rest = _REST_PERIODS

    def decide(self, workers: list[Worker], now: float) -> tuple[Worker, RoleName] | None:
        """Call every `PERIOD_S` with the ready workers."""
        busy_s = sum(w.prefill_busy_s - self._busy_s.get(w, w.prefill_busy_s) for w in workers)
        latest: dict[RoleName, float] = {
            "prefill": busy_s / max(now - self._last_s, 1e-9) / _PREFILL_USE,
            "decode": sum(map(_decode_use, workers)),
        }
        self._busy_s, self._last_s = {worker: worker.prefill_busy_s for worker in workers}, now
        for pool, demand in latest.items():
            self._demand[pool] += (demand - self._demand[pool]) / _MEMORY_PERIODS
        self._rest -= 1

        prefill, decode = self._config.prefill, self._config.decode
        total, current = len(workers), sum(worker.role == "prefill" for worker in workers)
        allowed = range(
            max(prefill.fewest, total - decode.most), min(prefill.most, total - decode.fewest) + 1
        )
        if self._rest > 0 or not allowed:
            return None
        best, use = min(allowed, key=lambda count: self._use(count, total)), self._use(current, total)
        if current in allowed and (use < _CALM or self._use(best, total) > use * (1 - _LEAST_GAIN)):
            return None
        self._rest = _REST_PERIODS
        role: RoleName = "prefill" if best > current else "decode"
        return min((w for w in workers if w.role != role), key=lambda worker: worker.sequences), role

    def _use(self, prefill_workers: int, total: int) -> float:
        prefill, decode = self._demand["prefill"], self._demand["decode"]
        if not prefill_workers:
            return (2 * _LOCAL_COST * prefill + decode) / total
        decode_workers = max(1e-9, total - prefill_workers)
        return min(
            max(
                (1 - local) * prefill / prefill_workers,
                (decode + _LOCAL_COST * local * prefill) / decode_workers,
            )
            for local in (_MOST_LOCAL * quarter / 4 for quarter in range(5))
        )


def _decode_use(worker: Worker) -> float:
    """Its streams, as a share of how many like them it could run."""
    load, most = worker.load, worker.limits.max_sequences
    if not load.streams:
        return 0
    length = load.context // load.streams
    fit = next(
        (n for n in range(1, most) if worker.own_costs.decode_s(n + 1, (n + 1) * length) > load.tpot_s), most
    )
    return load.streams / fit
