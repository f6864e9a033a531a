"""Real `ekiden` commands on loopback, for tests."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

EKIDEN = str(Path(sys.executable).with_name("ekiden"))
# For a pool: quick to compile, and prompts are chunked.
FEW_SHAPES = {"max_sequences": 4, "max_step_tokens": 16}
SHORT_OF_PAGES = FEW_SHAPES | {"kv_cache_gib": 0.001, "host_cache_gib": 0.0005}


# A tiny model recomputes a page sooner than it can be pulled, and the router would choose that.
_FREE_LINKS = {"pull_latency_s": 0} | {f"{link}_bytes_per_s": 10**15 for link in ("grpc", "dcn", "ici")}
_STEPS = count(os.getpid() * 7919)  # so that runs side by side start far apart


def free_port():
    """Below the ports that the system hands out, or one of those might take it before it is used.

    The ports that routers and workers derive from it are free too.
    """
    while True:
        port = 20_000 + next(_STEPS) * 211 % 12_000
        with suppress(OSError):
            for offset in (*range(8), 100, 101, 200, 201):
                socket.create_server(("127.0.0.1", port + offset)).close()
            return port


def wait_for(condition, timeout_s=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def are_idle(workers):
    """Of the rows of `/admin/cluster`. With a command unanswered, a row may be from before the request."""
    held = ("running", "waiting", "leases", "pages_in_use", "unanswered")
    return not any(worker[key] for worker in workers for key in held)


class Deployment:
    """A config file, the processes started from it, and a client for its router."""

    def __init__(self, folder, **config):
        self.folder = Path(folder)
        self.config = {
            "port": free_port(),
            "hardware": "cpu",
            "served_name": "test",
            "profile": _FREE_LINKS,
        } | config
        self.path = self.folder / "ekiden.yaml"
        self.path.write_text(yaml.safe_dump(self.config))
        self.url = f"http://127.0.0.1:{self.config['port']}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=60)
        self.http = httpx.Client(base_url=self.url, timeout=60)
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            family = self.family(process)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
        self.client.close()
        self.http.close()
        print(self.log())

    def start(self, *command, env=None):
        """`command` is an `ekiden` subcommand, or `-m` and a module. It leads its own process group."""
        program = sys.executable if command[0] == "-m" else EKIDEN
        environment = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"} | (env or {})
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                [program, *map(str, command), "--config", self.path],
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def wait_until_ready(self, workers):
        def ready():
            failed = [process for process in self.processes if (process.poll() or 0) > 0]
            assert not failed, self.log()
            with suppress(httpx.TransportError):
                states = [worker["state"] for worker in self.workers().values()]
                return self.http.get("/ready").is_success and states.count("ready") == workers

        wait_for(ready, timeout_s=280)

    def wait_until_idle(self):
        wait_for(lambda: are_idle(self.workers().values()))

    def workers(self):
        return {worker["id"]: worker for worker in self.http.get("/admin/cluster").json()["workers"]}

    def pulled_bytes(self, transport):
        """Counts arrive by report, so it waits for the report that says that the last pull is over."""
        self.wait_until_idle()
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == "ekiden_kv_transfer_bytes_total" and sample.labels["transport"] == transport
        )

    def complete(self, prompt, max_tokens, **options):
        """Greedy unless told otherwise. The raw response: `.parse()` it, or read its `.headers`."""
        options = {"temperature": 0, "extra_body": {"ignore_eos": True}} | options
        create = self.client.completions.with_raw_response.create
        return create(model="test", prompt=prompt, max_tokens=max_tokens, **options)

    def interrupt(self, process):
        """Ctrl-C, which a terminal sends to the whole group."""
        os.killpg(process.pid, signal.SIGINT)

    def log(self):
        return (self.folder / "log").read_text() if self.processes else ""

    def listener(self, process, port):
        """The member of that process's family that listens on the port, if any does."""
        for member in self.family(process):
            with suppress(psutil.Error):
                if any(one.laddr.port == port and one.status == "LISTEN" for one in member.net_connections()):
                    return member
        return None

    @staticmethod
    def family(process):
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            return [parent, *parent.children(recursive=True)]
        return []
