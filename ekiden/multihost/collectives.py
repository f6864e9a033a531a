"""Programs that carry a frame from a mesh's first device to devices that other processes own."""

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered

from ekiden.core.layout import CacheLayout
from ekiden.core.runner import Frame
from ekiden.models.sharding import MESH_AXIS

Lowering: TypeAlias = Callable[[Mesh | AbstractMesh, CacheLayout, int], Lowered]

_STACKED = P(MESH_AXIS)  # each device has a frame: the first the real one, the others blanks


def lower_permute(mesh: Mesh | AbstractMesh, layout: CacheLayout, pages: int) -> Lowered:
    """To the second device."""
    return _lower(lambda bits: lax.ppermute(bits, MESH_AXIS, [(0, 1)]), mesh, layout, pages, _STACKED)


def lower_broadcast(mesh: Mesh | AbstractMesh, layout: CacheLayout, pages: int) -> Lowered:
    """To every device."""
    return _lower(lambda bits: lax.psum(bits, MESH_AXIS), mesh, layout, pages, P())


def on_device(frame: Frame, device: jax.Device) -> jax.Array:
    """The frame on one device. Of a frame that a runner has read, each of its devices has the whole."""
    whole = frame.addressable_data(0) if isinstance(frame, jax.Array) else np.asarray(frame)
    placed: jax.Array = jax.device_put(whole, device)
    return placed


class Collective:
    """Compiled for every frame size. All the processes that own the devices must make the same calls."""

    def __init__(self, lower: Lowering, devices: list[jax.Device], layout: CacheLayout) -> None:
        self._mesh = Mesh(np.array(devices), (MESH_AXIS,))
        self._layout = layout
        self._programs = {pages: lower(self._mesh, layout, pages).compile() for pages in layout.frame_sizes}

    def __call__(self, pages: int, frame: Frame | None = None) -> jax.Array:
        """Only the process that owns the first device has a frame to give."""
        devices = self._mesh.local_devices
        shards = [_blank(self._layout, pages, device) for device in devices]
        if frame is not None:
            shards[0] = on_device(frame, devices[0])
        shape, sharding = (
            self._layout.frame_shape(pages * self._mesh.size),
            NamedSharding(self._mesh, _STACKED),
        )
        result: jax.Array = self._programs[pages](
            jax.make_array_from_single_device_arrays(shape, sharding, shards)
        )
        return result


@cache
def _blank(layout: CacheLayout, pages: int, device: jax.Device) -> jax.Array:
    return on_device(np.zeros(layout.frame_shape(pages), layout.frame_dtype), device)


def _lower(
    move: Callable[[jax.Array], jax.Array],
    mesh: Mesh | AbstractMesh,
    layout: CacheLayout,
    pages: int,
    out: P,
) -> Lowered:
    shape = layout.frame_shape(pages * mesh.size)
    frames = jax.ShapeDtypeStruct(shape, layout.frame_dtype, sharding=NamedSharding(mesh, _STACKED))
    program = jax.jit(jax.shard_map(move, mesh=mesh, in_specs=_STACKED, out_specs=out))
    chip = mesh.abstract_mesh.abstract_device
    assert chip is not None
    lowered: Lowered = program.trace(frames).lower(lowering_platforms=(chip.platform,))
    return lowered
