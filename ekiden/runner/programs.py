"""The programs that a runner launches, lowered from shapes alone: nothing here allocates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered

from ekiden.core.layout import CacheLayout
from ekiden.core.settings import Kernels
from ekiden.core.step import Limits, StepShape
from ekiden.models.sharding import MESH_AXIS, join_shares
from ekiden.models.split import Split
from ekiden.models.transformer import Pools, Transformer
from ekiden.models.weights import Model, describe
from ekiden.ops.attention import Attention, choose_attention
from ekiden.runner import cpu_options
from ekiden.runner.lowering import WHOLE, Lowering
from ekiden.runner.packing import batch_words, unpack_batch
from ekiden.runner.sampling.programs import SamplingPrograms

# Every device has all pages of its own heads. The devices' pools are stacked along the first axis.
_POOL = P(MESH_AXIS)
# Frames are whole on every device, so moving one between meshes needs no program of its own.
_FRAME_HEAD_AXIS = 2


@dataclass(frozen=True)
class Programs:
    """With an abstract mesh, call the methods under `jax.sharding.use_abstract_mesh`."""

    split: Split
    layout: CacheLayout
    limits: Limits
    pages: int
    mesh: Mesh | AbstractMesh
    kernels: Kernels = "auto"
    decodes: bool = True  # whether any shape is meant for streams
    narrow: bool = False  # whether the weights have their bfloat16 copies

    @cached_property
    def attention(self) -> Attention[Any]:
        local = replace(self.layout, kv_heads=self.split.local_kv_heads)
        return choose_attention(self.lowering.chip.device_kind, self.kernels, local)

    @property
    def platform(self) -> str:
        return self.lowering.platform

    @property
    def lowering(self) -> Lowering:
        return Lowering(self.mesh, exact=self.layout.dtype == "float32")

    @property
    def sampling(self) -> SamplingPrograms:
        return SamplingPrograms(self.lowering, self.split.spec.vocab_size, self.limits.max_sequences)

    def allocate(self) -> Lowered:
        """() -> pools"""

        def allocate() -> Pools:
            pool = jnp.zeros(self.attention.pool_shape(self.pages), self.layout.dtype)
            return (pool,) * self.layout.layers

        return self.lowering.lower(allocate, (), _POOL)

    def forward(self, shape: StepShape) -> Lowered:
        """(weights, pools, last tokens, packed batch) -> (logits, pools)"""
        transformer = Transformer(self.split, self.attention)

        def forward(
            model: Model[jax.Array], pools: Pools, last_tokens: jax.Array, words: jax.Array
        ) -> tuple[jax.Array, Pools]:
            return transformer(model, pools, *unpack_batch(words, shape, self.limits, last_tokens))

        model = jax.tree.map(
            lambda weight: self.lowering.array(
                weight.shape(self.split), weight.dtype or self.layout.dtype, weight.partition
            ),
            describe(self.split.spec, self.narrow),
        )
        words = self.lowering.array((batch_words(shape, self.layout.pages_for(self.limits.max_context)),))
        arguments = model, self._pools, self._last_tokens, words
        on_cpu = cpu_options.for_step(shape.tokens, self.layout.dtype)
        return self.lowering.lower(forward, arguments, (WHOLE, _POOL), "pools", on_cpu=on_cpu)

    def read(self, pages: int) -> Lowered:
        """(pools, page ids) -> frame"""

        def read(pools: Pools, ids: jax.Array) -> jax.Array:
            at = (*[slice(None)] * self._page_axis, ids)
            rows = (pool.at[at].get(mode="promise_in_bounds") for pool in pools)  # the packer checks ids
            local = jnp.stack([self.attention.to_frame(row) for row in rows], axis=1).view(
                self.layout.frame_dtype
            )
            every = join_shares(local, _FRAME_HEAD_AXIS)
            return lax.slice_in_dim(every, 0, None, self.split.kv_copies, _FRAME_HEAD_AXIS)

        return self.lowering.lower(read, (self._pools, self.lowering.array((pages,))), WHOLE)

    def write(self, pages: int) -> Lowered:
        """(pools, page ids, frame) -> (pools, a scalar to wait for, since the pools are donated on)"""

        def write(pools: Pools, ids: jax.Array, frame: jax.Array) -> tuple[Pools, jax.Array]:
            heads = self.split.local_kv_heads
            first = lax.axis_index(MESH_AXIS) // self.split.kv_copies * heads

            def write_page(index: jax.Array, pools: Pools) -> Pools:
                """A page at a time goes straight into the pool. A scatter would copy the frame first."""

                def updated(layer: int, pool: jax.Array) -> jax.Array:
                    start, size = (index, layer, first, 0, 0, 0), (1, 1, heads, *frame.shape[3:])
                    page = self.attention.from_frame(
                        lax.dynamic_slice(frame, start, size)[:, 0].view(pool.dtype)
                    )
                    return lax.dynamic_update_slice_in_dim(pool, page, ids[index], self._page_axis)

                return tuple(updated(layer, pool) for layer, pool in enumerate(pools))

            return lax.fori_loop(0, pages, write_page, pools), ids[0]

        frame = self.lowering.array(self.layout.frame_shape(pages), self.layout.frame_dtype)
        return self.lowering.lower(
            write, (self._pools, self.lowering.array((pages,)), frame), (_POOL, WHOLE), "pools"
        )

    @property
    def _page_axis(self) -> int:
        return self.attention.pool_shape(0).index(0)

    @property
    def _pools(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        first, *others = self.attention.pool_shape(self.pages)
        return (
            self.lowering.array((self.split.devices * first, *others), self.layout.dtype, _POOL),
        ) * self.layout.layers

    @property
    def _last_tokens(self) -> jax.ShapeDtypeStruct:
        return self.lowering.array((self.limits.max_sequences,))
