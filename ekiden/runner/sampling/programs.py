"""The programs that draw tokens, lowered from shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Lowered

from ekiden.ops.sampling import sample
from ekiden.runner.compiler import Compiler, working_bytes
from ekiden.runner.lowering import WHOLE, Lowering
from ekiden.runner.sampling.packing import DRAW_WORDS, unpack_draws


@dataclass(frozen=True, slots=True)
class SamplingExecutables:
    allocate: Compiled
    draw: Mapping[int, Compiled]  # by rows


@dataclass(frozen=True, slots=True)
class SamplingPrograms:
    """Logits are [rows, vocab] float32. `rows` and `slots` count those of all ranks."""

    lowering: Lowering
    vocab_size: int
    slots: int
    rank_axis: str | None = None  # the mesh axis that divides the rows, if not every device has them all

    def count(self, batches: Sequence[int]) -> int:
        """How many programs `compile` makes."""
        return 1 + len(batches)

    def device_bytes(self, compiler: Compiler, rows: int) -> int:
        """All that sampling needs on a device, if no step has more rows."""
        return working_bytes(compiler.compile(self.draw, rows))

    def compile(self, compiler: Compiler, batches: Sequence[int]) -> SamplingExecutables:
        return SamplingExecutables(
            compiler.compile(self.allocate), {rows: compiler.compile(self.draw, rows) for rows in batches}
        )

    def allocate(self) -> Lowered:
        """() -> the last token sampled in each slot"""
        return self.lowering.lower(lambda: jnp.zeros(self.slots, jnp.int32), (), WHOLE)

    def draw(self, rows: int) -> Lowered:
        """(logits, last tokens, packed draws) -> (tokens, last tokens)"""

        def draw(logits: jax.Array, last_tokens: jax.Array, words: jax.Array) -> tuple[jax.Array, jax.Array]:
            if self.rank_axis:
                logits = lax.all_gather(logits, self.rank_axis, tiled=True)
            slots, draws = unpack_draws(words)
            tokens = sample(logits, draws)
            return tokens, last_tokens.at[slots].set(tokens, mode="drop")

        array = self.lowering.array
        logits = array((rows, self.vocab_size), "float32", P(self.rank_axis))
        return self.lowering.lower(draw, (logits, array((self.slots,)), array((rows, DRAW_WORDS))), WHOLE)
