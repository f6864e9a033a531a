"""How many chunks a router process streams, and how long it delays a first token. About two minutes.

    python -m benchmarks.router_speed

Throughput: timed workers offer 512 streams as many tokens a second as they can, up to bare FastAPI's rate.
`chunks/s` is what the client got by the wall clock, while the server has one core and all else has the rest.
`per CPU-s` divides the same chunks by the CPU time of the server processes alone. Servers take turns, and
each figure is the median of the rounds. Bare FastAPI is timed twice: repeating bytes that were made once,
which is a ceiling, and making each chunk with `json.dumps`, as a plain server does. A second router can add
something only where it has a core of its own.

Delay: 256 streams run at the pace that each of the 512 reached. One short request at a time goes to a
prefill worker whose steps take no time: through the router, and then straight to the worker over gRPC. The
router adds the difference of the medians.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import psutil
import uvloop
import yaml

from benchmarks.harness import (
    EKIDEN,
    HOST,
    Server,
    cpu_s,
    describe_machine,
    fetch_json,
    free_port,
    free_ports,
    running,
)
from ekiden.core.messages import Start
from ekiden.core.request import Request, Sampling, token_array
from ekiden.rpc.channels import open_channel
from ekiden.rpc.wire import encode_commands
from ekiden.rpc.worker_pb2_grpc import WorkerStub

CORES = sorted(os.sched_getaffinity(0))
STREAMS = 512
DECODE_WORKERS = 4
SWEEP_S = 0.05  # the client reads this often, which takes far less CPU than waking for each chunk
WARM_UP_S = 0.7
BARE_KINDS = ("fixed", "json")
PROBES = 120
PROMPT_TOKENS = 48  # about what the short request comes to
# For each API: its path, and its names for the messages and for the limit of tokens.
APIS = {
    "chat": ("/v1/chat/completions", "messages", "max_tokens"),
    "messages": ("/v1/messages", "messages", "max_tokens"),
    "responses": ("/v1/responses", "input", "max_output_tokens"),
}


class Rate(NamedTuple):
    per_s: float
    per_cpu_s: float


def request(api: str, max_tokens: int) -> tuple[str, str]:
    if api not in APIS:
        return f"/{api}", ""  # a route of the bare server
    path, messages, limit = APIS[api]
    question = {"role": "user", "content": f"{random.getrandbits(32)}: what is a relay race?"}
    return path, json.dumps({messages: [question], limit: max_tokens, "stream": True, "ignore_eos": True})


@contextmanager
def streams(servers: Sequence[Server], api: str, count: int) -> Iterator[list[socket.socket]]:
    """Every one has had its first token."""
    with ExitStack() as stack:
        sockets = []
        for server in islice(cycle(servers), count):
            path, body = request(api, 8000)
            sockets.append(stack.enter_context(socket.create_connection((HOST, server.port), timeout=60)))
            head = f"POST {path} HTTP/1.1\r\nhost: {HOST}\r\ncontent-length: {len(body)}\r\n\r\n"
            sockets[-1].sendall((head + body).encode())
        for one in sockets:
            if not (reply := one.recv(1 << 16)).startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"A stream was refused: {reply!r}")
            one.setblocking(False)
        yield sockets


def sweep(sockets: Sequence[socket.socket]) -> int:
    """How many events have come. The JSON of each ends its line."""
    events = 0
    for one in sockets:
        with suppress(BlockingIOError):
            data = one.recv(1 << 16)
            if not data or data.endswith(b"\r\n0\r\n\r\n"):
                raise RuntimeError(f"A stream ended early: {data[-300:]!r}")
            events += data.count(b"}\n")
    return events


def read_for(sockets: Sequence[socket.socket], seconds: float) -> int:
    events, end_s = 0, time.perf_counter() + seconds
    while time.perf_counter() < end_s:
        time.sleep(SWEEP_S)
        events += sweep(sockets)
    return events


def measure_rate(servers: Sequence[Server], api: str, seconds: float) -> Rate:
    with streams(servers, api, STREAMS) as sockets:
        read_for(sockets, WARM_UP_S)
        began_s, began_cpu_s = time.perf_counter(), cpu_s(*servers)
        chunks = read_for(sockets, seconds)
        return Rate(chunks / (time.perf_counter() - began_s), chunks / (cpu_s(*servers) - began_cpu_s))


def probe(ask: Callable[[], float], sockets: Sequence[socket.socket]) -> tuple[list[float], float]:
    """The percentiles of `ask`'s times in ms, and the chunks/s of the other streams meanwhile."""
    read_for(sockets, WARM_UP_S)
    times_ms, chunks, began_s = [], 0, time.perf_counter()
    for number in range(PROBES):
        time.sleep(random.uniform(0.002, 0.02))  # out of step with the workers
        times_ms.append(1000 * ask())
        chunks += sweep(sockets) if number % 5 == 4 else 0
    return statistics.quantiles(times_ms, n=100), chunks / (time.perf_counter() - began_s)


def ask_router(connection: HTTPConnection, api: str) -> float:
    path, body = request(api, 1)
    sent_s = time.perf_counter()
    connection.request("POST", path, body.encode())
    response = connection.getresponse()
    response.read1()
    first_token_s = time.perf_counter() - sent_s
    if response.status != 200:
        raise RuntimeError(f"The router answered {response.status}")
    response.read()
    return first_token_s


@contextmanager
def worker_asker(runner: asyncio.Runner, address: str) -> Iterator[Callable[[], float]]:
    async def connect() -> Any:
        call = WorkerStub(channel := open_channel(address)).Connect()
        await call.read()  # its greeting
        return channel, call

    async def ask() -> float:
        tokens = token_array(random.choices(range(1000), k=PROMPT_TOKENS))
        start = Start(Request(uuid4().hex, tokens, PROMPT_TOKENS + 1, Sampling(1.0), frozenset(), bytes(32)))
        commands = encode_commands([start])
        sent_s = time.perf_counter()
        await call.write(commands)
        while not (await call.read()).report.outputs.tokens:
            pass
        return time.perf_counter() - sent_s

    channel, call = runner.run(connect())
    yield lambda: runner.run(ask())
    runner.run(channel.close())


def isolate(server: Server) -> None:
    """Give it the first core, which `main` has kept from this process and its other children."""
    for thread in psutil.Process(server.pid).threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, CORES[:1])


class Fleet:
    """Routers, and workers that come and go on ports that the routers know."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ports = free_ports(1 + DECODE_WORKERS)
        self.prefill_address = f"{HOST}:{self._ports[0]}"

    @contextmanager
    def workers(self, role: str, step_s: float) -> Iterator[None]:
        """A role's workers share a process, so that together they take at most one core."""
        ports = self._ports[:1] if role == "prefill" else self._ports[1:]
        command = [EKIDEN, "worker", "--config", self._config(role, step_s), "--port", str(ports[0])]
        with subprocess.Popen(command + ["--role", role] * len(ports), stderr=subprocess.DEVNULL) as process:
            try:
                yield
            finally:
                process.kill()

    @contextmanager
    def router(self) -> Iterator[Server]:
        port = free_port()
        command = [EKIDEN, "router", "--config", self._config("router", 0), "--port", str(port)]
        with running(command, port, "/health") as server:
            yield server

    def settle(self, routers: Sequence[Server], workers: int) -> None:
        """Wait until each router has this many workers, all idle."""
        deadline_s = time.perf_counter() + 120
        for router in routers:
            while True:
                rows = fetch_json(router, "/admin/cluster")["workers"]
                if len(rows) == workers and not any(row["running"] or row["unanswered"] for row in rows):
                    break
                if time.perf_counter() > deadline_s:
                    raise RuntimeError(f"The workers did not settle: {rows}")
                time.sleep(0.1)

    def _config(self, name: str, step_s: float) -> str:
        prices = {"fixed_s": step_s, "stream_s": 1e-7, "token_s": 1e-9, "context_s": 0, "pair_s": 0}
        config = {
            "runner": "timed",
            "hardware": "tpu-v5e",
            "served_name": "timed",
            "remote_prefill": "always",
            "max_queue": 2 * STREAMS,
            "profile": {"step": prices},
            "worker_addresses": [f"{HOST}:{port}" for port in self._ports],
        }
        path = self._folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(config))
        return str(path)


def show_throughput(fleet: Fleet, router: Server, rounds: int, seconds: float) -> float:
    """Gives the chunks/s of one router's chat completions."""
    port, rates = free_port(), defaultdict(list)
    bare_command = [sys.executable, str(Path(__file__).with_name("bare_fastapi.py")), str(port)]
    with running(bare_command, port, "/ready") as bare, fleet.router() as second:
        isolate(bare)
        offered_per_s = measure_rate([bare], "fixed", 1).per_s
        trials = {f"bare FastAPI, {kind}": ([bare], kind) for kind in BARE_KINDS}
        trials |= {f"one router, {api}": ([router], api) for api in APIS}
        trials["two routers, chat"] = [router, second], "chat"
        with fleet.workers("decode", STREAMS / offered_per_s):
            for name, (servers, api) in list(trials.items()) * rounds:
                fleet.settle([router, second], 1 + DECODE_WORKERS)
                rates[name].append(measure_rate(servers, api, seconds))
    medians = {name: Rate(*map(statistics.median, zip(*runs, strict=True))) for name, runs in rates.items()}
    baselines = [medians[f"bare FastAPI, {kind}"] for kind in BARE_KINDS]
    titles = [f"{figure:>12}{'of fixed':>10}{'of json':>10}" for figure in ("chunks/s", "per CPU-s")]
    print(f"\n{f'{STREAMS} streams':24}", *titles)
    for name, rate in medians.items():
        columns = [
            f"{figure:12,.0f}{figure / fixed:10.0%}{figure / plain:10.0%}"
            for figure, fixed, plain in zip(rate, *baselines, strict=True)
        ]
        print(f"{name:24}", *columns)
    return medians["one router, chat"].per_s


def show_delays(fleet: Fleet, router: Server, full_chunks_per_s: float) -> None:
    print(f"\nfirst token, ms{'median':>17}{'p90':>7}{'p99':>7}{'added':>7}   other chunks/s")
    fleet.settle([router], 1)
    with (
        fleet.workers("decode", STREAMS / full_chunks_per_s),
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        for api, load in [("chat", 0), *((api, STREAMS // 2) for api in APIS)]:
            fleet.settle([router], 1 + DECODE_WORKERS)
            with streams([router], api, load) as sockets:
                with closing(HTTPConnection(HOST, router.port)) as connection:
                    routed, chunks_per_s = probe(partial(ask_router, connection, api), sockets)
                with worker_asker(runner, fleet.prefill_address) as ask:
                    direct, _ = probe(ask, sockets)
            times = "".join(
                f"{ms:7.1f}" for ms in (routed[49], routed[89], routed[98], routed[49] - direct[49])
            )
            print(f"{f'{api}, {load} streams':25}{times}{chunks_per_s:17,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.5, help="of each measurement of throughput")
    options = parser.parse_args()
    print(f"{describe_machine()}; timed workers", flush=True)
    os.sched_setaffinity(0, CORES[1:] or CORES)
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder))
        with fleet.workers("prefill", 0), fleet.router() as router:
            isolate(router)
            show_delays(fleet, router, show_throughput(fleet, router, options.rounds, options.seconds))


if __name__ == "__main__":
    main()
