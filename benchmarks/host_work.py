"""The CPU time that a decode worker's Python takes for each step, with no device: 256 streams of 100k tokens.

    python -m benchmarks.host_work [--model NAME_OR_FOLDER]

The runner's programs are stand-ins that return at once, so JAX's own dispatch is left out, as is the socket.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import typer

from benchmarks.harness import describe_machine
from decode_worker.role import DecodeRole
from ekiden.config.load import load_config
from ekiden.config.paper import paper_worker
from ekiden.console import settle_garbage_collector
from ekiden.core.messages import Report, Start
from ekiden.core.request import Pace, Request, Sampling, token_array
from ekiden.core.runner import Pending, RunnerInfo
from ekiden.core.step import StepPlan, StepResult
from ekiden.rpc.wire import encode_report
from ekiden.runner.head_turn import HeadTurn
from ekiden.runner.packing import Ints, Packer
from ekiden.runner.sampling.sampler import Sampler
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.buffers import reuse_freed_frames
from ekiden.worker.switchboard import Switchboard

STEPS = 512
STEP_S = 0.007


class _Drawn(NamedTuple):
    """Stands for tokens on a device."""

    tokens: Ints

    def copy_to_host_async(self) -> None:
        pass

    def __array__(self, *_: object, **__: object) -> Ints:
        return self.tokens


def _sampler(info: RunnerInfo, rows: int, draws: Iterator[Ints]) -> Sampler:
    programs: Any = SimpleNamespace(
        allocate=lambda: (None, (None, None, [None])),
        draw_plain={rows: lambda *_: (_Drawn(next(draws)), None)},
        judge={},
        ranks=1,
    )
    return Sampler(info.limits.max_sequences, info.identity.vocab_size, programs)


def main(
    config: Path = Path("examples/qwen3.5-397b-v7.yaml"),
    model: str | None = None,
    streams: int = 256,
    context: int = 100_000,
) -> None:
    paper, role, rng = (
        paper_worker(load_config(config, model=model), "decode"),
        DecodeRole(),
        np.random.default_rng(0),
    )
    limits = replace(
        paper.info.limits, max_sequences=streams, max_step_tokens=1 << 17, max_guesses=15, head_guesses=3
    )
    info = replace(
        paper.info, limits=limits, pages=4 * streams * paper.info.identity.layout.pages_for(context)
    )
    scheduler = Scheduler(info, [role], paper.costs.step, 30)
    packer, switchboard = Packer(info, sorted(role.shapes(limits))), Switchboard(scheduler)
    reports: list[Report] = []
    line = switchboard.connect(reports.append)

    def result_of(plan: StepPlan) -> StepResult:
        draws = rng.integers(1, 100_000, (len(plan.spans), 1)).tolist()
        return StepResult(
            [draw if span.sampling else [] for span, draw in zip(plan.spans, draws, strict=True)]
        )

    for index in range(streams):
        prompt = token_array(rng.integers(1, 100_000, context + index, np.int32).tobytes())
        request = Request(
            f"0123456789ab-{index}", prompt, 2 * context, Sampling(), frozenset({0}), b"", (), Pace()
        )
        switchboard.receive(line, [Start(request)], 0)
    scheduler.tick(0)
    while (running := scheduler.plan(0)) and any(span.length > 1 for span in running.spans):
        scheduler.apply(result_of(running), 0)
    switchboard.report(0, 0, {})
    sampler = _sampler(info, streams, iter(rng.integers(1, 100_000, (STEPS, streams), np.int32)))
    logits: Any = range(streams)
    settle_garbage_collector()
    reuse_freed_frames()

    times_s = defaultdict(list)

    @contextmanager
    def timed(part: str) -> Iterator[None]:
        began_s = time.thread_time()
        yield
        times_s[part].append(time.thread_time() - began_s)

    assert running
    pending: Pending[StepResult] = partial(result_of, running)
    for now in (step * STEP_S for step in range(1, STEPS)):
        with timed("plan"):  # ahead of the step that is running, as the engine does
            scheduler.tick(now)
            plan = scheduler.plan(now)
        assert plan and len(plan.spans) == streams, "So few streams speculate, and are not planned ahead."
        with timed("pack"):
            [step] = packer.pack(plan)
        with timed("launch"):
            HeadTurn(plan, step.shape, info)
            earlier, pending = pending, sampler.submit(plan, step.rows, lambda _: logits)
        with timed("unpack"):
            result = earlier()
        with timed("apply"):
            scheduler.apply(result, now)
        with timed("report"):
            switchboard.report(now, 0, {})
            encode_report(reports.pop()).SerializeToString()

    ms = {part: 1000 * fmean(some) for part, some in times_s.items()}
    total_ms = sum(ms.values())
    print(f"Measured on {describe_machine()}")
    print(", ".join(f"{part} {part_ms:.2f}" for part, part_ms in ms.items()))
    print(f"{total_ms:.2f} ms a step; {total_ms - ms['launch'] - ms['unpack']:.2f} without launch and unpack")


if __name__ == "__main__":
    typer.run(main)
