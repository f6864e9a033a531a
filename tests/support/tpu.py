"""TPUs that exist only as descriptions, for lowering."""

from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from ekiden.models.sharding import MESH_AXIS

CHIPS = {"v7": "TPU7x", "v6e": "TPU v6 lite", "v5e": "TPU v5 lite"}


def tpu_mesh(chip, devices=1):
    device = AbstractDevice(device_kind=CHIPS[chip], num_cores=1, platform="tpu")
    return AbstractMesh((devices,), (MESH_AXIS,), (AxisType.Auto,), abstract_device=device)
