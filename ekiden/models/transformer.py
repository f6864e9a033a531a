"""The forward pass of every family. They differ only in the weights that they have."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from ekiden.models import layers
from ekiden.models.mixture import mix_experts
from ekiden.models.rope import Rotation, rotation_at
from ekiden.models.split import Split
from ekiden.models.weights import AttentionBlock, FeedForward, Linear, Mixture, Model, RecurrentBlock
from ekiden.ops.batch import Batch
from ekiden.ops.choice import Ops
from ekiden.ops.delta_rule import DeltaInputs, DeltaWeights, Leaf, State

Pools: TypeAlias = tuple[jax.Array, ...]
"""The pages: an array for each attention layer, in the form's own shape. A prediction head's is the last."""

States: TypeAlias = tuple[State[jax.Array], ...]
"""The slots, for each recurrent layer."""

Unsettled: TypeAlias = tuple[DeltaInputs, ...]
"""What each recurrent layer was given in a step with guesses, and has not yet taken into its slots."""


class Cache(NamedTuple):
    pools: Pools
    states: States


class Trail(NamedTuple):
    """What a step leaves for the programs that follow its draws."""

    unsettled: Unsettled = ()
    hidden: jax.Array | None = None  # [T, hidden] after the last norm, for the prediction head


def rules_of(model: Model[Leaf]) -> tuple[DeltaWeights[Leaf], ...]:
    return tuple(layer.mixer.rule for layer in model.layers if isinstance(layer.mixer, RecurrentBlock))


@dataclass(frozen=True, slots=True)
class Transformer:
    """Runs under `shard_map`, on one rank's batch. Each half of a layer is jitted, so it is traced once."""

    split: Split
    ops: Ops
    verifies: bool = False  # then every token gives logits, and slots stay as they are until `settle`

    def __call__(
        self, model: Model[jax.Array], cache: Cache, tokens: jax.Array, batch: Batch
    ) -> tuple[jax.Array, Cache, Trail]:
        """The logits after each span's last token, [S, vocab] in float32, and the updated cache."""
        spec = self.split.spec
        rotation = rotation_at(batch.positions, spec.rope, spec.head_dim)
        plan = self.ops.attention.prepare(batch)
        x = layers.embed(model.embedding, tokens).astype(self.ops.sizes.dtype)
        real_rows, last_rows = batch.cu_q_lens[-1], batch.cu_q_lens[1:] - 1
        pools: list[jax.Array] = []
        states: list[State[jax.Array]] = []
        unsettled: list[DeltaInputs] = []
        for layer in model.layers:
            if isinstance(mixer := layer.mixer, AttentionBlock):
                heads, pool = self.attend(mixer, x, rotation, cache.pools[len(pools)], plan)
                pools.append(pool)
            elif self.verifies:
                states.append(cache.states[len(states)])
                heads, inputs = self._try(mixer, x, states[-1], batch)
                unsettled.append(inputs)
            else:
                heads, state = self._recur(mixer, x, cache.states[len(states)], batch, batch.decodes_only)
                states.append(state)
            if layer is model.layers[-1] and not (self.verifies or model.mtp):
                # The cache is complete, so only the rows that give logits matter from here on.
                x, heads, real_rows = x[last_rows], heads[last_rows], batch.spans
            x = self.finish_layer((mixer.out, layer.norm, layer.feed_forward), x, heads, real_rows)
        x = layers.rms_norm(model.norm, x, spec.norm_eps)
        drawing = x[last_rows] if model.mtp and not self.verifies else x
        return (
            layers.unembed(model.head, drawing, spec.vocab_size)
            if self.verifies or batch.decodes_only
            else layers.unembed_prompts(model.head, drawing, batch.spans, spec.vocab_size),
            Cache((*pools, *cache.pools[len(pools) :]), tuple(states)),
            Trail(tuple(unsettled), x if model.mtp else None),
        )

    def settle(
        self,
        rules: tuple[DeltaWeights[jax.Array], ...],
        states: States,
        unsettled: Unsettled,
        batch: Batch,
        kept: jax.Array,
    ) -> States:
        """Take the first `kept` tokens of each span into its slot."""
        assert self.ops.delta_rule is not None
        short, rows = batch.shortened(kept)
        advance = jax.jit(self.ops.delta_rule.advance)
        return tuple(
            advance(DeltaInputs(*(part[rows] for part in inputs)), rule, state, short)[1]
            for rule, state, inputs in zip(rules, states, unsettled, strict=True)
        )

    @partial(jax.jit, static_argnums=0)
    def attend(
        self, block: AttentionBlock[jax.Array], x: jax.Array, rotation: Rotation, pool: jax.Array, plan: Any
    ) -> tuple[jax.Array, jax.Array]:
        queries, keys, values, gates = layers.project_heads(block, x, rotation, self.split)
        heads, pool = self.ops.attention.attend(queries, keys, values, pool, plan)
        return heads if gates is None else heads * jax.nn.sigmoid(gates), pool

    @partial(jax.jit, static_argnums=(0, 5))
    def _recur(
        self,
        block: RecurrentBlock[jax.Array],
        x: jax.Array,
        state: State[jax.Array],
        batch: Batch,
        decodes_only: bool,
    ) -> tuple[jax.Array, State[jax.Array]]:
        if decodes_only:  # which `jit` has hidden, by giving each field a tracer of its own
            batch = batch._replace(spans=batch.decodes)
        heads, state, _ = self._advance(block, x, state, batch)
        return heads, state

    @partial(jax.jit, static_argnums=0)
    def _try(
        self, block: RecurrentBlock[jax.Array], x: jax.Array, state: State[jax.Array], batch: Batch
    ) -> tuple[jax.Array, DeltaInputs]:
        """On a copy of the spans' slots, which is then dropped."""
        copy = State(*(array.at[batch.slots].get(mode="clip") for array in state))
        spans = jnp.arange(batch.slots.size)
        own = batch._replace(slots=jnp.where(spans < batch.spans, spans, spans.size))
        heads, _, inputs = self._advance(block, x, copy, own)
        return heads, inputs

    def _advance(
        self, block: RecurrentBlock[jax.Array], x: jax.Array, state: State[jax.Array], batch: Batch
    ) -> tuple[jax.Array, State[jax.Array], DeltaInputs]:
        assert self.ops.delta_rule is not None
        eps = self.split.spec.norm_eps
        inputs, gates = layers.project_recurrent(block, x, eps)
        heads, state = self.ops.delta_rule.advance(inputs, block.rule, state, batch)
        return layers.gated_norm(block.out_norm, heads, gates, eps), state, inputs

    @partial(jax.jit, static_argnums=0)
    def finish_layer(
        self,
        weights: tuple[Linear[jax.Array], jax.Array, FeedForward[jax.Array] | Mixture[jax.Array]],
        x: jax.Array,
        heads: jax.Array,
        real_rows: jax.Array,
    ) -> jax.Array:
        out, norm, block = weights
        x = x + layers.collect(out, heads.reshape(len(heads), -1))
        normed = layers.rms_norm(norm, x, self.split.spec.norm_eps)
        if isinstance(block, FeedForward):
            return x + layers.feed_forward(block, normed)
        assert self.ops.experts is not None
        return x + mix_experts(block, normed, real_rows, self.split, self.ops.experts)
