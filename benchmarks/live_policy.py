"""The policy in real processes, with `ekiden bench` as the client.

    python -m benchmarks.live_policy routers --peers DIR --trace coding-agents.tar.xz --load 150
    python -m benchmarks.live_policy prediction

`routers` puts four timed workers behind our router, then four colocated ones behind each of
sglang-router and vllm-router, whose programs are in DIR. `prediction` sets the simulator beside a real
SmolLM2 cluster, at loads other than the one that its prices were learned at.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import typer
import yaml

from benchmarks.harness import EKIDEN, HOST, describe_machine, fetch_json, free_port, running, running_ekiden
from ekiden.config.load import load_config

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = 4
# The prefix trees must hold every history: by default they keep less than the workers' caches do.
CACHE_AWARE = ["--policy", "cache_aware", "--max-tree-size", str(1 << 30)]
PEERS = {
    "sglang-router": ["sglang-router", "launch", *CACHE_AWARE],
    "vllm-router": ["vllm-router", *CACHE_AWARE],
    "vllm-router-sticky": ["vllm-router", "--policy", "sticky_least_loaded"],  # by the session header
}

app = typer.Typer()


def ekiden_json(*arguments: object) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(subprocess.check_output([EKIDEN, *map(str, arguments), "--json"]))
    return report


@contextmanager
def config_file(keys: Mapping[str, object]) -> Iterator[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(dict(keys), file)
        yield file.name


@contextmanager
def behind_peer(peer: list[str], keys: Mapping[str, Any]) -> Iterator[int]:
    """Each worker has a router of ours in front, with no targets, which only gives it an HTTP API."""
    with ExitStack() as stack:
        urls = []
        for _ in range(WORKERS):
            port, worker_port = free_port(), free_port()
            alone = {
                "prefill": {"workers": 0},
                "decode": keys["decode"] | {"workers": 1},
                "slo": {},
                "port": port,
            }
            path = stack.enter_context(
                config_file({**keys, **alone, "worker_addresses": [f"{HOST}:{worker_port}"]})
            )
            worker = subprocess.Popen(
                [EKIDEN, "worker", "--config", path, "--role", "decode", "--port", str(worker_port)],
                stderr=subprocess.DEVNULL,
            )
            stack.enter_context(worker)
            stack.callback(worker.terminate)
            stack.enter_context(running([EKIDEN, "router", "--config", path], port, "/ready"))
            urls.append(f"http://{HOST}:{port}")
        port = free_port()
        listen = [
            "--host",
            HOST,
            "--port",
            str(port),
            "--prometheus-host",
            HOST,
            "--prometheus-port",
            str(free_port()),
        ]
        command = [*peer, *listen, "--worker-urls", *urls]
        stack.enter_context(running(command, port, "/readiness"))
        yield port


@app.command()
def routers(
    peers: Path = typer.Option(),  # noqa: B008
    trace: Path = typer.Option(),  # noqa: B008
    load: int = 150,
    tpot_ms: float = 10,
    duration: float = 90,
    only: str = ",".join(["ekiden", *PEERS]),
    config: Path = Path("examples/qwen3.5-397b-v7.yaml"),
    model: str | None = None,
) -> None:
    keys = load_config(config, model=model).model_dump(mode="json", exclude_unset=True)
    keys |= {"runner": "timed", "tokenizer": TOKENIZER, "served_name": "timed"}
    keys |= {"slo": {"ttft_ms": 2000, "tpot_ms": tpot_ms}}
    keys |= {"prefill": keys["prefill"] | {"workers": 1}, "decode": keys["decode"] | {"workers": WORKERS - 1}}
    options = [
        "--trace",
        trace,
        "--half",
        "odd",
        "--load",
        load,
        "--tpot-ms",
        tpot_ms,
        "--chips",
        4 * WORKERS,
    ]
    options += ["--duration", duration, "--drain", 30, "--model", "timed", "--max-context", 262_144]
    options += ["--prompt-format", "text", "--tokenizer", TOKENIZER]
    print(describe_machine())
    for name in only.split(","):
        with ExitStack() as stack:
            if name == "ekiden":
                port = stack.enter_context(running_ekiden(keys)).port
            else:
                program, *arguments = PEERS[name]
                port = stack.enter_context(behind_peer([str(peers / program), *arguments], keys))
            report = ekiden_json("bench", "--url", f"http://{HOST}:{port}", *options)
        measures = (
            "tokens_per_s_within_targets",
            "attainment",
            "cache_hit_rate",
            "ttft_p99_ms",
            "refused",
            "failed",
        )
        print(name, {measure: report[measure] for measure in measures}, flush=True)


@app.command()
def prediction(duration: float = 30) -> None:
    keys: dict[str, Any] = {"hardware": "cpu", "prefill": {"workers": 0}}
    workload = [
        "--workload",
        "8k1k",
        "--scale",
        1 / 16,
        "--ramp",
        8,
        "--duration",
        duration,
        "--tpot-ms",
        1000,
    ]
    print(describe_machine())
    with running_ekiden(keys) as server:
        url = f"http://{HOST}:{server.port}"
        ekiden_json("bench", "--url", url, *workload, "--load", 4)
        [worker] = fetch_json(server, "/admin/cluster")["workers"]
        measured = {load: ekiden_json("bench", "--url", url, *workload, "--load", load) for load in (2, 8)}
    with config_file(keys | {"profile": {"step": worker["step_costs"]}}) as path:
        for load, live in measured.items():
            simulated = ekiden_json("simulate", "--config", path, *workload, "--load", load)
            for name in ("tokens_per_s_per_chip", "tpot_p50_ms", "end_to_end_p90_ms"):
                error = simulated[name] / live[name] - 1
                print(
                    f"{load} clients, {name}: measured {live[name]:.1f}; the simulator is off by {error:+.0%}"
                )


if __name__ == "__main__":
    app()
