"""The runner: device state, and launches of programs that were compiled ahead of time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled

from ekiden.core.runner import Frame, Pending, RunnerInfo
from ekiden.core.step import StepPlan, StepResult, StepShape
from ekiden.models.sharding import RANK_AXIS
from ekiden.models.transformer import Cache, Trail, rules_of
from ekiden.models.weights import Model
from ekiden.runner.compiler import count_compilations
from ekiden.runner.head_turn import HeadTurn
from ekiden.runner.packing import Ints, PackedStep, Packer
from ekiden.runner.sampling.programs import SamplingExecutables
from ekiden.runner.sampling.sampler import Sampler


@dataclass(frozen=True, slots=True)
class Executables:
    """`Programs`, compiled for every size that the runner accepts."""

    mesh: Mesh
    allocate: Compiled
    forward: Mapping[StepShape, Compiled]
    sampling: SamplingExecutables
    read: Mapping[int, Compiled]  # by pages
    write: Mapping[int, Compiled]
    snapshots: Sequence[Compiled]  # save and restore, if the model has recurrent state
    settle: Mapping[StepShape, Compiled]  # likewise, for the shapes that verify
    predict: Mapping[StepShape, Compiled]  # if the prediction head is used


class JaxRunner:
    """Each program takes the arrays that the last one gave, which is what keeps calls in order."""

    def __init__(self, info: RunnerInfo, model: Model[jax.Array], executables: Executables) -> None:
        self._info = info
        self._model = model
        self._run = executables
        self.packer = Packer(info, sorted(executables.forward))
        self._whole = NamedSharding(executables.mesh, P())
        self._by_rank = NamedSharding(executables.mesh, P(RANK_AXIS))
        self._pools, self._states = executables.allocate()
        self._sampler = Sampler(info.limits.max_sequences, info.identity.vocab_size, executables.sampling)
        self._trail = Trail()
        self._head_due: tuple[HeadTurn, PackedStep] | None = None

    @property
    def info(self) -> RunnerInfo:
        return self._info

    @property
    def compilations(self) -> int:
        return count_compilations()

    def submit(self, plan: StepPlan) -> Pending[StepResult]:
        steps = self.packer.pack(plan)
        turn = HeadTurn(plan, steps[0].shape, self._info) if self._run.predict else None

        def forward(index: int) -> jax.Array:
            self._head_due = (turn, steps[index]) if turn else None
            return self.forward(steps[index])

        drawn = self._sampler.submit(plan, steps[0].rows, forward, partial(self._after_draws, steps[0]))
        return partial(turn.result, drawn) if turn else drawn

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        self._sampler.constrain(masks)

    def forward(self, step: PackedStep) -> jax.Array:
        """Advance the cache by the step, and give its logits: `step.rows` are those of its spans."""
        for orders in step.restores:
            _, restore = self._run.snapshots
            self._states = restore(self._pools, self._states, self._dealt(orders))
        logits: jax.Array
        logits, (self._pools, self._states), self._trail = self._run.forward[step.shape](
            self._model, Cache(self._pools, self._states), self._sampler.last_tokens, self._dealt(step.batch)
        )
        for orders in step.saves:
            save, _ = self._run.snapshots
            self._pools = save(self._pools, self._states, self._dealt(orders))
        return logits

    def first_slot(self) -> list[bytes]:
        """The state in each rank's first slot, as this host's devices hold it. For checks: it compiles."""
        shards = (shard for array in jax.tree.leaves(self._states) for shard in array.addressable_shards)
        return [np.asarray(shard.data[0]).tobytes() for shard in shards]

    def warm_up(self) -> None:
        """Run every program once, so that no request pays for a first launch. No page changes."""
        for shape in self._run.forward:
            self._sampler.warm_up(self.forward(idle := self.packer.idle(shape)))
            if self._run.predict:
                plan = StepPlan((), head_guesses=self._info.limits.head_guesses)
                self._head_due = HeadTurn(plan, shape, self._info), idle
            self._after_draws(idle)
        for size in self._run.read:
            self.write_pages([0] * size, np.asarray(self.read_pages([0] * size)))()

    def read_pages(self, pages: Sequence[int]) -> jax.Array:
        ids = self.packer.page_ids(pages)
        self._finish_writing(pages)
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
        self._finish_writing(pages)
        placed = jax.device_put(array, self._whole)
        self._pools, done = self._run.write[len(ids)](self._pools, ids, placed)
        wait: Pending[object] = done.block_until_ready
        return wait

    def _after_draws(self, step: PackedStep) -> None:
        # Recurrent state cannot be wound back, so it takes in guesses only once they are kept.
        if unsettled := self._trail.unsettled:
            rules, kept, batch = rules_of(self._model), self._sampler.kept, self._dealt(step.batch)
            self._states = self._run.settle[step.shape](rules, self._states, unsettled, kept, batch)
        self._predict()

    def _predict(self) -> None:
        if self._head_due:
            (turn, step), self._head_due, sampler = self._head_due, None, self._sampler
            turn.guesses, pool = self._run.predict[step.shape](
                self._model._replace(layers=()),
                self._pools[-1],
                self._trail.hidden,
                self._dealt(turn.orders),
                sampler.last_tokens,
                sampler.kept,
                self._dealt(step.batch),
            )
            self._pools = (*self._pools[:-1], pool)

    def _finish_writing(self, pages: Sequence[int]) -> None:
        """A plan's pages may be read or reused as soon as it is submitted, even while it waits for masks.

        The head then goes first, with a stale token for each missing draw. That can only spoil a guess.
        """
        if self._head_due and (turn := self._head_due[0]).writes_any(pages):
            turn.forgo_guesses()
            self._predict()

    def _dealt(self, rows: Ints) -> Ints | jax.Array:
        """A row to each rank's devices. Every host has all the rows, and places those of its own."""
        return (
            rows
            if len(rows) == 1
            else jax.make_array_from_callback(rows.shape, self._by_rank, lambda at: rows[at or ()])
        )
