"""The runner: device state, and launches of programs that were compiled ahead of time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled

from ekiden.core.runner import Frame, Pending, RunnerInfo
from ekiden.core.step import StepPlan, StepResult, StepShape
from ekiden.models.weights import Model
from ekiden.runner.compiler import count_compilations
from ekiden.runner.packing import PackedStep, Packer
from ekiden.runner.sampling.programs import SamplingExecutables
from ekiden.runner.sampling.sampler import Sampler


@dataclass(frozen=True, slots=True)
class Executables:
    """`Programs`, compiled for every size that the runner accepts."""

    allocate: Compiled
    forward: Mapping[StepShape, Compiled]
    sampling: SamplingExecutables
    read: Mapping[int, Compiled]  # by pages
    write: Mapping[int, Compiled]
    frame_sharding: NamedSharding


class JaxRunner:
    """Each program takes the arrays that the last one gave, which is what keeps calls in order."""

    def __init__(self, info: RunnerInfo, model: Model[jax.Array], executables: Executables) -> None:
        self._info = info
        self._model = model
        self._run = executables
        self.packer = Packer(info, sorted(executables.forward))
        self._pools = executables.allocate()
        self._sampler = Sampler(info, executables.sampling)

    @property
    def info(self) -> RunnerInfo:
        return self._info

    @property
    def compilations(self) -> int:
        return count_compilations()

    def submit(self, plan: StepPlan) -> Pending[StepResult]:
        steps = self.packer.pack(plan)
        return self._sampler.submit(plan, steps[0].rows, lambda index: self.forward(steps[index]))

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        self._sampler.constrain(masks)

    def forward(self, step: PackedStep) -> jax.Array:
        """Write the step's KV and give its logits, a row for each span."""
        logits: jax.Array
        logits, self._pools = self._run.forward[step.shape](
            self._model, self._pools, self._sampler.last_tokens, step.batch
        )
        return logits

    def warm_up(self) -> None:
        """Run every program once, so that no request pays for a first launch. No page changes."""
        for shape in self._run.forward:
            self._sampler.warm_up(self.forward(self.packer.idle(shape)))
        for size in self._run.read:
            self.write_pages([0] * size, np.asarray(self.read_pages([0] * size)))()

    def read_pages(self, pages: Sequence[int]) -> jax.Array:
        ids = self.packer.page_ids(pages)
        frame: jax.Array = self._run.read[len(ids)](self._pools, ids)
        return frame

    def write_pages(self, pages: Sequence[int], frame: Frame) -> Pending[object]:
        """A frame on the host may be read in place, so it must not change until the write is done."""
        ids, layout = self.packer.page_ids(pages), self._info.identity.layout
        array = frame if isinstance(frame, jax.Array) else np.asarray(frame)
        if array.shape != layout.frame_shape(len(ids)) or array.dtype != layout.frame_dtype:
            raise ValueError(
                f"A {array.dtype} frame of shape {array.shape} is not {len(ids)} pages of {layout}."
            )
        placed = jax.device_put(array, self._run.frame_sharding)
        self._pools, done = self._run.write[len(ids)](self._pools, ids, placed)
        wait: Pending[object] = done.block_until_ready
        return wait
