"""Fits the TPU v7 profile on three published points, and has the simulator predict the other two.

    python -m benchmarks.calibration --config examples/qwen3.5-397b-v7.yaml --points tpu-v7-qwen3.5-8k1k.csv

The points are SemiAnalysis InferenceX's measurements of vLLM on one host, with 8k tokens in and 1k out.
"""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from ekiden.config.load import load_config
from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config
from ekiden.cost.model import StepCosts, Work, attention_pairs
from ekidenctl.load.recorder import Window
from ekidenctl.load.workload import open_workload
from ekidenctl.sim.run import Run, Scenario

FITTED_ON = (4, 16, 64)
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


def main(config: Path = typer.Option(), points: Path = typer.Option(), model: str | None = None) -> None:  # noqa: B008
    with points.open() as file:
        published = {int(row["conc"]): row for row in csv.DictReader(file) if row["dp"] == "1"}
    keys = load_config(config, model=model).model_dump(exclude_unset=True)
    keys |= {"prefill": {"workers": 0}, "decode": {"workers": 1, "tensor_parallel": 8}}
    profile = paper_worker(Config.model_validate(keys), "decode").costs.step
    fitted = fit(profile, published)
    prices = {name: getattr(fitted, name) for name in ("fixed_s", "experts_s", "token_s")}
    for name, price in prices.items():
        print(f"{name}: fitted {price:.3e}, in the profile {getattr(profile, name):.3e}")

    one_host = Config.model_validate(keys | {"profile": {"step": prices}})
    scenario = Scenario.aimed(one_host, open_workload(name="8k1k"), Window(60, 600, 120), None, None)
    table = Table("Clients", "", "Tokens/s a chip", "Simulated", "Error", "TPOT, ms", "Simulated", "Error")
    for clients, row in published.items():
        report = Run(replace(scenario, policy="round-robin"), clients).finish()
        cells = [str(clients), "fitted" if clients in FITTED_ON else "held out"]
        for true, simulated in (
            (float(row["total_tok_s_chip"]), report.tokens_per_s_per_chip),
            (float(row["median_tpot_ms"]), report.tpot_p50_ms or 0),
        ):
            cells += [f"{true:,.1f}", f"{simulated:,.1f}", f"{simulated / true - 1:+.1%}"]
        table.add_row(*cells)
    Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
