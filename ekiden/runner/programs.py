"""The programs that a runner launches, lowered from shapes alone: nothing here allocates."""

from dataclasses import dataclass
from functools import cached_property

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered

from ekiden.core.layout import CacheLayout
from ekiden.core.settings import Kernels
from ekiden.core.step import Limits, StepShape
from ekiden.models.op_sizes import op_sizes
from ekiden.models.sharding import RANK_AXIS
from ekiden.models.split import Split
from ekiden.models.transformer import Cache, Transformer
from ekiden.models.weight import Weight
from ekiden.models.weights import Model, Storage, describe
from ekiden.ops.choice import Ops, choose_ops
from ekiden.runner import cpu_options
from ekiden.runner.cache import STACKED, CachePrograms
from ekiden.runner.lowering import Lowering
from ekiden.runner.packing import batch_words, state_slots, unpack_batch
from ekiden.runner.sampling.programs import SamplingPrograms
from ekiden.runner.snapshots import SnapshotPrograms


@dataclass(frozen=True)
class Programs:
    """With an abstract mesh, call the methods under `jax.sharding.use_abstract_mesh`."""

    split: Split
    layout: CacheLayout
    limits: Limits
    mesh: Mesh | AbstractMesh
    dtype: str
    storage: Storage
    kernels: Kernels = "auto"
    pages: int = 1  # of one rank
    decodes: bool = True  # whether any shape is meant for streams

    @property
    def platform(self) -> str:
        return self.lowering.platform

    @property
    def lowering(self) -> Lowering:
        return Lowering(self.mesh, exact=self.dtype == "float32")

    @cached_property
    def weights(self) -> Model[Weight]:
        return describe(self.split.spec, self.storage)

    @cached_property
    def ops(self) -> Ops:
        sizes = op_sizes(
            self.split, self.layout, self.dtype, self.storage.quantization, self.storage.expert_dtype
        )
        return choose_ops(self.lowering.chip.device_kind, self.kernels, sizes)

    @cached_property
    def cache(self) -> CachePrograms:
        slots = state_slots(self.limits)
        return CachePrograms(self.lowering, self.split, self.layout, self.ops, self.pages, slots)

    @cached_property
    def snapshots(self) -> SnapshotPrograms | None:
        return SnapshotPrograms(self.cache, self.ops.delta_rule) if self.ops.delta_rule else None

    @property
    def sampling(self) -> SamplingPrograms:
        rank_axis = RANK_AXIS if self.split.ranks > 1 else None
        return SamplingPrograms(
            self.lowering, self.split.spec.vocab_size, self.limits.max_sequences, rank_axis
        )

    def forward(self, shape: StepShape) -> Lowered:
        """(weights, cache, last tokens, each rank's packed batch) -> (logits, cache)"""
        transformer, lowering, limits = Transformer(self.split, self.ops), self.lowering, self.limits

        def forward(
            model: Model[jax.Array], cache: Cache, last_tokens: jax.Array, words: jax.Array
        ) -> tuple[jax.Array, Cache]:
            return transformer(model, cache, *unpack_batch(words[0], shape, limits, last_tokens))

        model = jax.tree.map(
            lambda weight: lowering.spread(weight.local(self.split, self.dtype), weight.partition),
            self.weights,
        )
        words = (limits.ranks, batch_words(shape, self.layout.pages_for(limits.max_context)))
        last_tokens = lowering.array((limits.max_sequences,))
        arguments = model, self.cache.arrays, last_tokens, lowering.array(words, "int32", P(RANK_AXIS))
        plain = not (self.ops.experts or self.ops.delta_rule)
        rows, on_cpu = P(self.sampling.rank_axis), cpu_options.for_step(shape.tokens, self.dtype, plain)
        return lowering.lower(forward, arguments, (rows, STACKED), "cache", on_cpu=on_cpu)
