"""The search for the highest load at which 90% of requests meet their targets."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ekiden.config.paper import paper_worker
from ekiden.core.errors import EkidenError
from ekidenctl.load.report import Report
from ekidenctl.sim.run import Run, Scenario
from ekidenctl.sim.traffic import Traffic

ATTAINMENT = 0.9
_PRECISION = 1.04
_FIRST_STRIDE = 1.15
_MOST_RUNS = 14


class Capacity(NamedTuple):
    best: Report | None  # None if no load attains
    runs: list[Report]  # in the order of load


def attains(report: Report) -> bool:
    return (report.attainment or 0) >= ATTAINMENT


def estimate_load(scenario: Scenario) -> float:
    config, tpot_s = scenario.config, scenario.targets.tpot_s
    decode = paper_worker(config, "decode")
    prefill = paper_worker(config, "prefill") if config.prefill.workers else decode
    traffic = Traffic.sample(scenario.workload, decode, tpot_s, scenario.scale)
    return 0.8 * traffic.ceiling((config.prefill.workers, prefill), (config.decode.workers, decode), tpot_s)


def find_capacity(
    scenario: Scenario,
    first_load: float | None = None,
    run: Callable[[Scenario, float], Report] | None = None,
    passes: Callable[[Report], bool] = attains,
) -> Capacity:
    """Strides out from a first guess until one load attains and another does not, then closes in."""
    least = 1 if scenario.workload.closed_loop else 0.01
    runs: dict[float, Report] = {}
    low: Report | None = None
    high: Report | None = None
    load, stride = first_load or estimate_load(scenario), _FIRST_STRIDE
    while len(runs) < _MOST_RUNS:
        load = max(least, scenario.workload.rounded(load))
        if load in runs:
            if low and high:
                break
            load += 1 if low else -1
            if load < least:
                break
            continue
        runs[load] = report = run(scenario, load) if run else Run(scenario, load).finish()
        if passes(report) and not report.tokens_per_s_per_chip:
            raise EkidenError(
                f"No request finishes within the {report.duration_s:g} s that are measured, "
                "so a capacity cannot be told. Raise --duration or --ramp."
            )
        levelled = low and not high and report.tokens_per_s_per_chip <= low.tokens_per_s_per_chip
        if levelled and passes(report) and scenario.workload.closed_loop:
            break  # more clients only wait longer
        low, high = (report, high) if passes(report) else (low, report)
        if low and high:
            if high.load <= low.load * _PRECISION:
                break
            load = math.sqrt(low.load * high.load)
        else:
            load, stride = load * stride if low else load / stride, stride**1.5
    return Capacity(low, [runs[load] for load in sorted(runs)])
