"""The measures of a run. docs/simulation.md defines them. A measure with nothing to count is None."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ekidenctl.load.recorder import GAP_BINS_PER_S, Record, Recorder
from router.figures import percentile_ms, share
from router.generation import Targets

_LARGE_SHARE = 0.05
_percentile_ms = partial(percentile_ms, digits=3)


@dataclass(frozen=True, slots=True)
class Report:
    load: float
    chips: float  # the mean, if workers came and went
    duration_s: float
    ttft_target_ms: float
    tpot_target_ms: float

    attainment: float | None
    admitted_attainment: float | None
    large_prefills_served: float | None
    large_prefills_attained: float | None

    tokens_per_s_per_chip: float
    output_tokens_per_s_per_chip: float
    tokens_per_s_within_targets: float  # of all chips
    cache_hit_rate: float | None
    ideal_cache_hit_rate: float | None

    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None
    tpot_p90_ms: float | None
    gap_p99_ms: float | None
    end_to_end_p90_ms: float | None

    requests: int
    finished: int
    refused: int  # at least once; a retry may have finished
    failed: int
    unfinished: int
    left_out: int

    @property
    def chip_hours(self) -> float:
        return self.chips * self.duration_s / 3600


def summarise(
    recorder: Recorder, targets: Targets, now: float, *, load: float, chips: float, left_out: int = 0
) -> Report:
    """`now` is when the run stopped. If that was within the window, the window ends there."""
    window, records = recorder.window, recorder.measured
    duration_s = window.duration_s if now >= window.end_s else max(0.0, now - window.ramp_s)
    per_s = 1 / duration_s if duration_s else 0.0
    outcomes = Counter(record.outcome for record in records)
    finished = [record for record in records if record.outcome == "finished"]
    unfinished = [record for record in records if record.outcome == "open"]
    large = _largest_prefills(records)
    prompt_tokens = sum(record.prompt_tokens for record in finished)
    cached = [record.cached_tokens for record in finished if record.cached_tokens is not None]

    # A request that is still waiting counts with its wait so far, or starving it would improve the tail.
    ttfts_s = [record.ttft_s for record in records if record.output_tokens]
    ttfts_s += [now - record.arrived_s for record in unfinished if not record.output_tokens]
    ends_s = [record.finished_s - record.arrived_s for record in finished]
    ends_s += [now - record.arrived_s for record in unfinished]
    tpots_s = [record.tpot_s for record in records if record.output_tokens > 1]

    def attainment(among: Sequence[Record]) -> float | None:
        return share(sum(record.attains(targets) for record in among), len(among))

    return Report(
        load=load,
        chips=chips,
        duration_s=duration_s,
        ttft_target_ms=targets.ttft_s * 1000,
        tpot_target_ms=targets.tpot_s * 1000,
        attainment=attainment(records),
        admitted_attainment=attainment([record for record in records if not record.refusals]),
        large_prefills_served=share(sum(record.outcome == "finished" for record in large), len(large)),
        large_prefills_attained=attainment(large),
        tokens_per_s_per_chip=_tokens(recorder.served) * per_s / chips,
        output_tokens_per_s_per_chip=sum(record.output_tokens for record in recorder.served) * per_s / chips,
        tokens_per_s_within_targets=_tokens(each for each in recorder.served if each.attains(targets))
        * per_s,
        cache_hit_rate=share(sum(cached), prompt_tokens) if cached else None,
        ideal_cache_hit_rate=share(sum(record.reusable_tokens for record in finished), prompt_tokens),
        ttft_p50_ms=_percentile_ms(Counter(ttfts_s), 50),
        ttft_p99_ms=_percentile_ms(Counter(ttfts_s), 99),
        tpot_p50_ms=_percentile_ms(Counter(tpots_s), 50),
        tpot_p90_ms=_percentile_ms(Counter(tpots_s), 90),
        gap_p99_ms=_percentile_ms({at / GAP_BINS_PER_S: count for at, count in recorder.gaps.items()}, 99),
        end_to_end_p90_ms=_percentile_ms(Counter(ends_s), 90),
        requests=len(records),
        finished=len(finished),
        refused=sum(record.refusals > 0 for record in records),
        failed=outcomes["failed"],
        unfinished=len(unfinished),
        left_out=left_out,
    )


def _largest_prefills(records: Sequence[Record]) -> list[Record]:
    """By the tokens that no cache could hold, so that the choice does not depend on the server."""
    ranked = sorted(records, key=lambda record: record.reusable_tokens - record.prompt_tokens)
    return ranked[: math.ceil(len(records) * _LARGE_SHARE)]


def _tokens(records: Iterable[Record]) -> int:
    return sum(record.prompt_tokens + record.output_tokens for record in records)
