"""The axes of a worker's mesh, and the collectives over them, which run under `shard_map`.

An axis of one device adds nothing to a program.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

RANK_AXIS = "rank"  # data-parallel attention
MESH_AXIS = "model"  # tensor parallelism, within a rank
ALL_AXES = (RANK_AXIS, MESH_AXIS)


def make_mesh(devices: Sequence[jax.Device], ranks: int = 1) -> Mesh:
    return Mesh(np.array(devices).reshape(ranks, -1), ALL_AXES)


def whole_shape(local: tuple[int, ...], sharding: NamedSharding) -> tuple[int, ...]:
    """Of an array of which each device holds a `local` part."""
    devices = sharding.mesh.size
    divided = sharding.shard_shape((devices,) * len(local))
    return tuple(size * devices // part for size, part in zip(local, divided, strict=True))


def total_bytes(arrays: object) -> int:
    """Of a tree of arrays, or of their shapes."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def sum_shares(partial: jax.Array, over: str = MESH_AXIS) -> jax.Array:
    """Add up what the devices have each computed."""
    total: jax.Array = lax.psum(partial, over) if lax.axis_size(over) > 1 else partial
    return total


def join_shares(share: jax.Array, axis: int, over: str = MESH_AXIS) -> jax.Array:
    """Put the devices' shares of an axis end to end."""
    if lax.axis_size(over) == 1:
        return share
    whole: jax.Array = lax.all_gather(share, over, axis=axis, tiled=True)
    return whole


def join_ranks(rows: jax.Array) -> jax.Array:
    """From this rank's rows to those of all ranks."""
    return join_shares(rows, 0, RANK_AXIS)


def sum_to_ranks(partial: jax.Array) -> jax.Array:
    """From a part of the sum for all ranks' rows to the sum over the ranks for this one's."""
    if lax.axis_size(RANK_AXIS) == 1:
        return partial
    own: jax.Array = lax.psum_scatter(partial, RANK_AXIS, tiled=True)
    return own


def deal_to_ranks(share: jax.Array) -> jax.Array:
    """From some columns of all ranks' rows to all the ranks' columns of this one's."""
    if lax.axis_size(RANK_AXIS) == 1:
        return share
    own: jax.Array = lax.all_to_all(share, RANK_AXIS, split_axis=0, concat_axis=1, tiled=True)
    return own
