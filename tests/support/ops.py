"""For the tests of ops."""

from importlib import import_module

import jax
import jax.numpy as jnp

from ekiden.ops.bits import reinterpret, to_bits
from ekiden.ops.checks.compare import difference
from ekiden.runner.cpu_options import for_step

FP8 = "float8_e4m3fn"


def assert_agree(found, wanted, tolerance):
    assert difference(found, wanted, tolerance)[1] is None


def temporary_bytes(function, *arguments, donate=0):
    """When compiled as a runner's step is."""
    options = for_step(2, "float32", plain=False)
    compiled = jax.jit(function, donate_argnums=donate, compiler_options=options).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def tokamax_internals(module):
    return import_module(f"tokamax._src.ops.{module}")


def lower_for(mesh, function, *arguments):
    """The text of the program for one device of a TPU."""
    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.PartitionSpec()
        local = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        return jax.jit(local).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def stand_in_for_kernels(monkeypatch):
    """Put tokamax's reference forms in the kernels' places."""
    for module, name, stand_in in [
        ("tpu_attention", "BatchedRpa", _attention),
        ("tpu_delta_rule", "CausalConv1dGatedDeltaRule", _delta_rule),
        ("tpu_experts", "V2RaggedDot", tokamax_internals("ragged_dot.base").RaggedDot),
    ]:
        monkeypatch.setattr(import_module(f"ekiden.ops.{module}"), name, stand_in)


def _attention(*config, **options):
    """The kernel touches only its spans' tokens. The reference form reads and rewrites whole pages."""
    reference = tokamax_internals("batched_rpa.base").BatchedRpa(*config, **options)

    def call(queries, keys, values, pool, **batch):
        finite = jnp.where(jnp.abs(pool.astype(jnp.float32)) < 1e3, pool, 384)
        out, new = reference(queries, keys, values, finite, **batch)
        bits = jnp.where(to_bits(new) == to_bits(finite), to_bits(pool), to_bits(new))
        return out, reinterpret(bits, pool.dtype)

    return call


def _delta_rule(config, **options):
    """The kernel takes a first span that starts at any row. The reference form needs it at row 0."""
    reference = tokamax_internals("causal_conv1d_gated_delta_rule.base").CausalConv1dGatedDeltaRule(**options)

    def call(qkv, b, a, taps, matrices, query_start_loc, **others):
        first = query_start_loc[0]
        inputs = (jnp.roll(rows, -first, axis=0) for rows in (qkv, b, a))
        state, out = reference(*inputs, taps, matrices, query_start_loc=query_start_loc - first, **others)
        return state, jnp.roll(out, first, axis=0)

    return call
