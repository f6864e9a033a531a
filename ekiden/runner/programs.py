"""The programs that a runner launches, lowered from shapes alone: nothing here allocates."""

from dataclasses import dataclass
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
from ekiden.models.op_sizes import op_sizes
from ekiden.models.prediction import Drawn, Predictor
from ekiden.models.sharding import RANK_AXIS
from ekiden.models.split import Split
from ekiden.models.transformer import Cache, States, Trail, Transformer, Unsettled, rules_of
from ekiden.models.weight import Weight
from ekiden.models.weights import Model, Storage, describe
from ekiden.ops.choice import Ops, choose_ops
from ekiden.ops.delta_rule import DeltaInputs, DeltaWeights
from ekiden.runner import cpu_options
from ekiden.runner.cache import STACKED, CachePrograms
from ekiden.runner.lowering import WHOLE, Lowering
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
        """(weights, cache, last tokens, each rank's packed batch) -> (logits, cache, trail)"""
        transformer = Transformer(self.split, self.ops, shape.verifies)

        def forward(
            model: Model[jax.Array], cache: Cache, last_tokens: jax.Array, words: jax.Array
        ) -> tuple[jax.Array, Cache, Trail]:
            return transformer(model, cache, *unpack_batch(words[0], shape, self.limits, last_tokens))

        arguments = self._model, self.cache.arrays, *self._of_step(shape)
        out = P(self.sampling.rank_axis), STACKED, STACKED
        return self.lowering.lower(forward, arguments, out, "cache", on_cpu=self._on_cpu(shape))

    def settle(self, shape: StepShape) -> Lowered:
        """(delta rules' weights, states, what is unsettled, each slot's kept draws, the batch) -> states"""
        transformer = Transformer(self.split, self.ops, verifies=True)

        def settle(
            rules: tuple[DeltaWeights[jax.Array], ...],
            states: States,
            unsettled: Unsettled,
            kept: jax.Array,
            words: jax.Array,
        ) -> States:
            _, batch = unpack_batch(words[0], shape, self.limits, kept)
            own = kept[lax.axis_index(RANK_AXIS) * self.limits.rank_sequences + batch.slots]
            return transformer.settle(rules, states, unsettled, batch, own)

        assert self.ops.delta_rule is not None
        layout = self.ops.delta_rule.layout
        widths = layout.channels, layout.value_heads, layout.value_heads
        inputs: list[Any] = [jax.ShapeDtypeStruct((shape.tokens, width), self.dtype) for width in widths]
        unsettled = self.lowering.spread((DeltaInputs(*inputs),) * layout.layers, STACKED)
        arguments = rules_of(self._model), self.cache.arrays.states, unsettled, *self._of_step(shape)
        return self.lowering.lower(settle, arguments, STACKED, "states", on_cpu=self._on_cpu(shape))

    def predict(self, shape: StepShape) -> Lowered:
        """(weights but the layers, the head's pool, hidden states, `HeadTurn.orders`, each slot's last
        token and kept draws, the batch) -> (guesses, pool)"""
        transformer, limits, lowering = Transformer(self.split, self.ops), self.limits, self.lowering

        def predict(
            model: Model[jax.Array],
            pool: jax.Array,
            hidden: jax.Array,
            orders: jax.Array,
            last_tokens: jax.Array,
            kept: jax.Array,
            words: jax.Array,
        ) -> tuple[jax.Array, jax.Array]:
            tokens, batch = unpack_batch(words[0], shape, limits, last_tokens)
            following, depth, lengths = orders[0, :-1], orders[0, -1], jnp.diff(batch.cu_q_lens)
            drawn = Drawn(
                jnp.clip(kept[~following], 1, lengths) if shape.verifies else lengths,
                jnp.where(following < 0, last_tokens[~following], following),
            )
            return Predictor(transformer, model, limits.head_guesses)(
                pool, hidden, tokens, batch, drawn, depth
            )

        by_slot, words = self._of_step(shape)
        hidden = lowering.spread(
            jax.ShapeDtypeStruct((shape.tokens, self.split.spec.hidden), self.dtype), STACKED
        )
        orders = lowering.array((limits.ranks, shape.sequences + 1), "int32", P(RANK_AXIS))
        arguments = (
            self._model._replace(layers=()),
            self.cache.arrays.pools[-1],
            hidden,
            orders,
            by_slot,
            by_slot,
            words,
        )
        return lowering.lower(predict, arguments, (WHOLE, STACKED), "pool", on_cpu=self._on_cpu(shape))

    @property
    def _model(self) -> Any:
        return jax.tree.map(
            lambda weight: self.lowering.spread(weight.local(self.split, self.dtype), weight.partition),
            self.weights,
        )

    def _of_step(self, shape: StepShape) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """A number for each slot, and the packed batch."""
        limits, array = self.limits, self.lowering.array
        words = (limits.ranks, batch_words(shape, self.layout.pages_for(limits.max_context)))
        return array((limits.max_sequences,)), array(words, "int32", P(RANK_AXIS))

    def _on_cpu(self, shape: StepShape) -> cpu_options.Options:
        return cpu_options.for_step(shape.tokens, self.dtype, self.ops.plain)
