"""How long a routing decision takes, and how fast the simulator runs.

python -m benchmarks.policy_speed
"""

import random
import statistics
import time
from pathlib import Path

import typer

from benchmarks.harness import describe_machine
from ekiden.config.load import load_config
from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config
from ekiden.core.messages import CacheChanges, Hello, Load
from ekiden.core.request import Sampling, token_array
from ekidenctl.load.recorder import Window
from ekidenctl.load.workload import open_workload
from ekidenctl.sim.run import Run, Scenario
from router.generation import Job, Targets
from router.policy.fleet import Fleet
from router.policy.flight import Flight
from router.policy.placement import SloPolicy

PROMPT_TOKENS, WORKERS = 100_000, 64


def decision_ms(config: Config, shared_tokens: int) -> float:
    """Every worker has a full cache with the prompt's first `shared_tokens`, and three have all of it."""
    rng, paper = random.Random(0), paper_worker(config, "decode")
    identity = paper.info.identity
    job = Job(
        token_array(rng.choices(range(1000), k=PROMPT_TOKENS)),
        500,
        Sampling(),
        frozenset(),
        "",
        Targets(2, 0.02),
    )
    flight, fleet = Flight(0, job, identity, 0), Fleet(identity.vocab_size)
    hashes = flight.hashes(PROMPT_TOKENS - 700)
    for index in range(WORKERS):
        name = str(index)
        worker = fleet.add(
            name, Hello(name, name, name, "decode" if index % 4 else "prefill", 0, paper.info, paper.costs)
        )
        known = hashes if index < 3 else hashes[: shared_tokens // identity.layout.page_size]
        copies = [bytes(bytearray(page)) for page in known]  # as if they had come over the wire
        others = [rng.randbytes(32) for _ in range(paper.info.pages)]
        worker.index.update([CacheChanges(copies + others)], CacheChanges())
        worker.load = Load(running=15, streams=15, context=15 * PROMPT_TOKENS, tpot_s=0.02, slack_s=0.2)
    policy, times_s = SloPolicy(fleet), []
    for _ in range(200):
        started_s = time.perf_counter()
        policy.route(flight, 0)
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s) * 1000


def times_real_time(config: Config, workers: int, load: int, window: Window) -> float:
    """Counting the measured part of the run, and charging it with the warm-up too."""
    counts = {"prefill": workers // 4, "decode": workers - workers // 4}
    pools = {
        role: getattr(config, role).model_copy(update={"workers": count}) for role, count in counts.items()
    }
    scenario = Scenario.aimed(
        config.model_copy(update=pools), open_workload(name="agentic"), window, None, None
    )
    run, started_s = Run(scenario, load), time.perf_counter()
    run.finish()
    return run.now / (time.perf_counter() - started_s)


def main(config: Path = Path("examples/qwen3.5-397b-v7.yaml"), model: str | None = None) -> None:
    settings = load_config(config, model=model)
    print(describe_machine())
    for shared_tokens in (0, 20_000, PROMPT_TOKENS):
        time_ms = decision_ms(settings, shared_tokens)
        print(f"A decision, with {shared_tokens:,} tokens on every worker: {time_ms:.2f} ms")
    for workers, load, window in (
        (8, 300, Window(60, 300, 60)),
        (8, 600, Window(60, 300, 60)),
        (256, 3000, Window(5, 15, 5)),
    ):
        speed = times_real_time(settings, workers, load, window)
        print(f"{workers} workers, {load} agents: {speed:.1f} times real time")


if __name__ == "__main__":
    typer.run(main)
