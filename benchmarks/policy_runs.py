"""Simulated runs for policy_capacity.py, kept on disk, and the search for a policy's best form."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from ekiden.config.load import load_config
from ekiden.config.paper import paper_worker, profile_of
from ekiden.config.schema import Config
from ekidenctl.load.recorder import Window
from ekidenctl.load.report import Report
from ekidenctl.load.workload import Workload, open_workload
from ekidenctl.sim.capacity import attains, estimate_load, find_capacity
from ekidenctl.sim.run import OWN_POLICY, Run, Scenario
from ekidenctl.sim.traffic import Traffic
from router.policy.prefix_market import PrefixMarket

WORKERS = 8
RANKS = (1, 2, 4, 8)  # of a worker's eight devices
ALWAYS_REMOTE = 0
LARGE_SERVED = 0.9
FAMILIES = {
    "round-robin": ["round-robin"],
    "lmetric": ["lmetric"],
    "dynamo": ["dynamo-overlap", "dynamo"],
    "llm-d": ["llm-d", "llm-d-sticky"],
    OWN_POLICY: [OWN_POLICY],
}

# Each replaces one mechanism with the plainest thing that could stand in its place.
WITHOUT: Mapping[str, Mapping[str, Any]] = {
    "admission": {"router.policy.admission.Admission._is_busy": lambda self: False},
    "the streams' slack": {"decode_worker.role.slack_s": lambda *_: float("inf")},
    "ordering by deadline": {
        "decode_worker.role.order_prompts": lambda prompts, _: prompts,
        "prefill_worker.role.order_prompts": lambda prompts, _: prompts,
    },
    "pulling prefixes": {
        "router.policy.prefix_market.PrefixMarket.borrowed": lambda self, worker, *_: PrefixMarket.own(
            self, worker
        )
    },
    "the learned ceiling": {"router.policy.ceiling.Ceiling.note_finished": lambda *_: None},
    "moving streams": {"router.policy.placement.SloPolicy.is_overloaded": lambda *_: False},
    "evicting lent pages first": {"ekiden.cache.leases.cede": lambda *_: None},
    "eviction by worth": {"ekiden.scheduler.roster.worth_s": lambda _, now, **__: now},
}


@dataclass(frozen=True)
class Setting:
    """What all policies face alike."""

    config: str
    model: str | None
    workload: str  # a built-in name, or a trace's path
    tpot_ms: float
    duration_s: float
    half: str | None = None
    link: str = "dcn"
    context_cost: float = 1
    host_cache_gib: float | None = None
    seed: int = 0
    speculation: str = "none"


@dataclass(frozen=True)
class Form:
    """What each policy may choose."""

    policy: str
    prefill_workers: int
    local_tokens: int = 2048
    chunk_tokens: int = 8192  # on decode workers, over all ranks
    prefill_ranks: int = 1
    decode_ranks: int = 1
    without: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Form":
        policy, workers, local_tokens, prefill_ranks, decode_ranks = text.split(":")
        return cls(policy, int(workers), int(local_tokens), 8192, int(prefill_ranks), int(decode_ranks))

    def __str__(self) -> str:
        pools = (
            f"{self.prefill_workers}P+{WORKERS - self.prefill_workers}D"
            if self.prefill_workers
            else "colocated"
        )
        pools += f", DP {self.prefill_ranks} to prefill" * (self.prefill_ranks > 1)
        pools += f", DP {self.decode_ranks} to decode" * (self.decode_ranks > 1)
        if self.policy == OWN_POLICY:
            return pools
        local = f", local below {self.local_tokens}" if self.local_tokens else ", always remote"
        return f"{self.policy}, {pools}{local * bool(self.prefill_workers)}, chunk {self.chunk_tokens}"


class Lab:
    def __init__(self, results: Path) -> None:
        self._path = results
        lines = results.read_text().splitlines() if results.exists() else []
        self._known = {key: Report(**fields) for key, fields in map(json.loads, lines)}

    def run(self, setting: Setting, form: Form, load: float) -> Report:
        key = _key(setting, form, load)
        if key not in self._known:
            self._known[key] = self.simulate(setting, form, load)
            with self._path.open("a") as file:
                file.write(json.dumps([key, asdict(self._known[key])]) + "\n")
        return self._known[key]

    def simulate(self, setting: Setting, form: Form, load: float) -> Report:
        with ExitStack() as patches:
            for target, replacement in WITHOUT.get(form.without or "", {}).items():
                patches.enter_context(patch(target, replacement))
            return Run(_scenario(setting, form), load).finish()

    def capacity(self, setting: Setting, form: Form, first_load: float | None = None) -> Report | None:
        return find_capacity(
            _scenario(setting, form), first_load, lambda _, load: self.run(setting, form, load), serves_all
        ).best

    def runs(self, setting: Setting, form: Form) -> list[Report]:
        """All that have been made, in the order of load."""
        reports = [one for key, one in self._known.items() if key == _key(setting, form, one.load)]
        return sorted(reports, key=lambda report: report.load)

    def merit(self, setting: Setting, form: Form, load: float) -> float:
        """Leaving the large prompts unserved makes the rest look good, so that counts against a form."""
        report = self.run(setting, form, load)
        return report.tokens_per_s_within_targets * (report.large_prefills_served or 0)

    def best_form(
        self, setting: Setting, start: Form, load: float | None = None, *, splits_only: bool = False
    ) -> tuple[Form, float]:
        """Climbs from `start` to the form that serves most within targets, at a load near its capacity."""
        load = rounded(setting, load or estimate_load(_scenario(setting, start)))
        form = start
        for _ in range(6):
            tried: dict[Form, float] = {}
            while form not in tried or any(other not in tried for other in neighbours(form, splits_only)):
                other = next(one for one in (form, *neighbours(form, splits_only)) if one not in tried)
                tried[other] = self.merit(setting, other, load)
                form = other if tried[other] > 1.005 * tried[form] else form
            attainment = self.run(setting, form, load).attainment or 0
            if 0.6 < attainment < 0.95:
                break
            load = rounded(setting, load * (0.75 if attainment <= 0.6 else 1.15))
        return form, load


def serves_all(report: Report) -> bool:
    """Agents that are stuck at a large prompt ask nothing more, so attainment alone would flatter us."""
    return attains(report) and (report.large_prefills_served or 0) >= LARGE_SERVED


def ceiling(setting: Setting, load: float) -> float:
    """An estimate, in tokens/s a chip, of what no router could pass: every step is full, every reusable token
    is cached, transfers are free, and the workers divide between the roles in any proportion."""
    forms = [Form(OWN_POLICY, 1, prefill_ranks=ranks, decode_ranks=ranks) for ranks in RANKS]
    configs = [_scenario(setting, form).config for form in forms]
    decoders, tpot_s = [paper_worker(config, "decode") for config in configs], setting.tpot_ms / 1000
    traffic = Traffic.sample(_workload(setting.workload, setting.half), decoders[0], tpot_s, 1, load)
    prefill_s = min(traffic.prefill_s(paper_worker(config, "prefill")) for config in configs)
    decode_s = min(traffic.decode_s(decoder, tpot_s) for decoder in decoders)
    tokens = fmean(call.prompt_tokens + call.output_tokens for call in traffic.calls)
    return tokens / (prefill_s + decode_s) / decoders[0].chips


def _key(setting: Setting, form: Form, load: float) -> str:
    return repr((setting, form, float(load)))


def rounded(setting: Setting, load: float) -> float:
    return _workload(setting.workload, setting.half).rounded(load)


def neighbours(form: Form, splits_only: bool) -> Iterator[Form]:
    for workers in (form.prefill_workers - 1, form.prefill_workers + 1, 0):
        if 0 <= workers < WORKERS:
            yield replace(form, prefill_workers=workers)
    for ranks in RANKS:
        yield replace(form, decode_ranks=ranks)
        if form.prefill_workers:
            yield replace(form, prefill_ranks=ranks)
    if form.policy == OWN_POLICY:
        return
    if form.local_tokens:  # sending everything away takes another prefill worker, and keeping some one fewer
        yield replace(
            form, local_tokens=ALWAYS_REMOTE, prefill_workers=min(WORKERS - 1, form.prefill_workers + 1)
        )
    else:
        yield replace(form, local_tokens=2048, prefill_workers=max(1, form.prefill_workers - 1))
    if splits_only:
        return
    if form.prefill_workers:
        for local_tokens in (ALWAYS_REMOTE, 2048, 4096):
            yield replace(form, local_tokens=local_tokens)
    else:  # otherwise a decode worker's prompts are smaller than any of these
        for chunk_tokens in (2048, 8192, 16384):
            yield replace(form, chunk_tokens=chunk_tokens)
    for policy in next(family for family in FAMILIES.values() if form.policy in family):
        yield replace(form, policy=policy)


@cache
def _workload(name: str, half: str | None) -> Workload:
    return open_workload(Path(name), half=half) if Path(name).exists() else open_workload(name=name)


def _scenario(setting: Setting, form: Form) -> Scenario:
    config = load_config(Path(setting.config), model=setting.model)
    keys = config.model_dump(exclude_unset=True)

    def pool(workers: int, ranks: int) -> dict[str, Any]:
        layout = {"tensor_parallel": config.decode.devices // ranks, "data_parallel": ranks}
        return {"workers": workers, "host_cache_gib": setting.host_cache_gib, **layout}

    chunk = {"max_step_tokens": form.chunk_tokens // form.decode_ranks}
    keys |= {
        "prefill": pool(form.prefill_workers, form.prefill_ranks),
        "decode": pool(WORKERS - form.prefill_workers, form.decode_ranks) | chunk,
        "kv_transfer": "grpc" if setting.link == "grpc" else "dcn",
        "remote_prefill": "auto" if form.local_tokens else "always",
        "slo": {},
        "speculation": setting.speculation,
        "max_queue": 1_000_000,
    }
    base = Config.model_validate(keys)
    prices = paper_worker(base, "decode").costs.step
    step = {
        "context_s": prices.context_s * setting.context_cost,
        "pair_s": prices.pair_s * setting.context_cost,
    }
    # With `ici`, all 32 chips are one slice, whatever the split.
    rates = {"dcn_bytes_per_s": profile_of(base).ici_bytes_per_s} if setting.link == "ici" else {}
    config = Config.model_validate(keys | {"profile": {"step": step, **rates}})
    window = Window(60, setting.duration_s, 60)
    scenario = Scenario.aimed(
        config, _workload(setting.workload, setting.half), window, None, setting.tpot_ms
    )
    return replace(scenario, policy=form.policy, local_tokens=form.local_tokens, seed=setting.seed)
