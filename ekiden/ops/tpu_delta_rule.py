"""The gated delta rule on tokamax's kernel, for TPU v6 and later. Lowered for TPU, not run on one."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from tokamax.ops.tpu import CausalConv1dGatedDeltaRule, CausalConv1dGatedDeltaRuleConfig

from ekiden.core.layout import StateLayout
from ekiden.ops.batch import Batch
from ekiden.ops.bits import reinterpret, to_bits
from ekiden.ops.cuts import Progress, advance_in_parts
from ekiden.ops.delta_rule import DeltaInputs, DeltaWeights, State


@dataclass(frozen=True, slots=True)
class TpuDeltaRule:
    layout: StateLayout

    def state_shapes(self, slots: int) -> State[jax.ShapeDtypeStruct]:
        """Those that tokamax gives its kernel. On a TPU, reshaping to them would copy every slot.

        The kernel takes taps in float32 only, which holds the layout's type exactly.
        """
        layout = self.layout
        matrices = (slots, layout.value_heads, layout.key_dim, layout.value_dim)
        if layout.dtype == "bfloat16":
            matrices = (slots, layout.value_heads * layout.key_dim // 2, 2, layout.value_dim)
        return State(
            jax.ShapeDtypeStruct((slots, layout.taps, 1, layout.channels), jnp.float32),
            jax.ShapeDtypeStruct(matrices, layout.dtype),
        )

    def to_frame(self, state: State[jax.Array]) -> State[jax.Array]:
        return self._by_head(
            State(to_bits(state.taps.astype(self.layout.taps_dtype)), to_bits(state.matrices))
        )

    def from_frame(self, frame: State[jax.Array]) -> State[jax.Array]:
        taps = reinterpret(frame.taps, self.layout.taps_dtype).astype(jnp.float32)
        return self._for_kernel(State(taps, reinterpret(frame.matrices, self.layout.dtype)))

    def advance(
        self, inputs: DeltaInputs, weights: DeltaWeights[jax.Array], state: State[jax.Array], batch: Batch
    ) -> tuple[jax.Array, State[jax.Array]]:
        def advance_part(part: Batch, progress: Progress) -> Progress:
            earlier, state = progress
            out, state = self._call_kernel(inputs, weights, state, part)
            return jnp.where(jnp.arange(len(out))[:, None, None] < part.cu_q_lens[0], earlier, out), state

        out = jnp.zeros((len(inputs.qkv), self.layout.value_heads, self.layout.value_dim), inputs.qkv.dtype)
        return advance_in_parts(advance_part, batch, (out, state))

    def _call_kernel(
        self, inputs: DeltaInputs, weights: DeltaWeights[jax.Array], state: State[jax.Array], batch: Batch
    ) -> Progress:
        layout = self.layout
        # The form was chosen by the mesh's chip. tokamax would ask this process's default device.
        kernel = CausalConv1dGatedDeltaRule(
            config=CausalConv1dGatedDeltaRuleConfig(), bypass_device_check=True
        )
        new, out = kernel(
            *inputs,
            *self._by_head(state),  # tokamax undoes this, and XLA drops both
            conv_weight=weights.convolution.T[:, None],
            conv_bias=None,
            a_log=weights.a_log,
            dt_bias=weights.dt_bias,
            query_start_loc=batch.cu_q_lens,
            state_indices=batch.slots,
            distribution=jnp.stack([batch.decodes, batch.decodes, batch.spans]),
            seq_lens=batch.kv_lens,
            n_kq=layout.key_heads,
            n_v=layout.value_heads,
            d_k=layout.key_dim,
            d_v=layout.value_dim,
            kernel_size=layout.taps + 1,
        )
        return out.reshape(len(out), layout.value_heads, -1), self._for_kernel(State(*new))

    def _by_head(self, state: State[jax.Array]) -> State[jax.Array]:
        layout = self.layout
        return State(
            state.taps.reshape(-1, layout.taps, layout.channels),
            state.matrices.reshape(-1, layout.value_heads, layout.key_dim, layout.value_dim),
        )

    def _for_kernel(self, state: State[jax.Array]) -> State[jax.Array]:
        shapes = self.state_shapes(len(state.taps))
        return State(*(array.reshape(like.shape) for array, like in zip(state, shapes, strict=True)))
