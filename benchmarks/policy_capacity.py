"""Simulated capacity of our policy beside the baselines, each in its best form, on eight workers.

    python -m benchmarks.policy_capacity compare --workload coding-agents.tar.xz --tpot-ms 10

`compare` tunes every policy and gives the ratio, and `split` runs ours at the best baseline's load and split.
`vary` repeats the comparison over other links and costs of context,
`ablate` takes our mechanisms out one at a time, and `overload` runs three times our capacity.
`headline` compares at 10 ms, at 20 ms and with speculation, in the forms listed here, and draws `--plot`.
With `--halves`, it tunes on the even conversations and reports the odd ones. A search takes hours;
repeat `--form` to have it choose among those alone, at `--load`. Results are kept in
`--results`, so the commands build on each other; delete that file after changing a policy.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import typer

from benchmarks.policy_plot import Curves, draw
from benchmarks.policy_runs import (
    ALWAYS_REMOTE,
    FAMILIES,
    WITHOUT,
    Form,
    Lab,
    Setting,
    ceiling,
    neighbours,
    rounded,
    serves_all,
)
from ekidenctl.load.report import Report
from ekidenctl.sim.run import OWN_POLICY

TUNING_S = 120
MEASURES = ["attainment", "cache_hit_rate", "ideal_cache_hit_rate", "ttft_p99_ms", "gap_p99_ms"]
MEASURES += ["end_to_end_p90_ms", "refused", "large_prefills_served"]
LIGHT_SHARE = 0.6  # of the best baseline's load at capacity, for the plot's first points


class Column(NamedTuple):
    title: str
    tpot_ms: float
    speculation: str
    load: float  # where the searches start
    ours: str  # the best form on the even conversations
    rival: str  # of the forms that were tried, the best on the reported conversations themselves


HEADLINE = [
    Column("TPOT 10 ms", 10, "none", 275, "ekiden:1:2048:2:1", "dynamo-overlap:2:2048:1:2"),
    Column("TPOT 20 ms", 20, "none", 760, "ekiden:3:2048:2:4", "llm-d:4:0:2:4"),
    Column("TPOT 10 ms, with speculation", 10, "mtp", 572, "ekiden:2:2048:1:1", "llm-d:4:0:2:4"),
]


@dataclass(frozen=True)
class Result:
    form: Form
    report: Report

    @property
    def capacity(self) -> float:
        return self.report.tokens_per_s_per_chip


class Study:
    def __init__(self, lab: Lab, setting: Setting) -> None:
        self.lab, self.setting = lab, setting
        self.results: dict[str, Result] = {}

    @property
    def ours(self) -> Result:
        return self.results[OWN_POLICY]

    @property
    def rival(self) -> Result:
        return self.results[self._best_baseline()]

    def search(self, start: Form, load: float | None, families: list[str]) -> None:
        for family in families:
            form, load = self._tune(self.setting, replace(start, policy=FAMILIES[family][0]), load)
            self._measure(family, form, load)
        self.results[self._best_baseline()] = self._second_chance(self.rival)

    def choose(self, forms: list[Form], load: float) -> None:
        """For each family, the best of its forms at one load."""
        for family, policies in FAMILIES.items():
            if own := [form for form in forms if form.policy in policies]:
                merit = partial(self.lab.merit, _for_tuning(self.setting), load=load)
                self._measure(family, max(own, key=merit) if len(own) > 1 else own[0], load)

    def _measure(self, family: str, form: Form, first_load: float) -> None:
        if report := self.lab.capacity(self.setting, form, first_load):
            self.results[family] = Result(form, report)

    def _best_baseline(self) -> str:
        return max(self.results.keys() - {OWN_POLICY}, key=lambda name: self.results[name].capacity)

    def _second_chance(self, result: Result) -> Result:
        """The best baseline, and it alone, may also try other splits on the very traffic that is reported."""
        load = rounded(self.setting, 1.05 * result.report.load)
        for form in neighbours(result.form, splits_only=True):
            if serves_all(self.lab.run(self.setting, form, load)):
                report = self.lab.capacity(self.setting, form, load)
                if report and report.tokens_per_s_per_chip > result.capacity:
                    result = Result(form, report)
        return result

    def compare(self) -> None:
        for result in self.results.values():
            show(f"{result.form} ({result.capacity / self.rival.capacity:.2f}x)", result.report)
        self._at_rivals_load(self.ours.form)
        most = ceiling(self.setting, self.ours.report.load)
        print(f"the estimated ceiling ({most / self.rival.capacity:.2f}x): {most:,.0f} tokens/s a chip")

    def with_rivals_split(self) -> None:
        self._at_rivals_load(replace(self.ours.form, prefill_workers=self.rival.form.prefill_workers))

    def _at_rivals_load(self, form: Form) -> None:
        report = self.lab.run(self.setting, form, self.rival.report.load)
        show(f"ours at the best baseline's load, {form}", report)

    def curves(self) -> Curves:
        """From the runs of the searches, and one at a light load."""
        forms = {"Ekiden": self.ours.form, f"Best baseline: {self.rival.form.policy}": self.rival.form}
        for form in forms.values():
            self.lab.run(self.setting, form, rounded(self.setting, LIGHT_SHARE * self.rival.report.load))
        return {label: self.lab.runs(self.setting, form) for label, form in forms.items()}

    def against_colocated(self) -> None:
        start = replace(self.rival.form, prefill_workers=0, local_tokens=2048)
        forms = [replace(start, chunk_tokens=chunk) for chunk in (2048, 8192)]
        for form in forms:
            if report := self.lab.capacity(self.setting, form, 0.8 * self.rival.report.load):
                show(f"{form}; ours is {self.ours.capacity / report.tokens_per_s_per_chip:.2f}x", report)

    def vary(self) -> None:
        changes: list[dict[str, Any]] = [
            {"link": "grpc"},
            {"link": "ici"},
            {"context_cost": 0.5},
            {"context_cost": 2},
        ]
        for change in changes:
            setting = replace(self.setting, duration_s=TUNING_S, **change)
            reports = []
            for result in (self.rival, self.ours):
                load = result.report.load * setting.context_cost**-0.3
                form, load = self._tune(setting, result.form, load, splits_only=True)
                if report := self.lab.capacity(setting, form, load):
                    reports.append(report.tokens_per_s_per_chip)
                    show(f"{change} {form} ({reports[-1] / reports[0]:.2f}x)", report)

    def ablate(self) -> None:
        forms = {f"without {name}": replace(self.ours.form, without=name) for name in WITHOUT}
        forms["without local prefill"] = replace(self.ours.form, local_tokens=ALWAYS_REMOTE)
        for name, form in {"with everything": self.ours.form, **forms}.items():
            show(name, self.lab.run(self.setting, form, self.ours.report.load))

    def overload(self) -> None:
        peak = self.ours.report
        report = self.lab.run(self.setting, self.ours.form, 3 * peak.load)
        share = report.tokens_per_s_within_targets / peak.tokens_per_s_within_targets
        show(
            f"admitted attain {report.admitted_attainment:.3f}, {share:.0%} of the peak within targets",
            report,
        )

    def _tune(
        self, setting: Setting, start: Form, load: float | None, *, splits_only: bool = False
    ) -> tuple[Form, float]:
        return self.lab.best_form(_for_tuning(setting), start, load, splits_only=splits_only)


def headline(lab: Lab, base: Setting, plot: Path) -> None:
    panels = {}
    for column in HEADLINE:
        study = Study(lab, replace(base, tpot_ms=column.tpot_ms, speculation=column.speculation))
        study.choose([Form.parse(column.ours), Form.parse(column.rival)], column.load)
        print(f"== {column.title}: {Path(base.workload).name} (simulated)")
        study.compare()
        panels[column.title] = study.curves()
    draw(panels, "Simulated: coding agents on Qwen3.5-397B and 32 TPU v7 chips, TTFT 2 s", plot)


def _for_tuning(setting: Setting) -> Setting:
    return replace(setting, half=setting.half and "even", duration_s=min(TUNING_S, setting.duration_s))


def show(title: str, report: Report) -> None:
    values = {name: getattr(report, name) for name in MEASURES}
    measures = ", ".join(f"{name} {value:.4g}" for name, value in values.items() if value is not None)
    served = f"{report.tokens_per_s_per_chip:,.0f} tokens/s a chip at load {report.load:g}"
    print(f"{title}\n    {served}; {measures}", flush=True)


def main(
    parts: list[str] = typer.Argument(help="compare, split, colocated, vary, ablate, overload; or headline"),  # noqa: B008
    workload: str = typer.Option(help="A built-in name or a trace."),
    tpot_ms: float = 10,
    duration: float = 300,
    halves: bool = typer.Option(False, help="Tune on the even conversations, and report the odd ones."),
    prefill_workers: int = typer.Option(2, help="Where each search starts."),
    load: float | None = typer.Option(None, help="Likewise. By default it is estimated."),
    policies: str = "lmetric,ekiden,dynamo,llm-d,round-robin",
    form: list[str] = typer.Option([], help="POLICY:PREFILL_WORKERS:LOCAL_TOKENS:PREFILL_RANKS:DECODE_RANKS"),  # noqa: B008
    speculation: str = "none",
    config: str = "examples/qwen3.5-397b-v7.yaml",
    model: str | None = None,
    results: Path = Path("policy-results.jsonl"),
    plot: Path = Path("docs/capacity.svg"),
) -> None:
    setting = Setting(
        config, model, workload, tpot_ms, duration, "odd" if halves else None, speculation=speculation
    )
    if parts == ["headline"]:
        headline(Lab(results), setting, plot)
        return
    study = Study(Lab(results), setting)
    if form:
        study.choose(list(map(Form.parse, form)), load or 100)
    else:
        study.search(Form(OWN_POLICY, prefill_workers), load, policies.split(","))
    actions = {"compare": study.compare, "colocated": study.against_colocated, "vary": study.vary}
    actions |= {"ablate": study.ablate, "overload": study.overload, "split": study.with_rivals_split}
    for part in parts:
        print(f"== {part}: {Path(workload).name}, TPOT {tpot_ms:g} ms (simulated)")
        actions[part]()


if __name__ == "__main__":
    typer.run(main)
