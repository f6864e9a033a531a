"""The CPU time that each sampling option takes in a step, launches included, with SmolLM2's vocabulary.

    python -m benchmarks.sampling_options

The logits are random, and far flatter than a model's, which is the hard case for `top_p`.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import count

import jax
import numpy as np

from benchmarks.harness import describe_machine
from ekiden.core.request import Sampling
from ekiden.core.step import Span, StepPlan, StepShape
from ekiden.models.sharding import make_mesh
from ekiden.runner.compiler import Compiler
from ekiden.runner.lowering import WHOLE, Lowering
from ekiden.runner.sampling.programs import SamplingExecutables, SamplingPrograms
from ekiden.runner.sampling.sampler import Sampler

VOCAB_SIZE = 49_152
STREAMS, ROUNDS, STEPS = (1, 16), 5, 20
OPTIONS = {
    "Greedy": Sampling(),
    "A temperature": Sampling(1),
    "A temperature and `top_p` 0.9": Sampling(1, top_p=0.9),
    "A temperature and `top_k` 50": Sampling(1, top_k=50),
    "A temperature, `top_p`, `top_k` and `min_p`": Sampling(1, top_p=0.9, top_k=50, min_p=0.01),
    "Greedy, with penalties": Sampling(presence_penalty=0.5, frequency_penalty=0.5, repetition_penalty=1.1),
    "Greedy, with 30 biases": Sampling(logit_bias=tuple((token, 1.0) for token in range(30))),
    "Greedy, with 20 `top_logprobs`": Sampling(top_logprobs=20),
}


@cache
def _compiled(streams: int) -> tuple[SamplingExecutables, jax.Array]:
    lowering = Lowering(make_mesh(jax.devices()[:1], 1))
    programs = SamplingPrograms(lowering, VOCAB_SIZE, streams)
    logits = np.random.default_rng(0).normal(0, 3, (streams, VOCAB_SIZE)).astype(np.float32)
    return (
        programs.compile(Compiler(0, lambda _: None), [StepShape(streams, streams)]),
        jax.device_put(logits, jax.NamedSharding(lowering.mesh, WHOLE)),
    )


def drawing(sampling: Sampling, streams: int) -> Callable[[], object]:
    """Each call draws one step's tokens."""
    executables, logits = _compiled(streams)
    sampler, positions = Sampler(streams, VOCAB_SIZE, executables), count()
    seeded = [replace(sampling, seed=slot) for slot in range(streams)]

    def step() -> object:
        start = next(positions)
        spans = [Span(slot, start, 1, None, (), own) for slot, own in enumerate(seeded)]
        return sampler.submit(StepPlan(spans), range(streams), lambda _: logits)()

    step()
    return step


def _step_ms(step: Callable[[], object]) -> float:
    def round_s() -> float:
        began_s = time.process_time()
        for _ in range(STEPS):
            step()
        return time.process_time() - began_s

    return 1000 * min(round_s() for _ in range(ROUNDS)) / STEPS


def main() -> None:
    print(describe_machine(), end="\n\n")
    print("| ms a step, by streams |", *(f"{streams} |" for streams in STREAMS))
    print("|---" * (1 + len(STREAMS)) + "|")
    for name, sampling in OPTIONS.items():
        print(f"| {name} |", *(f"{_step_ms(drawing(sampling, streams)):.2f} |" for streams in STREAMS))


if __name__ == "__main__":
    main()
