"""Timings of what a step is made of, on one device unless they say otherwise."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ekiden.config.sizes import FP8
from ekiden.core.step import Limits
from ekiden.cost.model import attention_pairs
from ekiden.ops.batch import Batch
from ekiden.ops.checks.attention import attention_trial
from ekiden.ops.checks.experts import random_matrices
from ekiden.ops.choice import Ops
from ekiden.ops.experts import Choices
from ekiden.ops.matmul import ScaledRows, matmul
from ekiden.runner import cpu_options

_ROUND_S, _ROUNDS = 0.1, 3
_CHAIN = 64  # of operations in one program, where one alone is quicker than a launch
_TRANSFER_BYTES = 16 << 20
_CPU_MEMORY_BYTES, _ACCELERATOR_MEMORY_BYTES = 1 << 29, 1 << 31  # to read: far more than any cache holds
_CPU_CONTEXT, _ACCELERATOR_CONTEXT = 1024, 16_384
_MOST_EXPERTS = 16


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """For one call, in the best of a few rounds. Calls are launched back to back, as steps are."""

    def round_s(calls: int) -> float:
        started_s = time.perf_counter()
        for _ in range(calls - 1):
            function(*arguments)
        jax.block_until_ready(function(*arguments))
        return (time.perf_counter() - started_s) / calls

    round_s(1)  # compiles
    calls = math.ceil(_ROUND_S / round_s(1))
    return min(round_s(calls) for _ in range(_ROUNDS))


@dataclass(frozen=True, slots=True)
class Bench:
    devices: list[jax.Device]  # those of one worker that this host has
    ops: Ops
    limits: Limits
    hidden: int
    quantized: bool

    @property
    def on_cpu(self) -> bool:
        return bool(self.devices[0].platform == "cpu")

    def jit(self, function: Callable[..., Any], tokens: int | None = None) -> Callable[..., Any]:
        """Compiled as a step of so many tokens is. The default is a full one."""
        options = cpu_options.for_step(
            tokens or self.limits.max_step_tokens, self.ops.sizes.dtype, self.ops.plain
        )
        return jax.jit(function, compiler_options=options if self.on_cpu else None)

    def memory_bytes_per_s(self) -> float:
        """While a lone stream reads its weights."""
        dtype = jnp.dtype(self.ops.sizes.dtype)
        size_bytes = _CPU_MEMORY_BYTES if self.on_cpu else _ACCELERATOR_MEMORY_BYTES
        row, weights = (
            jnp.ones((1, 4096), dtype),
            jnp.ones((4096, size_bytes // dtype.itemsize // 4096), dtype),
        )
        return size_bytes / seconds(self.jit(partial(matmul, dtype=dtype), 1), row, weights)

    def dense_flops(self) -> float:
        """For a full step, with weights as wide as the model's."""
        dtype, inputs, outputs = self.ops.sizes.dtype, self.hidden, 2 * self.hidden
        x = jnp.ones((self.limits.max_step_tokens, inputs), dtype)
        weights: Any = jnp.ones((inputs, outputs), dtype)
        if self.quantized:
            weights = ScaledRows(weights.T.astype(FP8), jnp.ones((outputs, 1)))
        return 2 * x.size * outputs / seconds(self.jit(partial(matmul, dtype=dtype)), x, weights)

    def attention_flops(self) -> float:
        """For a full step of one prompt, which is already under way."""
        context = min(self.limits.max_context, _CPU_CONTEXT if self.on_cpu else _ACCELERATOR_CONTEXT)
        tokens, sizes = min(context, self.limits.max_step_tokens), self.ops.sizes
        flop = 4 * sizes.heads * sizes.layout.head_dim * attention_pairs(context - tokens, tokens)
        return flop / self._attention_s((context - tokens, tokens), chain=1)

    def layer_s(self) -> float:
        """What a layer costs however little it does: that of attending for one short stream."""
        return self._attention_s((1, 1), _CHAIN)

    def expert_flops(self, memory_bytes_per_s: float) -> float:
        """With the sorting and the summing, but not the time to read the matrices, which has its own price.

        A few experts are given as many rows each as a full step would give them.
        """
        real, dtype = self.ops.sizes.experts, self.ops.sizes.dtype
        assert real is not None
        count = min(real.local, _MOST_EXPERTS)
        sizes = replace(real, total=count, local=count, per_token=min(real.per_token, count))
        rows = real.rows_an_expert(self.limits.max_step_tokens * self.limits.ranks) * count
        tokens = math.ceil(rows / sizes.per_token)
        chosen = np.random.default_rng(0).random((tokens, count)).argsort()[:, : sizes.per_token]
        shapes = (count, sizes.hidden, 2 * sizes.width), (count, sizes.width, sizes.hidden)
        matrices = jax.device_put([random_matrices(sizes, shape) for shape in shapes])
        x, choices = (
            jnp.ones((tokens, sizes.hidden), dtype),
            Choices(jnp.array(chosen), jnp.ones(chosen.shape)),
        )
        form: Any = self.ops.experts
        total_s = seconds(self.jit(replace(form, sizes=sizes)), x, choices, *matrices)
        read_s = sum(array.nbytes for array in jax.tree.leaves(matrices)) / memory_bytes_per_s
        return 6 * chosen.size * sizes.hidden * sizes.width / max(total_s - read_s, total_s / 2)

    def host_bytes_per_s(self) -> float:
        frame = np.ones(_TRANSFER_BYTES, np.uint8)
        return frame.nbytes / seconds(lambda: jax.device_put(frame, self.devices[0]).block_until_ready())

    def collective_s(self) -> float:
        """For the devices to sum one token's activations."""

        def chain(x: jax.Array) -> Any:
            return lax.fori_loop(0, _CHAIN, lambda _, x: lax.pmean(jnp.tanh(x), "all"), x)

        return self._together_s(chain, self.hidden) / _CHAIN

    def link_bytes_per_s(self) -> float:
        """While each device sends to the next."""
        ring = [(index, (index + 1) % len(self.devices)) for index in range(len(self.devices))]
        return _TRANSFER_BYTES / self._together_s(
            lambda x: lax.ppermute(x, "all", ring), _TRANSFER_BYTES // 4
        )

    def _together_s(self, local: Callable[[jax.Array], Any], numbers: int) -> float:
        mesh = Mesh(np.array(self.devices), ("all",))
        spread = jax.jit(
            jax.shard_map(local, mesh=mesh, in_specs=P("all"), out_specs=P("all"), check_vma=False)
        )
        x = jax.device_put(np.ones(len(self.devices) * numbers, np.float32), NamedSharding(mesh, P("all")))
        return seconds(lambda: spread(x).block_until_ready())

    def _attention_s(self, span: tuple[int, int], chain: int) -> float:
        sizes, attention = self.ops.sizes, self.ops.attention
        trial = attention_trial(sizes.layout, sizes.heads, sizes.dtype, [span], padding=0)

        def step(
            batch: Batch, pages: jax.Array, queries: jax.Array, keys: jax.Array, values: jax.Array
        ) -> Any:
            plan = attention.prepare(batch)
            start = queries, attention.from_frame(pages)
            return lax.fori_loop(
                0, chain, lambda _, last: attention.attend(last[0], keys, values, last[1], plan), start
            )

        arguments = jax.device_put((trial.batch, trial.pages, trial.queries, trial.keys, trial.values))
        return seconds(self.jit(step, span[1]), *arguments) / chain
