"""The programs that draw tokens, lowered from shapes alone.

Most rows are plain, and are drawn all at once. Those with a penalty, a bias, a grammar or log-probabilities
are steered: taken out a block at a time, for one larger program. So that is compiled for one size only,
and plain rows pay nothing for it.

A span with guesses has a row for each token. Plain ones are still drawn at once, and judged afterwards.
Steered ones are drawn in turn, so that penalties count the draws before, and only while the guesses hold.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Lowered

from ekiden.core.request import MAX_TOP_LOGPROBS
from ekiden.core.step import StepShape
from ekiden.models.sharding import total_bytes
from ekiden.ops.guesses import follows_on, last_kept
from ekiden.ops.logprobs import logprobs
from ekiden.ops.sampling import sample
from ekiden.ops.steering import BIAS_ENTRIES, count_drawn, steer
from ekiden.runner import cpu_options
from ekiden.runner.compiler import Compiler, working_bytes
from ekiden.runner.lowering import WHOLE, Lowering
from ekiden.runner.sampling.packing import ROW_WORDS, pack_logprobs, unpack_rows

# A CPU takes longer over a row than over a launch. An accelerator does not.
_ACCELERATOR_BLOCK_ROWS = 16
# Each reduction is then one loop. YNNPACK and XLA's tree of partial sums would copy its terms out first.
_ON_CPU = cpu_options.PLAIN | {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}


class SamplingExecutables(NamedTuple):
    allocate: Compiled
    store_counts: Compiled
    draw_steered: Compiled
    take_block: Mapping[int, Compiled]  # by rows
    draw_plain: Mapping[int, Compiled]
    judge: Mapping[int, Compiled]
    ranks: int  # that draw apart. Each has an equal run of a block's rows.


@dataclass(frozen=True, slots=True)
class SamplingPrograms:
    """Logits are [rows, vocab] float32. `rows` and `slots` count those of all ranks."""

    lowering: Lowering
    vocab_size: int
    slots: int
    rank_axis: str | None = None  # the mesh axis that divides rows and slots, unless each device has them all

    def count(self, shapes: Sequence[StepShape]) -> int:
        """How many programs `compile` makes."""
        return 3 + 2 * len(self._rows(shapes)) + len(self._rows(shape for shape in shapes if shape.verifies))

    def device_bytes(self, compiler: Compiler, shapes: Sequence[StepShape]) -> int:
        """All that sampling needs on a device."""
        rows = self._rows(shapes)[-1]
        blocks_bytes = 4 * self.vocab_size * (rows + self._block_rows)  # all may be launched before one ends
        draws = compiler.compile(self.draw_plain, rows), compiler.compile(self.draw_steered)
        return (total_bytes(self._counts) + blocks_bytes) // self._ranks + max(map(working_bytes, draws))

    def compile(self, compiler: Compiler, shapes: Sequence[StepShape]) -> SamplingExecutables:
        batches, judged = self._rows(shapes), self._rows(shape for shape in shapes if shape.verifies)
        return SamplingExecutables(
            compiler.compile(self.allocate),
            compiler.compile(self.store_counts),
            compiler.compile(self.draw_steered),
            {rows: compiler.compile(self.take_block, rows) for rows in batches},
            {rows: compiler.compile(self.draw_plain, rows) for rows in batches},
            {rows: compiler.compile(self.judge, rows) for rows in judged},
            self._ranks,
        )

    def allocate(self) -> Lowered:
        """() -> (the last token drawn in each slot, (counts, a block of no biases, one of no masks))"""

        def allocate() -> tuple[jax.Array, list[jax.Array]]:
            shares = self._counts, self._biases, self._masks
            zeros = [jnp.zeros(one.sharding.shard_shape(one.shape), one.dtype) for one in shares]
            return jnp.zeros(self.slots, jnp.int32), zeros

        return self.lowering.lower(allocate, (), (WHOLE, P(self.rank_axis)))

    def draw_plain(self, rows: int) -> Lowered:
        """(logits, packed rows, last tokens) -> (tokens, last tokens)"""

        def draw(logits: jax.Array, words: jax.Array, last_tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
            slots, draws, *_ = unpack_rows(words)
            slots, tokens = self._of_all_ranks(slots, sample(logits, draws))
            return tokens, _put(last_tokens, slots, tokens)

        return self.lowering.lower(draw, self._draw_arguments(rows), WHOLE, on_cpu=_ON_CPU)

    def judge(self, rows: int) -> Lowered:
        """(tokens, packed rows, last tokens, kept) -> (last tokens, kept)"""

        def judge(
            tokens: jax.Array, words: jax.Array, last_tokens: jax.Array, kept: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            slots, *_, guesses = unpack_rows(words)
            slots = jnp.where(last_kept(tokens, guesses), slots, self.slots)
            return _put(last_tokens, slots, tokens), _put(kept, slots, guesses.depth + 1)

        array, by_slot = self.lowering.array, self._by_slot
        return self.lowering.lower(judge, (array((rows,)), array((rows, ROW_WORDS)), by_slot, by_slot), WHOLE)

    def take_block(self, rows: int) -> Lowered:
        """(logits, which of its own rows each rank takes) -> a block of logits"""
        arguments = self._draw_arguments(rows)[0], self._by_rank((self._block_rows,))
        return self.lowering.lower(
            lambda logits, at: logits.at[at].get(mode="clip"), arguments, P(self.rank_axis)
        )

    def draw_steered(self) -> Lowered:
        """(block, packed rows, last tokens, kept, counts, biases, masks) -> (outcomes, and those three anew)

        A row's outcome is its token, then its packed log-probabilities.
        """
        k = min(MAX_TOP_LOGPROBS, self.vocab_size)

        def draw(
            logits: jax.Array,
            words: jax.Array,
            last_tokens: jax.Array,
            kept: jax.Array,
            counts: jax.Array,
            biases: jax.Array,
            masks: jax.Array,
        ) -> tuple[jax.Array, ...]:
            slots, draws, steering, guesses = unpack_rows(words)
            slots = jnp.where(follows_on(guesses, last_tokens[slots], kept[slots]), slots, self.slots)
            own, nothing = self._own(slots), jnp.zeros((len(logits), 2 * k + 2), jnp.int32)

            def outcome() -> jax.Array:
                tokens = sample(logits, draws, steer(logits, steering, counts[own], biases, masks))
                details: jax.Array = lax.cond(
                    steering.logprobs.any(),
                    lambda: pack_logprobs(*logprobs(logits, tokens, k)),
                    lambda: nothing[:, 1:],
                )
                return jnp.column_stack([tokens, details])

            outcomes = lax.cond((slots < self.slots).any(), outcome, lambda: nothing)
            counted = count_drawn(counts, own, outcomes[:, 0])
            slots, outcomes, depth = self._of_all_ranks(slots, outcomes, guesses.depth)
            return outcomes, _put(last_tokens, slots, outcomes[:, 0]), _put(kept, slots, depth + 1), counted

        tables = self._by_slot, self._counts, self._biases, self._masks
        arguments = *self._draw_arguments(self._block_rows), *tables
        out = WHOLE, WHOLE, WHOLE, P(self.rank_axis)
        return self.lowering.lower(draw, arguments, out, "counts", on_cpu=_ON_CPU)

    def store_counts(self) -> Lowered:
        """(counts, a slot, its row) -> counts"""

        def store(counts: jax.Array, slot: jax.Array, row: jax.Array) -> jax.Array:
            return counts.at[self._own(slot)].set(row, mode="drop")

        arguments = self._counts, self.lowering.array(()), self.lowering.array((self.vocab_size,), "uint16")
        return self.lowering.lower(store, arguments, P(self.rank_axis), "counts")

    @property
    def _ranks(self) -> int:
        return int(self.lowering.mesh.shape[self.rank_axis]) if self.rank_axis else 1

    @property
    def _block_rows(self) -> int:
        rank_rows = 1 if self.lowering.platform == "cpu" else _ACCELERATOR_BLOCK_ROWS
        return min(self._ranks * rank_rows, self.slots)

    @property
    def _by_slot(self) -> jax.ShapeDtypeStruct:
        return self.lowering.array((self.slots,))

    @property
    def _counts(self) -> jax.ShapeDtypeStruct:
        return self._by_rank((self.slots, self.vocab_size), "uint16")

    @property
    def _biases(self) -> jax.ShapeDtypeStruct:
        return self._by_rank((self._block_rows, 2, BIAS_ENTRIES))

    @property
    def _masks(self) -> jax.ShapeDtypeStruct:
        return self._by_rank((self._block_rows, -(-self.vocab_size // 32)))

    def _rows(self, shapes: Iterable[StepShape]) -> list[int]:
        return sorted(
            {self._ranks * (shape.tokens if shape.verifies else shape.sequences) for shape in shapes}
        )

    def _draw_arguments(self, rows: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        logits = self._by_rank((rows, self.vocab_size), "float32")
        return logits, self._by_rank((rows, ROW_WORDS)), self._by_slot

    def _by_rank(self, shape: tuple[int, ...], dtype: str = "int32") -> jax.ShapeDtypeStruct:
        return self.lowering.array(shape, dtype, P(self.rank_axis))

    def _of_all_ranks(self, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        return lax.all_gather(arrays, self.rank_axis, tiled=True) if self.rank_axis else arrays

    def _own(self, slots: jax.Array) -> jax.Array:
        """Rows of this rank's share of the counts. Any other slot gets a row past the last."""
        if self.rank_axis:
            slots -= lax.axis_index(self.rank_axis) * (self.slots // self._ranks)
        return jnp.where(slots < 0, self.slots, slots)


def _put(by_slot: jax.Array, slots: jax.Array, values: jax.Array) -> jax.Array:
    return by_slot.at[slots].set(values, mode="drop")
