"""A report as people and programs read it."""

from dataclasses import asdict

import orjson
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ekidenctl.load.report import Report


def print_report(report: Report, title: str, *, as_json: bool, **extra: object) -> None:
    """`title` says what was measured or simulated. `extra` adds fields to the JSON."""
    if as_json:
        fields = asdict(report) | {"chip_hours": report.chip_hours} | extra
        print(orjson.dumps(fields, option=orjson.OPT_INDENT_2).decode())
    else:
        Console().print(Text(title, "bold"), _table(report))


def _table(report: Report) -> Table:
    targets = f"TTFT {report.ttft_target_ms:g} ms, TPOT {report.tpot_target_ms:g} ms"
    sections = [
        {
            f"Attainment ({targets})": _percent(report.attainment),
            "  of requests never refused": _percent(report.admitted_attainment),
            "  of the largest 5% of prefills": _percent(report.large_prefills_attained),
            "Largest 5% of prefills served": _percent(report.large_prefills_served),
        },
        {
            f"Tokens/s per chip (of {report.chips:g})": f"{report.tokens_per_s_per_chip:,.0f}",
            "  output only": f"{report.output_tokens_per_s_per_chip:,.1f}",
            "Tokens/s within targets, all chips": f"{report.tokens_per_s_within_targets:,.0f}",
            "Chip-hours": f"{report.chip_hours:,.4g}",
            "Cache hit rate": _percent(report.cache_hit_rate),
            "  ideal": _percent(report.ideal_cache_hit_rate),
        },
        {
            "TTFT, median": _ms(report.ttft_p50_ms),
            "TTFT, p99": _ms(report.ttft_p99_ms),
            "TPOT, median": _ms(report.tpot_p50_ms),
            "TPOT, p90": _ms(report.tpot_p90_ms),
            "Gap between tokens, p99": _ms(report.gap_p99_ms),
            "End to end, p90": _ms(report.end_to_end_p90_ms),
        },
        {
            f"Requests in {report.duration_s:,.5g} s at load {report.load:g}": f"{report.requests:,}",
            "  finished": f"{report.finished:,}",
            "  refused at least once": f"{report.refused:,}",
            "  failed": f"{report.failed:,}",
            "  unfinished": f"{report.unfinished:,}",
            "Left out of the workload as too long": f"{report.left_out:,}",
        },
    ]
    table = Table(show_header=False)
    table.add_column()
    table.add_column(justify="right")
    for section in sections:
        for label, value in section.items():
            table.add_row(label, value)
        table.add_section()
    return table


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def _ms(value_ms: float | None) -> str:
    return "n/a" if value_ms is None else f"{value_ms:,.1f} ms"
