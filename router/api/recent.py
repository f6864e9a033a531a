"""The last minutes' requests, for `ekiden status` and the status page. Its size does not grow with load."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from router.api.record import RESULTS, Record
from router.api.reply import TIERS
from router.figures import percentile_ms, share

_SLOT_S = 5
_SUMMARY_SLOTS = 12
_HISTORY_SLOTS = 60
_BINS_PER_E = 50  # so a percentile is right to 1%


@dataclass(slots=True)
class _Slot:
    counts: Counter[str] = field(default_factory=Counter)
    ttft_bins: Counter[float] = field(default_factory=Counter)
    tpot_bins: Counter[float] = field(default_factory=Counter)


class Recent:
    """A request counts, with all its tokens, in the slot in which it ends."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._start_s = clock()
        self._slots: dict[int, _Slot] = {}

    def add(self, record: Record) -> None:
        number = self._present()
        if number not in self._slots:
            self._slots = {n: slot for n, slot in self._slots.items() if n > number - _HISTORY_SLOTS}
            self._slots[number] = _Slot()
        slot, usage = self._slots[number], record.usage
        slot.counts.update(usage.cached_by_tier)
        slot.counts["requests"] += 1
        slot.counts["prompt_tokens"] += usage.prompt_tokens
        slot.counts["completion_tokens"] += usage.completion_tokens
        if result := record.result:
            slot.counts[result] += 1
        for bins, seconds in ((slot.ttft_bins, record.ttft_s), (slot.tpot_bins, record.tpot_s)):
            if seconds:
                bins[math.exp(round(math.log(seconds) * _BINS_PER_E) / _BINS_PER_E)] += 1

    def summary(self) -> dict[str, object]:
        """Of the last minute."""
        first, whole = max(0, self._present() - _SUMMARY_SLOTS), _Slot()
        for number, slot in self._slots.items():
            if number >= first:
                whole.counts.update(slot.counts)
                whole.ttft_bins.update(slot.ttft_bins)
                whole.tpot_bins.update(slot.tpot_bins)
        counts, span_s = whole.counts, max(1, self._clock() - self._start_s - first * _SLOT_S)
        return {
            "requests_per_s": counts["requests"] / span_s,
            "input_tokens_per_s": counts["prompt_tokens"] / span_s,
            "output_tokens_per_s": counts["completion_tokens"] / span_s,
            "results": _results(counts),
            "attainment": share(counts["met"], sum(_results(counts).values())),
            "cache_hit_rate": share(sum(counts[tier] for tier in TIERS), counts["prompt_tokens"]),
            "cache_hit_rate_by_tier": {tier: share(counts[tier], counts["prompt_tokens"]) for tier in TIERS},
            "ttft_p50_ms": percentile_ms(whole.ttft_bins, 50, digits=1),
            "ttft_p99_ms": percentile_ms(whole.ttft_bins, 99, digits=1),
            "tpot_p50_ms": percentile_ms(whole.tpot_bins, 50, digits=1),
            "tpot_p99_ms": percentile_ms(whole.tpot_bins, 99, digits=1),
        }

    def history(self) -> list[dict[str, int]]:
        """The results in each slot of the last five minutes, oldest first."""
        last = self._present()
        numbers = range(last - _HISTORY_SLOTS + 1, last + 1)
        return [_results(self._slots[n].counts) if n in self._slots else {} for n in numbers]

    def _present(self) -> int:
        return int((self._clock() - self._start_s) // _SLOT_S)


def _results(counts: Counter[str]) -> dict[str, int]:
    return {result: counts[result] for result in RESULTS}
