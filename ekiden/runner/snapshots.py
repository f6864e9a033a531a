"""The programs that copy a slot's recurrent state into ordinary pages, and back.

The order of the bits depends on neither the sharding nor the kernels. Each linear key head has a record:
its value heads' matrices in all layers, then its part of the convolution's taps. KV head h's part of the
pages holds the records of the h-th run of key heads, and then zeros. So a device's records lie in the
pages that it holds, and only devices with copies of one KV head have anything to exchange.

No number has bytes in two pages. The cache knows pages by name, and may join those of two computations
of one snapshot, which differ by rounding. Either's number will do, but not one's exponent with the
other's mantissa.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered

from ekiden.core.layout import unsigned
from ekiden.models.sharding import MESH_AXIS, RANK_AXIS
from ekiden.models.transformer import Pools, States
from ekiden.models.words import regroup
from ekiden.ops.delta_rule import DeltaRule, State
from ekiden.runner.cache import FRAME_HEAD_AXIS, STACKED, CachePrograms

_RUN_BYTES = 512  # 128 float32 numbers, which fill a TPU's lanes


@dataclass(frozen=True, slots=True)
class SnapshotPrograms:
    """Each takes an order for every rank: a slot, then its pages. A slot past the last means none."""

    cache: CachePrograms
    rule: DeltaRule

    def save(self) -> Lowered:
        """(pools, states, orders) -> pools"""
        cache, layout = self.cache, self.cache.layout
        copies, heads = cache.split.kv_copies, cache.split.local_kv_heads

        def save(pools: Pools, states: States, orders: jax.Array) -> Pools:
            slot, ids = orders[0, 0], orders[0, 1:]
            own = jax.tree.map(lambda slots: lax.dynamic_slice_in_dim(slots, slot, 1), states)
            records = self._to_records(
                jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(self.rule.to_frame, own))
            )
            if copies > 1:
                groups = [
                    list(range(first, first + copies)) for first in range(0, cache.split.tensor, copies)
                ]
                records = lax.all_gather(records, MESH_AXIS, axis_index_groups=groups, tiled=True)
            pages, layers, _, *rest = layout.frame_shape(len(ids))
            words = records.reshape(heads, -1)
            words = jnp.pad(words, [(0, 0), (0, pages * layers * math.prod(rest) - words.shape[1])])
            frame = jnp.moveaxis(words.reshape(heads, pages, layers, *rest), 0, FRAME_HEAD_AXIS)
            return cache.put(
                pools, jnp.where(slot < cache.slots, pages, 0), lambda turn: (ids[turn], turn), frame
            )

        return cache.lowering.lower(save, (*cache.arrays, self._orders), STACKED, "pools")

    def restore(self) -> Lowered:
        """(pools, states, orders) -> states"""
        cache, state = self.cache, self.rule.layout
        copies, heads = cache.split.kv_copies, cache.split.local_kv_heads

        def restore(pools: Pools, states: States, orders: jax.Array) -> States:
            slot, ids = orders[0, 0], orders[0, 1:]
            words = jnp.moveaxis(cache.take(pools, ids), FRAME_HEAD_AXIS, 0).reshape(heads, -1)
            length = state.bytes // heads // words.dtype.itemsize
            words = lax.dynamic_slice_in_dim(
                words, lax.axis_index(MESH_AXIS) % copies * length, length, axis=1
            )
            layers = self.rule.from_frame(self._from_records(words.reshape(state.key_heads, -1)))
            return tuple(
                State(
                    *(
                        slots.at[slot].set(new[layer], mode="drop")
                        for slots, new in zip(old, layers, strict=True)
                    )
                )
                for layer, old in enumerate(states)
            )

        return cache.lowering.lower(restore, (*cache.arrays, self._orders), STACKED, "states")

    @property
    def _orders(self) -> jax.ShapeDtypeStruct:
        cache = self.cache
        return cache.lowering.array(
            (cache.split.ranks, 1 + cache.layout.snapshot_pages), "int32", P(RANK_AXIS)
        )

    def _to_records(self, layers: State[jax.Array]) -> jax.Array:
        """From a frame of the state with a row for each layer, to [key heads, words]."""
        state, dtype = self.rule.layout, self.cache.layout.frame_dtype
        keys = state.key_heads * state.key_dim
        parts = jnp.split(layers.taps, [keys, 2 * keys], axis=-1)
        taps = jnp.concatenate(
            [part.reshape(*part.shape[:2], state.key_heads, -1) for part in parts], axis=-1
        )
        matrices = layers.matrices.reshape(state.layers, state.key_heads, -1)
        by_head = jnp.moveaxis(matrices, 1, 0), jnp.moveaxis(taps, 2, 0)
        return jnp.concatenate([self._regroup(bits, dtype) for bits in by_head], axis=1)

    def _from_records(self, records: jax.Array) -> State[jax.Array]:
        state = self.rule.layout
        heads, layers = state.key_heads, state.layers
        matrix_bytes, tap_bytes = jnp.dtype(state.dtype).itemsize, jnp.dtype(state.taps_dtype).itemsize
        matrix_shape = (layers, state.value_heads, state.key_dim, state.value_dim)
        edge = math.prod(matrix_shape) // heads * matrix_bytes // records.dtype.itemsize
        matrices = self._regroup(records[:, :edge], unsigned(matrix_bytes)).reshape(heads, layers, -1)
        taps = self._regroup(records[:, edge:], unsigned(tap_bytes)).reshape(heads, layers, state.taps, -1)
        parts = jnp.split(jnp.moveaxis(taps, 0, 2), [state.key_dim, 2 * state.key_dim], axis=-1)
        return State(
            jnp.concatenate([part.reshape(layers, state.taps, -1) for part in parts], axis=-1),
            jnp.moveaxis(matrices, 0, 1).reshape(matrix_shape),
        )

    def _regroup(self, by_head: jax.Array, dtype: str) -> jax.Array:
        """As [key heads, words]. Bytes move only within runs, which no page's edge cuts."""
        layout, heads = self.cache.layout, len(by_head)
        state = self.rule.layout
        matrix_bytes = state.key_dim * state.value_dim * jnp.dtype(state.dtype).itemsize
        run_bytes = math.gcd(
            _RUN_BYTES, matrix_bytes, state.bytes // heads, layout.page_bytes // layout.kv_heads
        )
        runs = by_head.reshape(heads, -1, run_bytes // by_head.dtype.itemsize)
        return regroup(runs, dtype).reshape(heads, -1)
