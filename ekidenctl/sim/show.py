"""Simulations at a terminal: a progress bar, then the report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from ekiden.config.paper import paper_worker
from ekiden.config.schema import Pool
from ekiden.core.errors import EkidenError
from ekidenctl.load.render import print_report
from ekidenctl.load.report import Report
from ekidenctl.sim.capacity import find_capacity
from ekidenctl.sim.run import Run, Scenario


@contextmanager
def runs_with_progress() -> Iterator[Callable[[Scenario, float], Report]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1)

        def run(scenario: Scenario, load: float) -> Report:
            bar.reset(task, description=f"{describe_pools(scenario)}, load {load:g}")
            return Run(scenario, load).finish(lambda share: bar.update(task, completed=share))

        yield run


def describe_pools(scenario: Scenario) -> str:
    prefill, decode = scenario.config.prefill, scenario.config.decode
    if not prefill.workers:
        return f"{decode.workers} colocated ({_layout(decode)})"
    pools = {"prefill": prefill, "decode": decode}
    return " + ".join(f"{pool.workers} {role} ({_layout(pool)})" for role, pool in pools.items())


def show_simulation(scenario: Scenario, load: float | None, *, as_json: bool) -> None:
    """With no load, at capacity."""
    with runs_with_progress() as run:
        if load is None:
            best, runs = find_capacity(scenario.with_fixed_chips(), run=run)
        else:
            best, runs = run(scenario, load), []
    if best is None:
        lightest = runs[0]
        raise EkidenError(
            f"No load meets the targets. At load {lightest.load:g}, {lightest.attainment or 0:.0%} attain: "
            f"the median TTFT is {lightest.ttft_p50_ms} ms, and the median TPOT {lightest.tpot_p50_ms} ms."
        )
    what = "Simulated capacity" if load is None else "Simulated"
    title = f"{what}: {scenario.workload.name} on {describe_pools(scenario)}, policy {scenario.policy}"
    length = round(paper_worker(scenario.config, "decode").acceptance_length, 2)
    title += f", acceptance length {length:g}" * (length > 1)
    print_report(
        best, title, as_json=as_json, simulated=True, policy=scenario.policy, acceptance_length=length
    )


def _layout(pool: Pool) -> str:
    return f"DP {pool.data_parallel} x " * (pool.data_parallel > 1) + f"TP {pool.tensor_parallel}"
