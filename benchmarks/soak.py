"""Resident memory of a router and two timed workers, against requests served. About six minutes.

    python -m benchmarks.soak [--requests 100000]

Every prompt is new, and comes through one of the four APIs. Some requests are constrained, cancelled, invalid
or refused. The router remembers prompts up to a fixed limit. A long system prompt makes it reach that limit
after about 20,000 requests, and the workers' caches are small enough to be full long before.
"""

import argparse
import asyncio
import random
from collections import Counter
from collections.abc import Iterator
from operator import sub
from typing import Any, NamedTuple

import aiohttp
import psutil
import uvloop

from benchmarks.harness import HOST, Server, cpu_s, describe_machine, fetch_json, running_timed

CLIENTS = 96
ROWS = 10
RULES = "Run your leg, and hand over the sash. " * 500  # 5,500 tokens
CONFIG = {
    "hardware": "tpu-v5e",
    "time_scale": 0.01,
    "profile": {"step": {"fixed_s": 1}},  # 10 ms, so that steps are shared
    "classes": {"rushed": {"ttft_ms": 1, "tpot_ms": 1}},
    "page_size": 64,
    "remote_prefill": "always",
    "prefill": {"kv_cache_gib": 1, "host_cache_gib": 1, "max_step_tokens": 8192},
    "decode": {"kv_cache_gib": 1, "host_cache_gib": 1},
}
WEIGHTS = {
    "whole": 50,
    "streamed": 25,
    "scored": 3,
    "constrained": 2,
    "cancelled": 5,
    "invalid": 8,
    "rushed": 7,
}


class Call(NamedTuple):
    kind: str
    path: str
    body: dict[str, Any]
    headers: dict[str, str]


def draw_call(draw: random.Random) -> Call:
    (kind,), text = draw.choices(list(WEIGHTS), list(WEIGHTS.values())), draw.randbytes(32).hex()
    question = {"role": "user", "content": text}
    limit = {"cancelled": 2000, "invalid": -1, "whole": 1}.get(kind, 3)
    bodies: dict[str, dict[str, Any]] = {
        "chat/completions": {
            "messages": [{"role": "system", "content": RULES}, question],
            "max_tokens": limit,
        },
        "completions": {"prompt": text, "max_tokens": limit},
        "messages": {"system": RULES, "messages": [question], "max_tokens": limit},
        "responses": {"instructions": RULES, "input": text, "max_output_tokens": limit},
    }
    api = "chat/completions" if kind in ("scored", "constrained") else draw.choice(list(bodies))
    body = bodies[api] | {"stream": kind in ("streamed", "cancelled")}
    if kind == "scored":
        body |= {"logprobs": True, "top_logprobs": 5, "n": 2, "logit_bias": {draw.randrange(9000): 1}}
    if kind == "constrained":
        schema = {"type": "object", "properties": {text: {"type": "integer"}}, "required": [text]}
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "leg", "schema": schema}}
    targets = {"x-ekiden-ttft-ms": str(draw.uniform(1, 4)), "x-ekiden-tpot-ms": str(draw.uniform(1, 20))}
    return Call(kind, f"/v1/{api}", body, targets if kind == "rushed" else {})


async def send(router: Server, calls: Iterator[Call], outcomes: Counter[tuple[str, int]]) -> None:
    async def client() -> None:
        for call in calls:
            async with session.post(call.path, json=call.body, headers=call.headers) as response:
                await (response.content.readany() if call.kind == "cancelled" else response.read())
            outcomes[call.kind, response.status] += 1

    async with aiohttp.ClientSession(f"http://{HOST}:{router.port}") as session:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    per_row, draw = parser.parse_args().requests // ROWS, random.Random(0)
    outcomes: Counter[tuple[str, int]] = Counter()
    print(f"{describe_machine()}; timed workers\n")
    print("| Requests | Router, MiB | Prefill, MiB | Decode, MiB | Their CPU time, ms a request |")
    print("|---|---|---|---|---|")
    with running_timed(CONFIG, ["prefill"], ["decode"]) as servers:
        for count in (0, *[per_row] * ROWS):
            began_s = list(map(cpu_s, servers))
            uvloop.run(send(servers[0], (draw_call(draw) for _ in range(count)), outcomes))
            sizes = [f"{psutil.Process(server.pid).memory_info().rss / 2**20:.1f}" for server in servers]
            used_s = map(sub, map(cpu_s, servers), began_s)
            times = " + ".join(f"{1000 * one / count:.2f}" for one in used_s) if count else ""
            print(f"| {outcomes.total():,} | {' | '.join(sizes)} | {times} |", flush=True)
        workers = fetch_json(servers[0], "/admin/cluster")["workers"]
    print(
        "\n" + ", ".join(f"{kind} {status}: {count:,}" for (kind, status), count in sorted(outcomes.items()))
    )
    held = {key: sum(worker[key] for worker in workers) for key in ("running", "waiting", "leases")}
    print(f"Left on the workers: {held}")


if __name__ == "__main__":
    main()
