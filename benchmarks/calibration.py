"""Fits the TPU v7 profile on four published points, and has the simulator predict the other three.

    python -m benchmarks.calibration --config examples/qwen3.5-397b-v7.yaml --points tpu-v7-qwen3.5-8k1k.csv

The points are SemiAnalysis InferenceX's measurements of vLLM on one host, with 8k tokens in and 1k out.
"""

import csv
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from ekiden.config.load import load_config
from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config
from ekiden.cost.model import StepCosts, Work, attention_pairs
from ekidenctl.load.recorder import Window
from ekidenctl.load.report import Report
from ekidenctl.load.workload import open_workload
from ekidenctl.sim.run import Run, Scenario

FITTED_ON = (4, 16, 64)
RANKED_FITTED_ON = 128
RANK_STEP_TOKENS = 256  # not published. That point's gaps are even, which only chunks this small give.
MEAN_PROMPT, MEAN_REPLY, STEP_TOKENS = 7373, 922, 8192


def fit(prior: StepCosts, points: dict[int, dict[str, str]]) -> StepCosts:
    """All points have the same context, so its price cannot be fitted, and stays the memory's."""
    others = prior._replace(fixed_s=0, experts_s=0)
    context = MEAN_PROMPT + MEAN_REPLY // 2
    unexplained_s = [
        float(points[n]["median_itl_ms"]) / 1000 - others.decode_s(n, n * context) for n in FITTED_ON
    ]
    experts_s, fixed_s = np.polyfit([1 - prior.expert_miss**n for n in FITTED_ON], unexplained_s, 1)
    fitted = prior._replace(fixed_s=float(fixed_s), experts_s=float(experts_s), token_s=0)

    # Once over 1% of steps hold a prompt, the 99th percentile of the gaps is such a step.
    token_s = [
        (float(points[n]["p99_itl_ms"]) / 1000 - fitted.step_s(work)) / work.tokens
        for n in FITTED_ON[1:]
        for work in [Work(n - 1, STEP_TOKENS - n + 1, n * context, attention_pairs(0, MEAN_PROMPT))]
    ]
    return fitted._replace(token_s=float(np.mean(token_s)))


def simulate(keys: dict[str, Any], prices: dict[str, float], clients: int) -> Report:
    config = Config.model_validate(keys | {"profile": {"step": prices}})
    scenario = Scenario.aimed(config, open_workload(name="8k1k"), Window(120, 300, 120), None, None)
    return Run(replace(scenario, policy="round-robin"), clients).finish()


def fit_ranked(keys: dict[str, Any], token_s: float, point: dict[str, str]) -> float:
    """The one price that data-parallel attention changes by more than arithmetic can say."""
    for _ in range(3):
        report = simulate(keys, {"token_s": token_s}, RANKED_FITTED_ON)
        token_s *= (report.tokens_per_s_per_chip / float(point["total_tok_s_chip"])) ** 2
    return token_s


def main(config: Path = typer.Option(), points: Path = typer.Option(), model: str | None = None) -> None:  # noqa: B008
    with points.open() as file:
        published = {int(row["conc"]): row for row in csv.DictReader(file)}
    keys = load_config(config, model=model).model_dump(exclude_unset=True) | {"prefill": {"workers": 0}}
    pools = {"1": {"tensor_parallel": 8}, "8": {"data_parallel": 8, "max_step_tokens": RANK_STEP_TOKENS}}
    layouts = {ranks: keys | {"decode": pool} for ranks, pool in pools.items()}
    profiles = {
        r: paper_worker(Config.model_validate(one), "decode").costs.step for r, one in layouts.items()
    }
    fitted = fit(profiles["1"], published)
    prices = {
        "1": {name: getattr(fitted, name) for name in ("fixed_s", "experts_s", "token_s")},
        "8": {"token_s": fit_ranked(layouts["8"], profiles["8"].token_s, published[RANKED_FITTED_ON])},
    }
    for ranks, some in prices.items():
        for name, price in some.items():
            print(
                f"DP {ranks}, {name}: fitted {price:.3e}, in the profile {getattr(profiles[ranks], name):.3e}"
            )

    table = Table("Clients", "", "Tokens/s a chip", "Simulated", "Error", "TPOT, ms", "Simulated", "Error")
    for clients, row in published.items():
        report = simulate(layouts[row["dp"]], prices[row["dp"]], clients)
        cells = [str(clients), "fitted" if clients in (*FITTED_ON, RANKED_FITTED_ON) else "held out"]
        for true, simulated in (
            (float(row["total_tok_s_chip"]), report.tokens_per_s_per_chip),
            (float(row["median_tpot_ms"]), report.tpot_p50_ms or 0),
        ):
            cells += [f"{true:,.1f}", f"{simulated:,.1f}", f"{simulated / true - 1:+.1%}"]
        table.add_row(*cells)
    Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
