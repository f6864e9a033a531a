"""Simulates the autoscaler on a load that swings fourfold, beside the smallest fixed fleet for its peak.

python -m benchmarks.autoscaling --workload agentic --peak 600 --tpot-ms 10
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from ekiden.config.load import load_config
from ekiden.config.schema import Config
from ekiden.core.settings import ROLES
from ekidenctl.load.recorder import Window
from ekidenctl.load.report import Report
from ekidenctl.load.workload import open_workload
from ekidenctl.scaling.splits import Split
from ekidenctl.sim.capacity import attains
from ekidenctl.sim.run import Run, Scenario

# Shares of the peak, at evenly spaced times.
SHAPES = {
    "day": (0.25, 0.25, 0.25, 0.6, 1, 1, 0.7, 0.5, 0.25, 0.25, 0.25),
    "evening": (0.25, 0.25, 0.25, 0.4, 0.55, 0.8, 1, 1, 0.55, 0.25, 0.25, 0.25),
    "sine": tuple(0.625 - 0.375 * math.cos(math.tau * step / 24) for step in range(25)),
    "step": (0.25,) * 40 + (1,) * 40 + (0.25,) * 40,
}
MOST_WORKERS = 64


def with_fleet(scenario: Scenario, split: Split) -> Scenario:
    pools = {
        role: scenario.config.pool(role).engine() | {"workers": workers}
        for role, workers in zip(ROLES, split, strict=True)
    }
    keys = scenario.config.model_dump(exclude_unset=True)
    return replace(scenario, config=Config.model_validate(keys | pools))


def swing(scenario: Scenario, peak: float) -> tuple[Report, list[bool]]:
    """With each change of size, as whether it was upward."""
    run = Run(scenario, peak)
    report = run.finish()
    return report, [after > before for before, after in pairwise(run.chips_by_second) if after != before]


def size_for_peak(scenario: Scenario, peak: float, start: Split) -> tuple[Split, Report]:
    """A fleet that attains at the steady peak, while none with one worker fewer does."""

    def run(split: Split) -> tuple[Split, Report]:
        report = Run(with_fleet(scenario, split), peak).finish()
        print(
            f"  {split.prefill}P+{split.decode}D at the steady peak: {report.attainment or 0:.1%}", flush=True
        )
        return split, report

    def best_step(split: Split, step: int) -> tuple[Split, Report]:
        splits = [Split(split.prefill + step, split.decode), Split(split.prefill, split.decode + step)]
        runs = [run(one) for one in splits if one.prefill >= 0 and one.decode >= 1]
        return max(runs, key=lambda result: result[1].attainment or 0)

    best = run(start)
    while not attains(best[1]):
        if sum(best[0]) >= MOST_WORKERS:
            raise SystemExit(f"No fleet of up to {MOST_WORKERS} workers attains at this peak.")
        best = best_step(best[0], 1)
    while sum(best[0]) > 1 and attains((smaller := best_step(best[0], -1))[1]):
        best = smaller
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", type=Path, default=Path("examples/autoscale.yaml"))
    parser.add_argument("--model", help="a folder with the model's config.json")
    parser.add_argument("--workload", required=True, help="a built-in name, or a trace's path")
    parser.add_argument("--half", choices=("even", "odd"))
    parser.add_argument("--peak", type=float, required=True, help="as `--load`")
    parser.add_argument("--tpot-ms", type=float)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: evening")
    parser.add_argument("--duration", type=float, default=7200)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--fleet", type=int, nargs=2, metavar=("P", "D"), help="where the search starts")
    options = parser.parse_args()

    config, trace = load_config(options.config, model=options.model), Path(options.workload)
    workload = open_workload(trace, half=options.half) if trace.exists() else open_workload(name=trace.name)
    steady = replace(
        Scenario.aimed(config, workload, Window(60, 240, 60), None, options.tpot_ms), seed=options.seed
    )
    print(
        f"Simulated: {workload.name}, peak {options.peak:g}; a start takes {config.autoscale.start_up_s:g} s"
    )
    shapes = {name: SHAPES[name] for name in options.shape or ["evening"]}
    swung = replace(steady, window=Window(60, options.duration, 60))
    with ProcessPoolExecutor(len(shapes)) as processes:
        runs = [processes.submit(swing, replace(swung, swing=one), options.peak) for one in shapes.values()]
        fleet, fixed = size_for_peak(steady, options.peak, Split(*options.fleet or Split.of(config)))
        fixed_hours = fixed.chips * options.duration / 3600
        print(
            f"Sized for the peak: {fleet.prefill}P+{fleet.decode}D, {fixed_hours:.1f} chip-hours", flush=True
        )
        for (name, shares), run in zip(shapes.items(), runs, strict=True):
            report, moves = run.result()
            print(
                f"{name} (mean load {fmean(map(fmean, pairwise(shares))):.0%} of the peak): "
                f"{report.attainment or 0:.1%} attain on {report.chip_hours:.1f} chip-hours, "
                f"{1 - report.chip_hours / fixed_hours:.1%} fewer; {len(moves)} changes of size, "
                f"{sum(one != other for one, other in pairwise(moves))} of direction",
                flush=True,
            )


if __name__ == "__main__":
    main()
