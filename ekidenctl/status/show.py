"""A router's status, for a terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def show_status(status: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # names and problems stay text
    reason = status["unready_reason"]
    state = (f"not ready. {reason}", "yellow") if reason else ("ready", "green")
    console.print(Text.assemble((status["model"], "bold"), ": ", state), soft_wrap=True)
    if problem := status["config_problem"]:
        console.print(f"The config's edit is ignored: {problem}", style="yellow", soft_wrap=True)
    console.print(_workers(status["workers"]), _figures(status))


def _workers(workers: list[dict[str, Any]]) -> Table:
    names = (Column(title, overflow="fold") for title in ("Worker", "Role", "State"))
    numbers = (Column(title, justify="right") for title in ("Running", "Waiting", "KV in use"))
    table = Table(*names, *numbers, box=box.SIMPLE_HEAD, pad_edge=False)
    for worker in sorted(workers, key=lambda worker: worker["role"] != "prefill"):
        state = ": ".join(filter(None, [worker["state"], worker["problem"]]))
        load = worker["running"], worker["waiting"], _percent(worker["pages_in_use"] / (worker["pages"] or 1))
        table.add_row(worker["id"], worker["role"], state, *map(str, load))
    return table


def _figures(status: dict[str, Any]) -> Table:
    last = status["last_minute"]
    results = ", ".join(
        f"{count} {name.replace('_', ' ')}" for name, count in last["results"].items() if count
    )
    tiers = ", ".join(f"{tier} {_percent(share)}" for tier, share in last["cache_hit_rate_by_tier"].items())
    table = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    table.add_row("Now", f"{status['in_flight']} in flight, {status['waiting']} waiting in the router")
    if last["cache_hit_rate"] is None and not results:
        table.add_row("Last minute", "no requests")
        return table
    tokens = f"{last['input_tokens_per_s']:,.0f} in, {last['output_tokens_per_s']:,.0f} out"
    table.add_row("Last minute", f"{last['requests_per_s']:,.2f} requests/s; tokens/s: {tokens}")
    table.add_row("Attainment", f"{_percent(last['attainment'])} ({results or 'none judged'})")
    for name in ("ttft", "tpot"):
        times = last[f"{name}_p50_ms"], last[f"{name}_p99_ms"], status["targets"][f"{name}_ms"]
        table.add_row(name.upper(), "median {}, p99 {}, target {}".format(*map(_ms, times)))
    table.add_row("Cache hits", f"{_percent(last['cache_hit_rate'])} ({tiers})")
    return table


def _percent(share: float | None) -> str:
    return "none" if share is None else f"{share:.1%}"


def _ms(milliseconds: float | None) -> str:
    return "none" if milliseconds is None else f"{milliseconds:,.{int(milliseconds < 10)}f} ms"
