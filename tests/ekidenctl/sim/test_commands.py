"""`ekiden simulate` and `ekiden plan`, and timed workers under `ekiden serve`."""

import json
import os
import subprocess
from dataclasses import replace
from functools import cache

import pytest
import yaml

from ekiden.config.load import load_config
from ekiden.config.schema import Pool
from ekidenctl.load.recorder import Window
from ekidenctl.load.script import Shape, TimedRequest
from ekidenctl.load.traces import Trace
from ekidenctl.load.workload import Workload, open_workload
from ekidenctl.sim.baselines import RULES
from ekidenctl.sim.capacity import find_capacity
from ekidenctl.sim.run import Run, Scenario
from tests.support.checkpoints import write_checkpoint
from tests.support.paper import hybrid_keys
from tests.support.processes import EKIDEN, Deployment, wait_for

workload_named = cache(lambda name: open_workload(name=name))
SHORT = ["--duration", "20", "--ramp", "20"]


@pytest.fixture
def ekiden(tmp_path):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(hybrid_keys(tmp_path, decode=2, slo={"tpot_ms": 10})))

    def run(command, *arguments, hash_seed="0"):
        return subprocess.run(
            [EKIDEN, command, "--config", "c.yaml", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture
def scenario(tmp_path, ekiden):
    def make(workload):
        config = load_config(tmp_path / "c.yaml")
        return Scenario.aimed(config, workload_named(workload), Window(20, 30, 60), None, None)

    return make


def test_a_simulation_is_the_same_in_every_process(ekiden):
    arguments = ["simulate", "--workload", "agentic", "--load", "40", "--json", *SHORT]
    first, second = (ekiden(*arguments, hash_seed=seed).stdout for seed in "12")
    report = json.loads(first)
    assert first == second
    assert {"load", "attainment", "tokens_per_s_per_chip", "cache_hit_rate", "ttft_p99_ms", "refused"} < set(
        report
    )
    assert report["simulated"] is True
    assert report["ideal_cache_hit_rate"] - 0.01 < report["cache_hit_rate"] <= report["ideal_cache_hit_rate"]
    assert first != ekiden(*arguments, "--seed", "1").stdout


def test_one_host_gives_a_published_point(tmp_path):
    """vLLM on one v7 host at 32 clients, as measured by SemiAnalysis InferenceX."""
    config = load_config(None, **hybrid_keys(tmp_path, prefill=0))
    scenario = Scenario.aimed(config, open_workload(name="8k1k"), Window(60, 200, 60), None, None)
    report = Run(replace(scenario, policy="round-robin"), 32).finish()
    assert report.tokens_per_s_per_chip == pytest.approx(3351, rel=0.1)
    assert report.tpot_p50_ms == pytest.approx(20.6, rel=0.1)


@pytest.mark.parametrize("policy", RULES)
def test_baselines_serve_everything_and_follow_the_cache(scenario, policy):
    colocated = scenario("agentic").config.model_copy(update={"prefill": Pool(workers=0)})
    report = Run(replace(scenario("agentic"), config=colocated, policy=policy), 12).finish()
    assert (report.finished, report.refused) == (report.requests, 0)
    if policy not in ("round-robin", "dynamo"):  # which give up a prefix for a turn, or for one stream fewer
        assert report.cache_hit_rate > 0.85


def test_capacity_is_a_load_that_attains_just_below_one_that_does_not(scenario):
    best, runs = find_capacity(replace(scenario("8k1k"), policy="lmetric"))
    above = runs[runs.index(best) + 1]
    assert best.attainment >= 0.9 > above.attainment
    assert above.load <= best.load * 1.04 + 1


def test_a_lull_in_a_timed_trace_does_not_end_the_search_for_capacity(scenario):
    """At a higher load the window falls on a later part of the trace, which may be quieter."""
    requests = [TimedRequest(at_s, Shape(100, 10)) for at_s in range(10)]
    timed = replace(scenario("8k1k"), workload=Workload("timed", Trace(requests=requests), 5))
    report = Run(timed, 1).finish()

    def run(_, load):
        return replace(report, load=load, attainment=float(load <= 3), tokens_per_s_per_chip=abs(load - 2))

    assert find_capacity(timed, 1, run).best.load == pytest.approx(3, rel=0.04)


def test_plan_writes_a_config_that_uses_the_chips_and_a_plot(ekiden, tmp_path):
    arguments = ["plan", "--workload", "8k1k", "--chips", "12", *SHORT]
    assert "Wrote plan.yaml and plan.png" in ekiden(*arguments).stdout
    config = load_config(tmp_path / "plan.yaml")
    assert sum(pool.workers * pool.devices for pool in (config.prefill, config.decode)) == 24
    assert (config.prefill.workers, config.slo.tpot_ms) == (1, 10)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert "plan.yaml exists" in ekiden(*arguments).stderr


@pytest.mark.parametrize("secret", ["admin_key: secret", "api_keys: {acme: secret}"])
def test_a_plan_that_holds_keys_is_for_its_owner_alone(ekiden, tmp_path, secret):
    with (tmp_path / "c.yaml").open("a") as config:
        config.write(secret)
    plan = tmp_path / "plan.yaml"
    plan.touch()
    plan.chmod(0o644)
    ekiden("plan", "--workload", "8k1k", "--chips", "4", "--force", *SHORT)
    assert "secret" in plan.read_text()
    assert plan.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["simulate", "--load", "lots"], "neither a number nor"),
        (["simulate", "--load", "4", "--policy", "best"], "no policy 'best'. Use ekiden, round-robin"),
        (["simulate", "--load", "capacity", "--tpot-ms", "1", *SHORT], "No load meets the targets"),
        (["plan", "--chips", "4", "--duration", "2", "--ramp", "0"], "Raise --duration"),
        (["plan", "--chips", "2"], "does not fit"),
        (["plan", "--chips", "4", "--output", "."], "--output must be a YAML file"),
    ],
)
def test_what_cannot_be_simulated_is_explained(ekiden, arguments, cause):
    done = ekiden(*arguments, "--workload", "8k1k")
    assert done.returncode != 0
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_timed_workers_say_so_serve_a_bench_and_change_role_live(tmp_path):
    pool = {"workers": 2, "min_workers": 1, "max_workers": 3}
    keys = hybrid_keys(tmp_path, pool, pool, runner="timed", slo={"ttft_ms": 5000, "tpot_ms": 10}, profile={})
    keys["autoscale"] = {"roles_only": True}
    tokenizer = write_checkpoint("qwen3", tmp_path / "tokenizer")
    with Deployment(tmp_path, tokenizer=str(tokenizer), **keys) as cluster:
        cluster.start("serve")
        cluster.wait_until_ready(workers=4)
        assert {worker["weights"] for worker in cluster.workers().values()} == {"none (timed)"}
        assert "runs no model" in cluster.log()

        def bench_until_roles_change():
            load = "--workload 8k1k --scale 0.2 --load 40 --ramp 0 --duration 10 --drain 5 --json"
            report = json.loads(
                subprocess.check_output([EKIDEN, "bench", "--url", cluster.url, *load.split()])
            )
            assert report["finished"] > report["failed"] == 0
            return [worker["role"] for worker in cluster.workers().values()].count("decode") == 3

        wait_for(bench_until_roles_change, timeout_s=200)
        assert cluster.pulled_bytes("timed") > 0
        cluster.wait_until_idle()


def test_the_help_names_every_baseline(ekiden):
    words = ekiden("simulate", "--help").stdout.split()
    assert set(RULES) <= {word.rstrip(",.") for word in words}
