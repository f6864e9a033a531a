"""What benchmarks share: start a server on loopback, wait until it is ready, and time its streams."""

import json
import os
import platform
import random
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import yaml

HOST = "127.0.0.1"
EKIDEN = str(Path(sysconfig.get_path("scripts"), "ekiden"))
_PATIENCE_S = 600


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    ready_s: float  # from its launch


@dataclass(frozen=True)
class Stream:
    """One reply. Times are readings of `time.perf_counter`."""

    sent_s: float
    chunks: list[tuple[float, str]]  # when each piece of text came
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @property
    def first_token_s(self) -> float:
        return self.chunks[0][0]

    @property
    def last_token_s(self) -> float:
        return self.chunks[-1][0]


def describe_machine() -> str:
    cpu = platform.machine()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{cpu}, {cores()} cores; Python {platform.python_version()}, JAX {version('jax')}"


def cores() -> int:
    """How many CPUs this process may use. Servers inherit the set, so `taskset` pins them all alike."""
    return len(os.sched_getaffinity(0))


def cpu_s(*servers: Server) -> float:
    """All that they have used. /proc counts in 10 ms, so this reads the clock that Linux gives a pid."""
    return sum(time.clock_gettime(~server.pid << 3 | 2) for server in servers)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def free_ports(count: int) -> range:
    """A run of them, below those that the system hands out, so that no connection takes one meanwhile."""
    while True:
        ports = range(first := random.randrange(20_000, 30_000), first + count)
        with suppress(OSError):
            for port in ports:
                socket.create_server((HOST, port)).close()
            return ports


@contextmanager
def running(command: Sequence[str | Path], port: int, ready_path: str) -> Iterator[Server]:
    """Run a server from when `ready_path` answers 200. Its output is shown only if something fails."""
    with tempfile.NamedTemporaryFile() as log:
        launched_s = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            while not _answers(port, ready_path):
                if process.poll() is not None or time.perf_counter() - launched_s > _PATIENCE_S:
                    raise RuntimeError(f"{command[0]} did not become ready")
                time.sleep(0.1)
            yield Server(port, process.pid, time.perf_counter() - launched_s)
        except Exception:
            print(Path(log.name).read_text(errors="replace")[-4000:], file=sys.stderr)
            raise
        finally:
            _stop(process)


@contextmanager
def running_ekiden(config: Mapping[str, object]) -> Iterator[Server]:
    port = free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump({**config, "host": HOST, "port": port}, file)
        with running([EKIDEN, "serve", "--config", file.name], port, "/ready") as server:
            yield server


@contextmanager
def running_timed(config: Mapping[str, object], *groups: Sequence[str]) -> Iterator[list[Server]]:
    """With no Ray: a router, and then a process of timed workers for each group of roles."""
    port, *ports = free_ports(1 + sum(map(len, groups)))
    keys = {"runner": "timed", "port": port, "worker_addresses": [f"{HOST}:{one}" for one in ports]}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file, ExitStack() as stack:
        yaml.safe_dump({**config, **keys}, file)
        workers = []
        for roles in groups:
            command = [EKIDEN, "worker", "--config", file.name, "--port", str(ports[0])]
            process = subprocess.Popen([*command, *(f"--role={r}" for r in roles)], stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            workers.append((ports[0], process.pid))
            ports = ports[len(roles) :]
        router = stack.enter_context(running([EKIDEN, "router", "--config", file.name], port, "/ready"))
        while len(fetch_json(router, "/admin/cluster")["workers"]) < sum(map(len, groups)):
            if any(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE for _, pid in workers):
                raise RuntimeError("A worker did not start")
            time.sleep(0.1)
        yield [router, *(Server(*worker, router.ready_s) for worker in workers)]


def fetch_json(server: Server, path: str) -> Any:
    with closing(HTTPConnection(HOST, server.port, timeout=_PATIENCE_S)) as connection:
        connection.request("GET", path)
        return json.load(connection.getresponse())


def _answers(port: int, path: str) -> bool:
    with suppress(OSError), closing(HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Wait for its children too, so that none takes CPU from the next measurement."""
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        family = [parent, *parent.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, timeout=30)[1]:
            survivor.kill()
        process.wait()


def time_stream(server: Server, model: str, prompt: Sequence[int], max_tokens: int) -> Stream:
    """Stream exactly `max_tokens` greedy tokens from /v1/completions."""
    request = {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    chunks, usage = [], None
    with closing(HTTPConnection(HOST, server.port, timeout=_PATIENCE_S)) as connection:
        sent_s = time.perf_counter()
        connection.request(
            "POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"The server answered {response.status}: {response.read().decode()}")
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RuntimeError(f"The stream failed: {event['error']}")
            usage = event.get("usage") or usage
            chunks += [(time.perf_counter(), choice["text"]) for choice in event["choices"] if choice["text"]]
    if not usage or usage["completion_tokens"] != max_tokens:
        raise RuntimeError(f"Asked for {max_tokens} tokens, but the usage is {usage}")
    cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return Stream(sent_s, chunks, usage["prompt_tokens"], cached_tokens, max_tokens)


def time_streams(
    server: Server, model: str, prompts: Sequence[Sequence[int]], max_tokens: int
) -> list[Stream]:
    """Send all the prompts at once."""
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: time_stream(server, model, prompt, max_tokens), prompts))
