"""Which slice goes next, and when."""

from collections.abc import Sequence
from dataclasses import dataclass

SETTLE_S = 120


@dataclass(frozen=True, slots=True)
class Slice:
    pods: tuple[str, ...]
    stale: bool
    leaving: bool
    workers: int  # that are ready


class Rollout:
    """A slice goes once the last one's workers are back. So a bad upgrade costs one slice, and stops."""

    def __init__(self) -> None:
        self._workers_before: int | None = None
        self._whole_since_s: float | None = None

    @property
    def has_begun(self) -> bool:
        return self._workers_before is not None

    def may_proceed(self, slices: Sequence[Slice], replicas: int, now_s: float) -> bool:
        """`replicas` is the number of slices that Ray's autoscaler has asked for."""
        leaving = any(one.leaving for one in slices)
        whole = not leaving and len(slices) >= replicas and all(one.stale or one.workers for one in slices)
        if not whole:
            self._whole_since_s = None
        elif self._whole_since_s is None:
            self._whole_since_s = now_s
        if self._workers_before is None:
            return whole
        # If every new slice serves and there are fewer workers all the same, the pools have shrunk.
        shrunk = self._whole_since_s is not None and now_s - self._whole_since_s >= SETTLE_S
        return shrunk or (not leaving and sum(one.workers for one in slices) >= self._workers_before)

    def take(self, slices: Sequence[Slice]) -> Slice | None:
        """The old slice to delete. Those that serve nothing go first, which mends a bad upgrade."""
        self._workers_before, self._whole_since_s = sum(one.workers for one in slices), None
        return min((one for one in slices if one.stale), key=lambda one: one.workers, default=None)
