"""A layer of experts, under `shard_map`.

Each rank routes its own tokens. One collective shows them to every device, which applies the experts
that it holds, and another returns the sums to their ranks.
"""

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.models.layers import multiply, spread
from ekiden.models.sharding import ALL_AXES, join_ranks, sum_shares, sum_to_ranks
from ekiden.models.split import Split
from ekiden.models.weights import Linear, Mixture
from ekiden.models.words import regroup
from ekiden.ops.bits import reinterpret, to_bits
from ekiden.ops.experts import Choices, Experts, gated


def mix_experts(
    block: Mixture[jax.Array], x: jax.Array, real_rows: jax.Array, split: Split, experts: Experts
) -> jax.Array:
    """x is [T, hidden]. Its rows from `real_rows` on are padding, and choose no expert."""
    rows, choices = x, _route(block.router, x, real_rows, split)
    if split.ranks > 1:
        rows, choices = _of_all_ranks(rows, choices)
    group = lax.axis_index(ALL_AXES) // (split.devices // split.expert_groups)
    own = choices._replace(experts=choices.experts - group * experts.sizes.local)
    partial = sum_to_ranks(experts(rows, own, block.gate_up, block.down))
    if block.shared is not None:
        shared, gate = block.shared
        partial += multiply(shared.down, gated(spread(shared.gate_up, x)), x.dtype) * jax.nn.sigmoid(
            spread(gate, x)
        )
    return sum_shares(partial)


def _route(router: Linear[jax.Array], x: jax.Array, real_rows: jax.Array, split: Split) -> Choices:
    experts = split.spec.experts
    assert experts is not None
    logits = multiply(router, x, jnp.float32)
    # Without the barriers, XLA no longer sees a top-k in what follows, and a CPU sorts every row.
    # One around the pair makes the compiler abort, when the mesh has several devices.
    best, chosen = map(lax.optimization_barrier, lax.top_k(logits, experts.per_token))
    total = jnp.exp((best if experts.normalised else logits) - best[:, :1]).sum(-1, keepdims=True)
    real = jnp.arange(len(x))[:, None] < real_rows
    return Choices(jnp.where(real, chosen, -1), jnp.exp(best - best[:, :1]) / total)


def _of_all_ranks(x: jax.Array, choices: Choices) -> tuple[jax.Array, Choices]:
    """A collective costs mostly by its number, so the choices ride as extra columns of the activations."""
    bits = to_bits(x)
    riders = regroup(jnp.concatenate([to_bits(field) for field in choices], axis=1), bits.dtype)
    bits, riders = jnp.split(join_ranks(jnp.concatenate([bits, riders], axis=1)), [x.shape[1]], axis=1)
    fields = jnp.split(regroup(riders, jnp.uint32), 2, axis=1)
    return reinterpret(bits, x.dtype), Choices(*map(reinterpret, fields, (jnp.int32, jnp.float32)))
