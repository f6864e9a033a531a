"""The plot of policy_capacity.py: the share of requests within their targets, as the load grows."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.policy_runs import LARGE_SERVED
from ekidenctl.load.report import Report
from ekidenctl.sim.capacity import ATTAINMENT

Curves = Mapping[str, Sequence[Report]]
"""By label, in the order of load. Ours comes first."""

_COLOURS = ("#c2410c", "#1d4ed8", "#6b7280", "#047857", "#7e22ce")


def draw(panels: Mapping[str, Curves], title: str, path: Path) -> None:
    figure = Figure(figsize=(0.6 + 3.2 * len(panels), 3.7), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (name, curves) in zip(row, panels.items(), strict=True):
        axes.set_title(name, fontsize="medium")
        _draw_panel(axes, curves)
    row[0].set_ylabel("Requests within both targets")
    figure.suptitle(title, fontsize="medium")
    hollow = f"Hollow: under {LARGE_SERVED:.0%} of the largest prompts are served."
    figure.supxlabel(f"Thousand tokens/s a chip, cached input included. {hollow}", fontsize="medium")
    # Text stays text, and equal runs give equal files.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ekiden"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, curves: Curves) -> None:
    for colour, (label, reports) in zip(_COLOURS, curves.items(), strict=False):
        served = [report.tokens_per_s_per_chip / 1000 for report in reports]
        shares = [report.attainment or 0 for report in reports]
        axes.plot(served, shares, marker="o", markersize=4, color=colour, label=label)
        for x, y, report in zip(served, shares, reports, strict=True):
            if (report.large_prefills_served or 0) < LARGE_SERVED:
                axes.plot(x, y, marker="o", markersize=5, color=colour, markerfacecolor="white")
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.axhline(ATTAINMENT, color="black", linestyle=":", linewidth=1)
    axes.set_ylim(0.7, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)
