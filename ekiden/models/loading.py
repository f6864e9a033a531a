"""From a checkpoint to arrays on the devices, a shard at a time."""

import hashlib
import math
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import NDArray

from ekiden.models.checkpoint import Checkpoint
from ekiden.models.sharding import MESH_AXIS
from ekiden.models.split import Split
from ekiden.models.weights import Model, Tensor, Weight, describe

_DIGEST_WHOLE_ELEMENTS = 1 << 16
_DIGEST_ROWS = 16


def check_and_digest(checkpoint: Checkpoint, split: Split, dtype: str) -> str:
    """Refuse a checkpoint that does not match its config; else name the arithmetic that it gives.

    Large tensors are sampled, since a worker should read no more of them than its own shards.
    """
    digest = hashlib.sha256(f"{replace(split.spec, stop_tokens=frozenset())} {dtype}".encode())
    for weight in jax.tree.leaves(describe(split.spec)):
        for tensor in weight.tensors:
            shape = tuple(map(split.size, tensor.axes))
            checkpoint.require(tensor.name, shape)
            samples = [[range(shape[0])]]
            if math.prod(shape) > _DIGEST_WHOLE_ELEMENTS:
                rows = np.linspace(0, shape[0] - 1, _DIGEST_ROWS, dtype=int).tolist()
                samples = [[range(row, row + 1)] for row in rows]
            for sample in checkpoint.read(tensor.name, samples):
                digest.update(sample.astype(np.float32).tobytes())
    return digest.hexdigest()


def bytes_per_device(split: Split, dtype: str, narrow: bool = False) -> int:
    return sum(
        math.prod(weight.local_shape(split)) * np.dtype(weight.dtype or dtype).itemsize
        for weight in set(jax.tree.leaves(describe(split.spec, narrow)))
    )


def load_weights(
    checkpoint: Checkpoint, split: Split, dtype: str, mesh: Mesh, narrow: bool = False
) -> Model[jax.Array]:
    @cache
    def load(weight: Weight) -> jax.Array:
        local_shape = weight.local_shape(split)

        def shard(index: tuple[slice, ...] | None) -> NDArray[Any]:
            sides = zip(index or (), local_shape, weight.partition, strict=True)
            device = sum((side.start or 0) // size for side, size, name in sides if name == MESH_AXIS)
            joined = np.concatenate([_share(checkpoint, tensor, split, device) for tensor in weight.tensors])
            return np.ascontiguousarray(joined.T if weight.transposed else joined, weight.dtype or dtype)

        sharding = NamedSharding(mesh, weight.partition)
        array = jax.make_array_from_callback(weight.shape(split), sharding, shard)
        array.block_until_ready()  # lets go of the host's copy before the next is read
        return array

    model: Model[jax.Array] = jax.tree.map(load, describe(split.spec, narrow))
    return model


def _share(checkpoint: Checkpoint, tensor: Tensor, split: Split, device: int) -> NDArray[Any]:
    rows, *others = (split.share(axis, device) for axis in tensor.axes)
    stored_rows = range(rows.start, min(rows.stop, split.size(tensor.axes[0])))
    [stored] = checkpoint.read(tensor.name, [[stored_rows, *others]])
    padding = len(rows) - len(stored_rows)
    return np.pad(stored, [(0, padding), (0, 0)]) if padding else stored
