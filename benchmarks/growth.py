"""What each feature costs at a usual size and at ten times that. About two minutes.

    python -m benchmarks.growth [--parts commands requests fleet queues engine] [--model NAME_OR_FOLDER]

A ratio above 10 grows faster than its work. Times are CPU time, so waiting costs nothing. Requests go to a
real router and timed workers, and count all of these. `--model` replaces the simulated one, Qwen3.5-397B.
Long conversations, constrained decoding and the transports have benchmarks of their own.
"""

import argparse
import json
import os
import random
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import yaml

from benchmarks.harness import EKIDEN, HOST, Server, cpu_s, describe_machine, running_timed
from ekiden.config.load import load_config
from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config
from ekiden.console import settle_garbage_collector
from ekiden.core.messages import Hello
from ekiden.core.request import Sampling, token_array
from ekidenctl.load.recorder import Window
from ekidenctl.load.workload import open_workload
from ekidenctl.plan.layouts import promising_layouts
from ekidenctl.scaling.autoscaler import Autoscaler
from ekidenctl.sim.cluster import SimCluster
from ekidenctl.sim.run import Scenario
from ekidenctl.sim.worker import STOP_TOKEN
from router.generation import Job, Progress, Targets
from router.policy.fleet import Fleet
from router.policy.placement import SloPolicy

SIMULATED = Path(__file__).parents[1] / "examples/qwen3.5-397b-v7.yaml"
TIMED = {"hardware": "cpu", "devices_per_host": 64, "page_size": 256, "time_scale": 0.001}
TIMED |= {role: {"kv_cache_gib": 4, "max_sequences": 64} for role in ("prefill", "decode")}
CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
WORDS = ("run", "leg", "road", "team", "hill", "pace", "hand", "over")  # a token each


def compare(feature: str, size: int, measure: Callable[[int], float], unit: str = "ms") -> None:
    usual, large = measure(size), measure(10 * size)
    figures = " | ".join(f"{one:,.{(one < 100) + (one < 1)}f} {unit}" for one in (usual, large))
    print(f"| {feature} | {size:,} | {figures} | {large / usual:.1f} |", flush=True)


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def chat(tokens: int = 20, turns: int = 1, **options: Any) -> dict[str, Any]:
    roles = ["user", "assistant"] * turns
    messages = [{"role": role, "content": words(tokens)} for role in roles[:-1]]
    return {"messages": messages, "max_tokens": 1, "ignore_eos": True} | options


def with_schema(properties: int) -> dict[str, Any]:
    fields = {random.randbytes(4).hex(): {"type": "integer"} for _ in range(properties)}
    schema = {"name": "leg", "schema": {"type": "object", "properties": fields}}
    return chat(response_format={"type": "json_schema", "json_schema": schema}, ignore_eos=False)


def reply(tokens: int, **options: Any) -> dict[str, Any]:
    return chat(max_tokens=tokens, **options)


def response(tokens: int, reply_tokens: int, **options: Any) -> dict[str, Any]:
    return {"input": words(tokens), "max_output_tokens": reply_tokens, "ignore_eos": True} | options


REQUESTS: list[tuple[str, int, str, Callable[[int], dict[str, Any]]]] = [
    ("Chat: prompt tokens", 700, CHAT, chat),
    ("Completions: prompt tokens", 700, TEXT, lambda n: {"prompt": words(n), "max_tokens": 1}),
    ("Messages: prompt tokens", 700, MESSAGES, chat),
    ("Responses: prompt tokens", 700, RESPONSES, lambda n: response(n, 1)),
    ("`count_tokens`: prompt tokens", 700, f"{MESSAGES}/count_tokens", chat),
    ("Chat: turns", 20, CHAT, lambda n: chat(5, n)),
    ("Chat: streamed tokens", 50, CHAT, partial(reply, stream=True)),
    ("Messages: streamed tokens", 50, MESSAGES, partial(reply, stream=True)),
    ("Responses: streamed tokens", 50, RESPONSES, lambda n: response(20, n, stream=True)),
    ("Chat: tokens with 20 `top_logprobs`", 50, CHAT, partial(reply, logprobs=True, top_logprobs=20)),
    ("Chat: `n`", 12, CHAT, lambda n: reply(8, n=n)),
    ("Completions: prompts", 50, TEXT, lambda n: {"prompt": [words(20) for _ in range(n)], "max_tokens": 2}),
    ("Chat: stop strings", 6, CHAT, lambda n: reply(50, stop=[words(4) for _ in range(n)])),
    ("Chat: `logit_bias` entries", 30, CHAT, lambda n: chat(logit_bias=dict.fromkeys(range(n), 1))),
    ("Chat: properties of a new schema", 20, CHAT, with_schema),
]


def request_ms(servers: list[Server], path: str, make: Callable[[int], object], size: int) -> float:
    """The least of three, each with a new body. With none it is a GET."""
    times_s = []
    with closing(HTTPConnection(HOST, servers[0].port, timeout=60)) as connection:
        for body in (make(size) for _ in range(3)):
            began_s = cpu_s(*servers)
            connection.request("POST" if body else "GET", path, json.dumps(body).encode() if body else None)
            answer = connection.getresponse()
            if (text := answer.read()) and answer.status != 200:
                raise RuntimeError(f"{path} answered {answer.status}: {text!r}")
            times_s.append(cpu_s(*servers) - began_s)
    return 1000 * min(times_s)


def requests(_: Config) -> None:
    with running_timed(TIMED, ["prefill", "decode"]) as servers:
        for feature, size, path, make in REQUESTS:
            compare(feature, size, partial(request_ms, servers, path, make))


def fleet(_: Config) -> None:
    with running_timed(TIMED, ["decode"] * 4) as few, running_timed(TIMED, ["decode"] * 40) as many:
        clusters = {4: few, 40: many}
        compare("Starting a router and timed workers", 4, lambda n: cpu_s(*clusters[n]), "s")

        def get_ms(path: str, workers: int) -> float:
            return request_ms(clusters[workers][:1], path, lambda _: None, 0)

        for path in ("/metrics", "/admin/cluster", "/admin/status", "/ready", "/v1/models", "/"):
            compare(f"`{path}`: workers", 4, partial(get_ms, path))
        url = {workers: f"http://{HOST}:{servers[0].port}" for workers, servers in clusters.items()}
        compare("`ekiden status`: workers", 4, lambda n: command("status", "--url", url[n]).cpu_s, "s")


def own_ms(work: Callable[[], object]) -> float:
    settle_garbage_collector()  # as a server does when it is ready
    began_s = time.process_time()
    work()
    return 1000 * (time.process_time() - began_s)


def sized(config: Config, workers: int, **keys: object) -> Config:
    counts = {"prefill": workers // 4, "decode": workers - workers // 4}
    pools = {
        role: getattr(config, role).model_copy(update={"workers": n} | keys) for role, n in counts.items()
    }
    return config.model_copy(update={**pools, "max_queue": 10**6})


def burst_ms(config: Config, count: int, *, tenant: str = "", shared: int = 0) -> float:
    """To serve requests that come all at once. With no targets, only a tenant's wait in the router."""
    cluster, left = SimCluster(config, SloPolicy, seed=0), count

    def hear(news: object, _: float) -> None:
        nonlocal left
        assert isinstance(news, Progress), news
        left -= bool(news.finish)

    def serve() -> None:
        for index in range(count):
            prompt = token_array([1]) * shared + token_array([2 + index]) * 600
            end = Sampling(seed=len(prompt) + 8 + index % 32)
            cluster.submit(Job(prompt, 100, end, frozenset({STOP_TOKEN}), tenant, Targets()), hear)
        while left:
            cluster.clock.run_until(cluster.clock.now + 0.1)

    return own_ms(serve)


def joining_ms(config: Config, workers: int) -> float:
    paper = paper_worker(config, "decode")
    hello, router = (
        Hello("", "", "", "decode", 0, paper.info, paper.costs),
        Fleet(paper.info.identity.vocab_size),
    )
    return own_ms(lambda: [router.add(str(index), hello) for index in range(workers)])


def scaling_ms(config: Config, workers: int) -> float:
    config = sized(config, workers, min_workers=1, max_workers=2 * workers)
    cluster = SimCluster(config, SloPolicy, seed=0)
    autoscaler, heard = Autoscaler(config, cluster.units, 0), list(cluster.fleet.workers.values())
    return own_ms(lambda: [autoscaler.decide(heard, now) for now in range(100, 120)]) / 20


def queues(config: Config) -> None:
    small = sized(config, 4, max_sequences=32)
    compare("Requests queued on workers", 200, partial(burst_ms, small))
    compare("Requests queued in the router", 200, partial(burst_ms, small, tenant="one"))
    compare("Requests that share a cold 100k prefix", 20, partial(burst_ms, small, shared=100_000))
    compare("Workers joining a router", 32, partial(joining_ms, config))
    compare("An autoscaler's decision: workers", 32, partial(scaling_ms, config))


def engine(_: Config) -> None:
    from benchmarks import growth_engine  # only now, or each command's peak memory would start at JAX's

    def least_ms(prepare: Callable[[int], Callable[[], object]], size: int) -> float:
        work = prepare(size)
        return min(own_ms(work) for _ in range(3))

    for feature, size, prepare in growth_engine.FEATURES:
        compare(feature, size, partial(least_ms, prepare))


class Usage(NamedTuple):
    cpu_s: float
    peak_mib: float


def command(*arguments: object) -> Usage:
    with subprocess.Popen([EKIDEN, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"`ekiden {arguments[0]}` failed")
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def commands(config: Config) -> None:
    def simulate(workers: int, duration_s: int) -> Usage:
        with NamedTemporaryFile("w", suffix=".yaml") as file:
            yaml.safe_dump(sized(config, workers).model_dump(mode="json", exclude_unset=True), file)
            options = f"--workload agentic --load {20 * workers} --duration {duration_s} --ramp 5 --json"
            return command("simulate", "--config", file.name, *options.split())

    usual = simulate(4, 20)
    for feature, size, large in (
        ("seconds", 20, simulate(4, 200)),
        ("workers, 20 agents each", 4, simulate(40, 20)),
    ):
        for unit, small, big in zip(("s", "MiB"), usual, large, strict=True):
            compare(f"`ekiden simulate`: {feature}", size, {size: small, 10 * size: big}.__getitem__, unit)
    scenario = Scenario.aimed(config, open_workload(name="agentic"), Window(5, 20, 60), None, None)
    compare("`ekiden plan`'s shortlist: chips", 32, lambda n: own_ms(partial(promising_layouts, scenario, n)))
    print(f"| `ekiden --help` | | {command('--help').cpu_s:.2f} s | | |")


def main() -> None:
    # A child's peak memory starts from this process's, so the commands go before that has grown.
    parts = {part.__name__: part for part in (commands, requests, fleet, queues, engine)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--model")
    options = parser.parse_args()
    config = load_config(SIMULATED, model=options.model)
    print(describe_machine(), end="\n\n")
    print("| Feature | Usual size | At that | At ten times | Ratio |\n|---|---|---|---|---|")
    for part in options.parts:
        parts[part](config)


if __name__ == "__main__":
    main()
