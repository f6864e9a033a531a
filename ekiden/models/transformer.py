"""The forward pass of Llama, Qwen2 and Qwen3, which differ only in the weights that they have."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax

from ekiden.models import layers
from ekiden.models.rope import Rotation, rotation_at
from ekiden.models.split import Split
from ekiden.models.weights import AttentionBlock, Layer, Model
from ekiden.ops.attention import Attention
from ekiden.ops.batch import Batch

Pools: TypeAlias = tuple[jax.Array, ...]
"""The KV cache: an array for each layer, in the attention form's own shape."""


@dataclass(frozen=True, slots=True)
class Transformer:
    """Runs under `shard_map`. The halves of a layer are jitted so that each is traced only once."""

    split: Split
    attention: Attention[Any]

    def __call__(
        self, model: Model[jax.Array], pools: Pools, tokens: jax.Array, batch: Batch
    ) -> tuple[jax.Array, Pools]:
        """The logits after each span's last token, [S, vocab] in float32, and the updated pools."""
        spec = self.split.spec
        rotation = rotation_at(batch.positions, spec.rope, spec.head_dim)
        plan = self.attention.prepare(batch)
        x = layers.embed(model.embedding, tokens).astype(model.norm.dtype)
        updated = []
        for layer, pool in zip(model.layers, pools, strict=True):
            heads, pool = self._attend(layer.attention, x, rotation, pool, plan)
            updated.append(pool)
            if layer is model.layers[-1]:
                # The cache is complete, so only the rows that give logits matter from here on.
                last_rows = batch.cu_q_lens[1:] - 1
                x, heads = x[last_rows], heads[last_rows]
            x = self._finish_layer(layer, x, heads)
        x = layers.rms_norm(model.norm, x, spec.norm_eps)
        return layers.unembed(model.head, x, spec.vocab_size), tuple(updated)

    @partial(jax.jit, static_argnums=0)
    def _attend(
        self, block: AttentionBlock[jax.Array], x: jax.Array, rotation: Rotation, pool: jax.Array, plan: Any
    ) -> tuple[jax.Array, jax.Array]:
        return self.attention.attend(*layers.project_heads(block, x, rotation, self.split), pool, plan)

    @partial(jax.jit, static_argnums=0)
    def _finish_layer(self, layer: Layer[jax.Array], x: jax.Array, heads: jax.Array) -> jax.Array:
        x = x + layers.merge_heads(layer.attention, heads)
        return x + layers.feed_forward(layer.feed_forward, x, self.split.spec.norm_eps)
