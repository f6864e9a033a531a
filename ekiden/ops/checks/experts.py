"""A trial of experts: crowded, lonely and idle ones, choices for other devices, and a padding row of NaN."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ekiden.ops.checks.trial import Jit, Outcome, silu
from ekiden.ops.experts import Choices, Experts, ExpertSizes
from ekiden.ops.matmul import Scaled

_Matrices: TypeAlias = NDArray[Any] | Scaled[NDArray[Any]]
_SHARES = (0.3, 0.05, 0, 0.004, 0.002, 0.1)  # of all choices, for each of the trial's experts


@dataclass(frozen=True, slots=True)
class ExpertsTrial:
    x: NDArray[Any]
    experts: NDArray[Any]
    weights: NDArray[Any]
    gate_up: _Matrices
    down: _Matrices

    def run(self, form: Experts, jit: Jit = jax.jit) -> Outcome:
        choices = Choices._make((self.experts, self.weights))
        return Outcome({"output": np.asarray(jit(form)(self.x, choices, self.gate_up, self.down))}, {})

    def plain(self) -> Outcome:
        out = np.zeros(self.x.shape)
        for expert in range(len(jax.tree.leaves(self.down)[0])):
            tokens, ranks = np.nonzero(self.experts == expert)
            gate, up = np.split(self.x[tokens].astype(float) @ _widen(self.gate_up, expert), 2, axis=1)
            out[tokens] += self.weights[tokens, ranks, None] * (silu(gate) * up @ _widen(self.down, expert))
        return Outcome({"output": out}, {})


def experts_trial(sizes: ExpertSizes, dtype: str, tokens: int) -> ExpertsTrial:
    """`dtype` is that of the activations. The matrices have their real shapes, but there are only a few."""
    random, shares = np.random.default_rng(0), _SHARES[: sizes.local]
    experts = random.choice([-1, sizes.local + 1], (tokens, sizes.per_token)).astype(np.int32)
    for expert, share in enumerate(shares):
        chosen = random.permutation(tokens - 1)[: int(np.ceil(share * tokens))]
        experts[chosen, random.integers(sizes.per_token, size=len(chosen))] = expert
    x = random.normal(size=(tokens, sizes.hidden)).astype(dtype)
    x[-1] = np.nan
    return ExpertsTrial(
        x,
        experts,
        random.uniform(0.1, 1, experts.shape).astype(np.float32),
        random_matrices(sizes, (len(shares), sizes.hidden, 2 * sizes.width)),
        random_matrices(sizes, (len(shares), sizes.width, sizes.hidden)),
    )


def random_matrices(sizes: ExpertSizes, shape: tuple[int, int, int]) -> _Matrices:
    """[experts, in, out], which keep a vector's size."""
    random, (count, inputs, outputs) = np.random.default_rng(shape), shape
    levels, codes = np.arange(-127, 128), random.integers(255, size=shape, dtype=np.uint8)
    scale = 1 / (levels.std() * np.sqrt(inputs))
    if jnp.dtype(sizes.dtype).itemsize > 1:
        matrices: NDArray[Any] = (levels * scale).astype(sizes.dtype)[codes]
        return matrices
    blocks = inputs // np.gcd(inputs, sizes.block_rows or inputs)
    scales = scale * random.uniform(0.5, 1.5, (count, blocks, outputs))
    return Scaled(levels.astype(sizes.dtype)[codes], scales.astype(np.float32))


def _widen(matrices: _Matrices, expert: int) -> NDArray[Any]:
    if not isinstance(matrices, Scaled):
        return np.asarray(matrices[expert], float)
    values, scales = (np.asarray(array[expert], float) for array in matrices)
    wide: NDArray[Any] = values * np.repeat(scales, len(values) // len(scales), axis=0)
    return wide
