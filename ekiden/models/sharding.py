"""The mesh axis of tensor parallelism, and the collectives over it."""

import jax
from jax import lax

MESH_AXIS = "model"


def sum_shares(partial: jax.Array) -> jax.Array:
    """Under `shard_map`, add up what the devices have each computed."""
    total: jax.Array = lax.psum(partial, MESH_AXIS) if lax.axis_size(MESH_AXIS) > 1 else partial
    return total


def join_shares(share: jax.Array, axis: int) -> jax.Array:
    """Under `shard_map`, put the devices' shares of an axis end to end."""
    if lax.axis_size(MESH_AXIS) == 1:
        return share
    whole: jax.Array = lax.all_gather(share, MESH_AXIS, axis=axis, tiled=True)
    return whole
