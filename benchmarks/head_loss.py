"""What running streams see when the controller or Ray's head is killed.

A head, a node with two timed workers, the controller and a router are separate processes on loopback.

    python -m benchmarks.head_loss
"""

import argparse
import json
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from benchmarks.harness import EKIDEN, HOST, Server, describe_machine, free_port, time_stream

# As `ray.cluster_utils` starts a node. `ray start` joins no cluster that is kept on loopback.
NODE = """
import json, pathlib, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = json.loads(sys.argv[1])
any_ports = dict(min_worker_port=0, max_worker_port=0, node_manager_port=0, dashboard_agent_listen_port=None)
small = dict(num_cpus=0, object_store_memory=80 << 20, include_dashboard=False)
node = Node(RayParams(**options, **any_ports, **small), head="gcs_address" not in options)
pathlib.Path(sys.argv[2]).touch()
signal.pause()
"""
CASES = {
    "controller": "The controller is killed, and started again",
    "stored": "The head is killed, and started again from its storage",
    "blank": "The head is killed, and started again with no storage",
    "gone": "The head is killed, and stays away",
}
STEP_S = 0.02
STREAMS = 4


class Site:
    def __init__(self, stack: ExitStack, *, stored: bool, reconnect_s: int) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self._head_port, self.port, first = free_port(), free_port(), free_port()
        self._environment = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_worker_niceness": "0",
            "RAY_gcs_rpc_server_reconnect_timeout_s": str(reconnect_s),
        }
        storage = {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(self._folder / "gcs")}
        self._storage = storage if stored else {}
        config = {
            "runner": "timed",
            "served_name": "timed",
            "profile": {"step": {"fixed_s": STEP_S, "stream_s": 0, "context_s": 0}},
            "prefill": {"workers": 0},
            "decode": {"workers": 2},
            "port": self.port,
            "routers": 0,
            "ray_address": f"{HOST}:{self._head_port}",
            "chip_resource": "chips",
            "worker_port": first,
            "worker_addresses": [f"{HOST}:{port}" for port in range(first, first + 8)],
            "restart_wait_s": 5,
        }
        (self._folder / "ekiden.yaml").write_text(yaml.safe_dump(config))

    def start_head(self) -> psutil.Popen:
        options = {"gcs_server_port": self._head_port, "temp_dir": str(self._folder / "ray")}
        return self._start_node(options, self._storage)

    def start_node(self) -> psutil.Popen:
        return self._start_node({"gcs_address": f"{HOST}:{self._head_port}", "resources": {"chips": 2}}, {})

    def start_ekiden(self, command: str) -> psutil.Popen:
        return self._start([EKIDEN, command, "--config", self._folder / "ekiden.yaml"], {})

    def worker_pids(self) -> set[int]:
        with suppress(httpx.TransportError):
            workers = httpx.get(f"http://{HOST}:{self.port}/admin/cluster").json()["workers"]
            return {worker["pid"] for worker in workers}
        return set()

    def _start_node(self, options: dict[str, Any], environment: dict[str, str]) -> psutil.Popen:
        started = self._folder / "started"
        process = self._start([sys.executable, "-c", NODE, json.dumps(options), started], environment)
        wait_s(started.exists)
        started.unlink()
        return process

    def _start(self, command: list[str | Path], environment: dict[str, str]) -> psutil.Popen:
        with (self._folder / "log").open("a") as log:
            process = psutil.Popen(command, env=self._environment | environment, stdout=log, stderr=log)
        self._stack.callback(kill, process)
        return process


def kill(process: psutil.Popen) -> None:
    """With all its children, as when its host goes."""
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def wait_s(condition: Callable[[], object], limit_s: float = 180) -> float:
    started_s = time.perf_counter()
    while not condition():
        if time.perf_counter() - started_s > limit_s:
            raise TimeoutError(f"Nothing happened within {limit_s} s")
        time.sleep(0.1)
    return time.perf_counter() - started_s


@contextmanager
def streams(port: int) -> Iterator[None]:
    """Clients that ask again as soon as a reply ends, or stop when one fails."""
    gaps_s, failures, done = [0.0], [], False

    def client() -> None:
        while not done:
            try:
                chunks = time_stream(Server(port, 0, 0), "timed", [100] * 50, 250).chunks
            except RuntimeError as error:
                failures.append(error)
                return
            gaps_s.append(max(after[0] - before[0] for before, after in pairwise(chunks)))

    with ThreadPoolExecutor(STREAMS) as threads:
        clients = [threads.submit(client) for _ in range(STREAMS)]
        try:
            yield
        finally:
            done = True
    for each in clients:
        each.result()
    print(
        f"  {len(gaps_s) - 1} replies whole, {len(failures)} failed; longest gap {max(gaps_s) * 1000:.0f} ms"
    )


def measure(case: str, outage_s: float, reconnect_s: int) -> None:
    print(CASES[case])
    with ExitStack() as stack:
        site = Site(stack, stored=case == "stored", reconnect_s=reconnect_s)
        head = site.start_head()
        site.start_node()
        controller = site.start_ekiden("serve")
        site.start_ekiden("router")
        wait_s(lambda: len(site.worker_pids()) == 2)
        pids = site.worker_pids()
        with streams(site.port):
            time.sleep(2)
            kill(controller)
            if case != "controller":
                kill(head)
            if case != "gone":
                time.sleep(outage_s)
                print(f"  after {outage_s:g} s, {len(site.worker_pids() & pids)} of 2 workers serve")
                if case != "controller":
                    site.start_head()
            if case == "gone":
                lasted_s = wait_s(lambda: not site.worker_pids(), 3 * reconnect_s)
                print(f"  the workers end after {lasted_s:.0f} s")
                return
            if case == "blank":
                time.sleep(2 * reconnect_s)
                print(f"  {2 * reconnect_s} s after the restart, {len(site.worker_pids() & pids)} of 2 serve")
                return
            site.start_ekiden("serve")
            time.sleep(outage_s)
            print(f"  {outage_s:g} s after the restart, {len(site.worker_pids() & pids)} of 2 are the same")
        psutil.Process(min(pids)).kill()
        replaced_s = wait_s(lambda: site.worker_pids() - pids)
        print(f"  a worker that is then killed is back in {replaced_s:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--outage-s", type=float, default=20)
    parser.add_argument("--reconnect-s", type=int, default=60, help="how long Ray's nodes wait for a head")
    options = parser.parse_args()
    print(f"Measured on {describe_machine()}. Steps take {STEP_S * 1000:g} ms.")
    for case in options.case or CASES:
        measure(case, options.outage_s, options.reconnect_s)


if __name__ == "__main__":
    main()
