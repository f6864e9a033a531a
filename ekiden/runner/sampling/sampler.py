"""The sampling half of a runner."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from ekiden.core.runner import Pending, RunnerInfo
from ekiden.core.step import StepPlan, StepResult
from ekiden.runner.sampling.packing import pack_draws
from ekiden.runner.sampling.programs import SamplingExecutables


class Sampler:
    def __init__(self, info: RunnerInfo, executables: SamplingExecutables) -> None:
        self._info = info
        self._run = executables
        self.last_tokens: jax.Array = executables.allocate()  # [slots], whole on every device

    def submit(
        self, plan: StepPlan, rows: Sequence[int], forward: Callable[[int], jax.Array]
    ) -> Pending[StepResult]:
        """`forward(step)` launches one of the plan's steps and gives its logits, with span i in `rows[i]`.

        It is called once for each step before this returns, or never if the plan is refused.
        """
        outputs = []
        for step in range(plan.steps):
            logits = forward(step)
            outputs.append(self._draw(logits, pack_draws(self._info, plan.spans, rows, len(logits), step)))
        samples = [span.sampling is not None for span in plan.spans]

        def result() -> StepResult:
            drawn = np.stack([np.asarray(tokens) for tokens in outputs], axis=1).tolist()
            return StepResult(
                [drawn[row] if sampled else () for row, sampled in zip(rows, samples, strict=True)]
            )

        return result

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        raise NotImplementedError

    def warm_up(self, logits: jax.Array) -> None:
        """Run every program that takes logits of this size, and wait for them."""
        self._draw(logits, pack_draws(self._info, [], [], len(logits), 0)).block_until_ready()

    def _draw(self, logits: jax.Array, words: object) -> jax.Array:
        tokens: jax.Array
        tokens, self.last_tokens = self._run.draw[len(logits)](logits, self.last_tokens, words)
        tokens.copy_to_host_async()
        return tokens
