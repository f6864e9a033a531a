"""The arrays of the cache on a worker's devices, and the programs that copy pages out of and into them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered

from ekiden.core.layout import CacheLayout
from ekiden.models.sharding import ALL_AXES, MESH_AXIS, RANK_AXIS, join_shares, sum_shares, total_bytes
from ekiden.models.split import Split
from ekiden.models.transformer import Cache, Pools
from ekiden.ops.choice import Ops
from ekiden.runner.lowering import WHOLE, Lowering

# A device has its own heads of all its rank's pages and slots. The devices' arrays are simply stacked.
STACKED = P(ALL_AXES)
# Frames are whole on every device, so moving one between meshes needs no program of its own.
FRAME_HEAD_AXIS = 2


@dataclass(frozen=True, slots=True)
class CachePrograms:
    """`pages` and `slots` are those of one rank."""

    lowering: Lowering
    split: Split
    layout: CacheLayout
    ops: Ops
    pages: int
    slots: int

    @property
    def arrays(self) -> Any:
        """A `Cache` of shapes, as a program's argument."""
        return self.lowering.spread(self._local, STACKED)

    @property
    def page_bytes(self) -> int:
        """On one device, as is `state_bytes`."""
        return total_bytes(self._local.pools) // self.pages

    @property
    def state_bytes(self) -> int:
        return total_bytes(self._local.states)

    def allocate(self) -> Lowered:
        """() -> cache"""
        return self.lowering.lower(lambda: jax.tree.map(jnp.zeros_like, self._local), (), STACKED)

    def read(self, pages: int) -> Lowered:
        """(pools, page ids) -> frame"""

        def read(pools: Pools, ids: jax.Array) -> jax.Array:
            if self.split.ranks == 1:
                frame = self.take(pools, ids)
            else:
                frame = self.take(pools, ids % self.pages)
                own = lax.broadcast_in_dim(self._is_own(ids), frame.shape, [0])
                frame = sum_shares(jnp.where(own, frame, 0), RANK_AXIS)
            every = join_shares(frame, FRAME_HEAD_AXIS)
            return lax.slice_in_dim(every, 0, None, self.split.kv_copies, FRAME_HEAD_AXIS)

        return self.lowering.lower(read, (self.arrays.pools, self.lowering.array((pages,))), WHOLE)

    def write(self, pages: int) -> Lowered:
        """(pools, page ids, frame) -> (pools, a scalar to wait for, since the pools are donated on)"""

        def write(pools: Pools, ids: jax.Array, frame: jax.Array) -> tuple[Pools, jax.Array]:
            first_head = lax.axis_index(MESH_AXIS) // self.split.kv_copies * self.split.local_kv_heads
            if self.split.ranks == 1:
                return self.put(pools, pages, lambda turn: (ids[turn], turn), frame, first_head), ids[0]
            own = self._is_own(ids)
            [rows] = jnp.nonzero(own, size=pages)
            places = ids[rows] % self.pages
            return self.put(
                pools, own.sum(), lambda turn: (places[turn], rows[turn]), frame, first_head
            ), ids[0]

        frame = self.lowering.array(self.layout.frame_shape(pages), self.layout.frame_dtype)
        arguments = self.arrays.pools, self.lowering.array((pages,)), frame
        return self.lowering.lower(write, arguments, (STACKED, WHOLE), "pools")

    def take(self, pools: Pools, ids: jax.Array) -> jax.Array:
        """Under `shard_map`, a frame of this device's heads."""
        at = (*[slice(None)] * self._page_axis, ids)
        rows = (pool.at[at].get(mode="promise_in_bounds") for pool in pools)  # the packer checks ids
        return jnp.stack([self.ops.attention.to_frame(row) for row in rows], axis=1)

    def put(
        self,
        pools: Pools,
        count: int | jax.Array,
        page_and_row: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
        frame: jax.Array,
        first_head: int | jax.Array = 0,
    ) -> Pools:
        """Under `shard_map`, a page a turn, straight into the pool. A scatter would copy the frame first."""
        size = (1, 1, self.split.local_kv_heads, *frame.shape[3:])

        def put_page(turn: jax.Array, pools: Pools) -> Pools:
            page, row = page_and_row(turn)

            def updated(layer: int, pool: jax.Array) -> jax.Array:
                bits = lax.dynamic_slice(frame, (row, layer, first_head, 0, 0, 0), size)[:, 0]
                return lax.dynamic_update_slice_in_dim(
                    pool, self.ops.attention.from_frame(bits), page, self._page_axis
                )

            return tuple(updated(layer, pool) for layer, pool in enumerate(pools))

        filled: Pools = lax.fori_loop(0, count, put_page, pools)
        return filled

    def _is_own(self, ids: jax.Array) -> jax.Array:
        return ids // self.pages == lax.axis_index(RANK_AXIS)

    @property
    def _page_axis(self) -> int:
        return self.ops.attention.pool_shape(0).index(0)

    @property
    def _local(self) -> Any:
        attention, rule = self.ops.attention, self.ops.delta_rule
        pool: Any = jax.ShapeDtypeStruct(attention.pool_shape(self.pages), attention.pool_dtype)
        states: Any = (rule.state_shapes(self.slots),) * rule.layout.layers if rule else ()
        return Cache((pool,) * self.layout.layers, states)
