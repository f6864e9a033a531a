"""The programs that a runner launches, lowered from shapes alone: nothing here allocates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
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
from ekiden.ops.sampling import sample
from ekiden.runner import cpu_options
from ekiden.runner.packing import DRAW_WORDS, batch_words, unpack_batch, unpack_draws

_WHOLE = P()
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
        return choose_attention(self._chip.device_kind, self.kernels, local)

    @property
    def platform(self) -> str:
        return str(self._chip.platform)

    def allocate(self) -> Lowered:
        """() -> (pools, the last token sampled in each slot)"""

        def allocate() -> tuple[Pools, jax.Array]:
            pool = jnp.zeros(self.attention.pool_shape(self.pages), self.layout.dtype)
            return (pool,) * self.layout.layers, jnp.zeros(self.limits.max_sequences, jnp.int32)

        return self._lower(allocate, (), (_POOL, _WHOLE))

    def forward(self, shape: StepShape) -> Lowered:
        """(weights, pools, last tokens, packed batch) -> (logits, pools)"""
        transformer = Transformer(self.split, self.attention)

        def forward(
            model: Model[jax.Array], pools: Pools, last_tokens: jax.Array, words: jax.Array
        ) -> tuple[jax.Array, Pools]:
            return transformer(model, pools, *unpack_batch(words, shape, self.limits, last_tokens))

        model = jax.tree.map(
            lambda weight: self._array(
                weight.shape(self.split), weight.dtype or self.layout.dtype, weight.partition
            ),
            describe(self.split.spec, self.narrow),
        )
        words = self._array((batch_words(shape, self.layout.pages_for(self.limits.max_context)),))
        arguments = model, self._pools, self._last_tokens, words
        on_cpu = cpu_options.for_step(shape.tokens, self.layout.dtype)
        return self._lower(forward, arguments, (_WHOLE, _POOL), "pools", on_cpu=on_cpu)

    def sample(self, sequences: int) -> Lowered:
        """(logits, last tokens, packed draws) -> (tokens, last tokens)"""

        def choose(
            logits: jax.Array, last_tokens: jax.Array, words: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            slots, draws = unpack_draws(words)
            tokens = sample(logits, draws)
            return tokens, last_tokens.at[slots].set(tokens, mode="drop")

        logits = self._array((sequences, self.split.spec.vocab_size), "float32")
        return self._lower(choose, (logits, self._last_tokens, self._array((sequences, DRAW_WORDS))), _WHOLE)

    def read(self, pages: int) -> Lowered:
        """(pools, page ids) -> frame"""

        def read(pools: Pools, ids: jax.Array) -> jax.Array:
            at = (*[slice(None)] * self._page_axis, ids)
            rows = (pool.at[at].get(mode="promise_in_bounds") for pool in pools)  # the packer checks ids
            local = jnp.stack([self.attention.to_frame(row) for row in rows], axis=1)
            every = join_shares(local, _FRAME_HEAD_AXIS)
            return lax.slice_in_dim(every, 0, None, self.split.kv_copies, _FRAME_HEAD_AXIS)

        return self._lower(read, (self._pools, self._array((pages,))), _WHOLE)

    def write(self, pages: int) -> Lowered:
        """(pools, page ids, frame) -> (pools, a scalar to wait for, since the pools are donated on)"""

        def write(pools: Pools, ids: jax.Array, frame: jax.Array) -> tuple[Pools, jax.Array]:
            heads = self.split.local_kv_heads
            first = lax.axis_index(MESH_AXIS) // self.split.kv_copies * heads

            def write_page(index: jax.Array, pools: Pools) -> Pools:
                """A page at a time goes straight into the pool. A scatter would copy the frame first."""

                def updated(layer: int, pool: jax.Array) -> jax.Array:
                    start, size = (index, layer, first, 0, 0, 0), (1, 1, heads, *frame.shape[3:])
                    page = self.attention.from_frame(lax.dynamic_slice(frame, start, size)[:, 0])
                    return lax.dynamic_update_slice_in_dim(pool, page, ids[index], self._page_axis)

                return tuple(updated(layer, pool) for layer, pool in enumerate(pools))

            return lax.fori_loop(0, pages, write_page, pools), ids[0]

        frame = self._array(self.layout.frame_shape(pages), self.layout.dtype)
        return self._lower(write, (self._pools, self._array((pages,)), frame), (_POOL, _WHOLE), "pools")

    @property
    def _chip(self) -> Any:
        return self.mesh.abstract_mesh.abstract_device

    @property
    def _page_axis(self) -> int:
        return self.attention.pool_shape(0).index(0)

    @property
    def _pools(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        first, *others = self.attention.pool_shape(self.pages)
        return (
            self._array((self.split.devices * first, *others), self.layout.dtype, _POOL),
        ) * self.layout.layers

    @property
    def _last_tokens(self) -> jax.ShapeDtypeStruct:
        return self._array((self.limits.max_sequences,))

    def _array(
        self, shape: tuple[int, ...], dtype: str = "int32", partition: P = _WHOLE
    ) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, partition))

    def _lower(
        self,
        local: Callable[..., Any],
        arguments: tuple[Any, ...],
        out: Any,
        *donated: str,
        on_cpu: cpu_options.Options = cpu_options.PLAIN,
    ) -> Lowered:
        """`local` is what one device does with its shares of the arguments."""
        partitions = jax.tree.map(lambda argument: argument.sharding.spec, arguments)
        spread = jax.shard_map(local, mesh=self.mesh, in_specs=partitions, out_specs=out, check_vma=False)
        shardings = jax.tree.map(lambda partition: NamedSharding(self.mesh, partition), out)
        # Accelerators round float32 products to fewer bits unless they are told not to.
        with jax.default_matmul_precision("highest" if self.layout.dtype == "float32" else "default"):
            options = on_cpu if self.platform == "cpu" else None
            jitted = jax.jit(
                spread, out_shardings=shardings, donate_argnames=donated, compiler_options=options
            )
            lowered: Lowered = jitted.trace(*arguments).lower(lowering_platforms=(self.platform,))
        return lowered
