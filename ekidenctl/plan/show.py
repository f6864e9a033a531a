"""Simulates the promising layouts, then writes the best as a config and all of them as a plot."""

from dataclasses import replace
from pathlib import Path

import yaml
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from ekiden.config.access import SECRET_KEYS
from ekiden.config.paper import profile_of
from ekiden.core.errors import EkidenError
from ekidenctl.load.report import Report
from ekidenctl.plan.layouts import promising_layouts
from ekidenctl.sim.capacity import Capacity, find_capacity
from ekidenctl.sim.run import Scenario
from ekidenctl.sim.show import describe_pools, runs_with_progress

_LIGHTER_LOADS = (0.25, 0.5, 0.75)  # of capacity, for the curves


def show_plan(base: Scenario, chips: int, output: Path, *, force: bool) -> None:
    if output.is_dir() or output.suffix == ".png" or not output.parent.is_dir():
        raise EkidenError(f"--output must be a YAML file in a folder that exists, not {output}.")
    plot = output.with_suffix(".png")
    if not force and (taken := [path for path in (output, plot) if path.exists()]):
        raise EkidenError(f"{taken[0]} exists. Choose another --output, or add --force.")

    results: list[tuple[Scenario, Report, list[Report]]] = []
    with runs_with_progress() as run:
        for config in promising_layouts(base, chips):
            scenario = replace(base, config=config)
            capacity = find_capacity(scenario, run=run)
            if capacity.best:
                lighter = [run(scenario, load) for load in _lighter_loads(scenario, capacity)]
                curve = lighter + [report for report in capacity.runs if report.load <= capacity.best.load]
                results.append((scenario, capacity.best, sorted(curve, key=lambda report: report.load)))
    if not results:
        raise EkidenError(
            f"No layout of {chips} chips meets the targets at any load. Loosen them, or add chips."
        )
    results.sort(key=lambda result: -result[1].tokens_per_s_per_chip * result[1].chips)

    price = profile_of(base.config).price_per_chip_hour
    _print_table(results, price)
    _draw(
        results, price, f"{base.workload.name} on {chips} {base.config.hardware} chips (simulated)"
    ).savefig(plot)
    best = results[0][0].config
    keys = best.model_dump(
        mode="json", exclude_unset=True, exclude=set(SECRET_KEYS if best.secrets_file else ())
    )
    if any(keys.get(key) for key in SECRET_KEYS):
        output.touch(0o600)
        output.chmod(0o600)  # it may have been there already
    output.write_text(yaml.safe_dump(keys, sort_keys=False))
    print(f"Wrote {output} and {plot}.")


def _lighter_loads(scenario: Scenario, capacity: Capacity) -> set[float]:
    assert capacity.best
    loads = {capacity.best.load * share for share in _LIGHTER_LOADS}
    return {max(1, round(load)) for load in loads} if scenario.workload.closed_loop else loads


def _tokens_per_dollar(report: Report, price: float) -> float:
    return report.tokens_per_s_per_chip * 3600 / price


def _print_table(results: list[tuple[Scenario, Report, list[Report]]], price: float) -> None:
    table = Table(
        "Layout", "Chips", "Load", "Tokens/s per chip", "Million tokens/$", title="Simulated capacity"
    )
    for scenario, best, _ in results:
        figures = f"{best.tokens_per_s_per_chip:,.0f}", f"{_tokens_per_dollar(best, price) / 1e6:,.1f}"
        table.add_row(describe_pools(scenario), f"{best.chips:g}", f"{best.load:g}", *figures)
    Console().print(table)


def _draw(results: list[tuple[Scenario, Report, list[Report]]], price: float, title: str) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for scenario, _, curve in results:
        points = [(1000 / r.tpot_p50_ms, _tokens_per_dollar(r, price) / 1e6) for r in curve if r.tpot_p50_ms]
        axes.plot(*zip(*points, strict=True), marker="o", label=describe_pools(scenario))
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("Tokens/s per user (median)")
    axes.set_ylabel(f"Million tokens per dollar, at ${price:.2f} a chip-hour")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(title="Each curve ends at its capacity")
    return figure
