"""Qwen3.5's multi-token-prediction head: one more attention layer, which looks a token further ahead.

At position i it reads the model's final, normed hidden state there and the embedding of token i + 1,
and predicts token i + 2. For each further guess it reads its own output and its own last guess.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.models import layers
from ekiden.models.rope import rotation_at
from ekiden.models.sharding import RANK_AXIS
from ekiden.models.transformer import Transformer
from ekiden.models.weights import AttentionBlock, Model
from ekiden.ops.batch import Batch


class Drawn(NamedTuple):
    """How each of a step's spans has turned out."""

    kept: jax.Array  # [S], how many of its tokens count
    token: jax.Array  # [S], the one that follows them


class _Halfway(NamedTuple):
    """The layer after its attention, which is all that the cache needs of it."""

    x: jax.Array
    heads: jax.Array
    pool: jax.Array


@dataclass(frozen=True, slots=True)
class Predictor:
    """Runs under `shard_map`, on one rank's batch. Of the model's layers it uses none."""

    transformer: Transformer
    model: Model[jax.Array]
    most_guesses: int

    def __call__(
        self,
        pool: jax.Array,
        hidden: jax.Array,
        tokens: jax.Array,
        batch: Batch,
        drawn: Drawn,
        depth: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Fill the pool for a step, then guess `depth` tokens. Gives [most_guesses, all ranks' spans] too.

        What rejected and guessed tokens leave in the pool lies past the sequence's end, and is overwritten.
        """
        last_rows, owners = batch.cu_q_lens[:-1] + drawn.kept - 1, batch.owners()
        is_last = jnp.arange(len(tokens)) == last_rows[owners]
        following = jnp.where(is_last, drawn.token[owners], jnp.roll(tokens, -1))
        x, heads, pool = self._attend(pool, hidden, following, batch)
        lengths, spans = batch.positions[last_rows] + 1, len(last_rows)

        def guess(index: jax.Array, carried: tuple[jax.Array, _Halfway]) -> tuple[jax.Array, _Halfway]:
            guesses, (x, heads, pool) = carried
            hidden = self._finish(x, heads, batch.spans)
            every = layers.likeliest(self.model.head, hidden, self.transformer.split.spec.vocab_size)
            own = lax.dynamic_slice_in_dim(every, lax.axis_index(RANK_AXIS) * spans, spans)
            # Nothing follows the last guess, and a batch with no spans neither reads nor writes pages.
            streams = batch.streams(lengths + index, jnp.where(index + 1 < depth, batch.spans, 0))
            return guesses.at[index].set(every), self._attend(pool, hidden, own, streams)

        guesses = jnp.zeros((self.most_guesses, self.transformer.split.ranks * spans), jnp.int32)
        if self.most_guesses:
            start = guesses, _Halfway(x[last_rows], heads[last_rows], pool)
            guesses, (*_, pool) = lax.fori_loop(0, depth, guess, start)
        return guesses, pool

    def _attend(self, pool: jax.Array, hidden: jax.Array, tokens: jax.Array, batch: Batch) -> _Halfway:
        transformer, spec, mtp = self.transformer, self.transformer.split.spec, self.model.mtp
        assert mtp is not None
        assert isinstance(mtp.layer.mixer, AttentionBlock)
        embedded = layers.embed(self.model.embedding, tokens).astype(hidden.dtype)
        both = [
            layers.rms_norm(mtp.embedding_norm, embedded, spec.norm_eps),
            layers.rms_norm(mtp.hidden_norm, hidden, spec.norm_eps),
        ]
        x = layers.multiply(mtp.join, jnp.concatenate(both, axis=1), hidden.dtype)
        rotation = rotation_at(batch.positions, spec.rope, spec.head_dim)
        plan = transformer.ops.attention.prepare(batch)
        return _Halfway(x, *transformer.attend(mtp.layer.mixer, x, rotation, pool, plan))

    def _finish(self, x: jax.Array, heads: jax.Array, real_rows: jax.Array) -> jax.Array:
        mtp = self.model.mtp
        assert mtp is not None
        mixer, norm, feed_forward = mtp.layer
        x = self.transformer.finish_layer((mixer.out, norm, feed_forward), x, heads, real_rows)
        return layers.rms_norm(mtp.norm, x, self.transformer.split.spec.norm_eps)
