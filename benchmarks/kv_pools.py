"""For kv_transfer.py: pulls between real workers, driven as a router drives them."""

import asyncio
import multiprocessing
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from uuid import uuid4

import yaml

from benchmarks import bare_stream
from benchmarks.harness import HOST, free_port
from ekiden.config.schema import Config
from ekiden.core.messages import Cancel, Hello, Report, Source, Start
from ekiden.core.request import Request, Sampling, token_array
from ekiden.core.settings import RoleName
from ekiden.core.step import StepPlan, StepResult
from router.link import Link

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 1 << 20
REPEATS = {16 * MIB: 21, 1024 * MIB: 3}
LINKS: Mapping[str, Mapping[str, object]] = {
    "grpc": {"kv_transfer": "grpc"},
    "dcn": {"kv_transfer": "dcn"},
    "ici": {"kv_transfer": "ici"},
    "ici-hosts": {"kv_transfer": "ici", "devices_per_host": 1},
}
_POOL = {"kv_cache_gib": 1.1, "max_sequences": 4, "max_step_tokens": 16}
_PATIENCE_S = 300


def run_worker(roles: list[RoleName], *options: Any) -> None:
    """`ekiden worker`, but its steps compute nothing: filling a GiB of pages would take minutes."""
    from ekiden.worker import command
    from ekidenctl.parts import PARTS

    def skip(plan: StepPlan) -> Callable[[], StepResult]:
        return lambda: StepResult([[0] * plan.steps if span.sampling else [] for span in plan.spans])

    def transports(config: Config, host: Any) -> Any:
        for runner in host.runners.values():
            runner.submit = skip
        return PARTS.transports(config, host)

    command.run_worker(roles, command.Options(*options), replace(PARTS, transports=transports))


@contextmanager
def process(target: Callable[..., None], *arguments: object) -> Iterator[None]:
    child = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    child.start()
    try:
        yield
    finally:
        child.kill()
        child.join()


class Worker:
    """A router's view of one."""

    def __init__(self, port: int) -> None:
        self.link = Link(f"{HOST}:{port}", self)
        self.pulled_bytes = self.finished = self.pages_in_use = 0
        self._news = asyncio.Event()

    def on_hello(self, address: str, hello: Hello) -> bool:
        self.hello = hello
        return True

    def on_report(self, address: str, report: Report) -> None:
        self.pulled_bytes += sum(report.pulled_bytes.values())
        self.finished += sum(output.status.final for output in report.outputs)
        self.pages_in_use = report.load.pages_in_use
        self._news.set()

    def on_lost(self, address: str) -> None:
        pass

    async def until(self, condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(_PATIENCE_S):
            while not condition():
                self._news.clear()
                await self._news.wait()

    def take_peak_mib(self) -> float:
        """The process's peak resident memory since the last call."""
        folder = Path(f"/proc/{self.hello.pid}")
        line = next(line for line in (folder / "status").read_text().splitlines() if line.startswith("VmHWM"))
        (folder / "clear_refs").write_text("5")
        return int(line.split()[1]) / 1024


async def time_pull(source: Worker, receiver: Worker, size: int) -> float:
    """Bytes a second, from the command to the receiver until its report. A GiB takes three contexts."""
    info = source.hello.info
    layout = info.identity.layout
    pages, most = -(-size // layout.page_bytes), info.limits.max_context // layout.page_size - 1
    lengths = [min(most, pages - start) * layout.page_size for start in range(0, pages, most)]
    requests = [
        Request(uuid4().hex, token_array([1] * length), length + 1, Sampling(), frozenset(), os.urandom(32))
        for length in lengths
    ]
    source.finished = receiver.pulled_bytes = 0
    for request in requests:
        source.link.send(Start(request))
    await source.until(lambda: source.finished == len(requests))

    began_s = time.perf_counter()
    for request in requests:
        holder = Source(source.hello.id, source.link.address, len(request.tokens))
        receiver.link.send(Start(request, holder, held=True))
    await receiver.until(lambda: receiver.pulled_bytes == pages * layout.page_bytes)
    speed = receiver.pulled_bytes / (time.perf_counter() - began_s)
    for request in requests:
        receiver.link.send(Cancel(request.id))
    await receiver.until(lambda: not receiver.pages_in_use)
    return speed


def start_workers(stack: ExitStack, link: str) -> list[Worker]:
    path, port = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ekiden.yaml"), free_port()
    path.write_text(
        yaml.safe_dump({"model": MODEL, "hardware": "cpu", "prefill": _POOL, "decode": _POOL, **LINKS[link]})
    )
    roles, coordinator = ["prefill", "decode"], f"{HOST}:{free_port()}"
    for index, role in enumerate(roles):
        if link == "ici-hosts":
            stack.enter_context(process(run_worker, roles, path, HOST, port, coordinator, index))
        elif link != "ici":
            stack.enter_context(process(run_worker, [role], path, HOST, port + index, None, None))
    if link == "ici":
        stack.enter_context(process(run_worker, roles, path, HOST, port, None, None))
    return [Worker(port), Worker(port + 1)]


async def compare_with_bare_stream(link: str) -> None:
    """The contenders take turns, so that a busy moment on the machine costs them alike."""
    with ExitStack() as stack:
        workers = start_workers(stack, link)
        contenders: dict[str, Callable[[int], Awaitable[float]]] = {
            link: partial(time_pull, workers[0], workers[1])
        }
        for name, (serve, client) in bare_stream.KINDS.items():
            stack.enter_context(process(serve, address := f"{HOST}:{free_port()}"))
            contenders[name] = client(address)
        for worker in workers:
            stack.callback(asyncio.create_task(worker.link.run()).cancel)
        for worker in workers:
            await worker.until(partial(hasattr, worker, "hello"))

        for size, repeats in REPEATS.items():
            for worker in workers:
                worker.take_peak_mib()
            rounds = [{name: await run(size) for name, run in contenders.items()} for _ in range(repeats)]
            speeds = {name: median(one[name] for one in rounds) for name in contenders}
            share = speeds[link] / max(speeds[name] for name in bare_stream.KINDS)
            print(
                f"{size // MIB:>4} MiB, GB/s:",
                ", ".join(f"{name} {speed / 1e9:.2f}" for name, speed in speeds.items()),
                f"| {share:.0%} of the faster bare stream | peak MiB at source and receiver:",
                *(f"{worker.take_peak_mib():.0f}" for worker in workers),
                flush=True,
            )
