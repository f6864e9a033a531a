"""TPUs that exist only as descriptions, for lowering."""

from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from ekiden.models.sharding import ALL_AXES

CHIPS = {"v7": "TPU7x", "v6e": "TPU v6 lite", "v5e": "TPU v5 lite"}


def tpu_mesh(chip, devices=1, ranks=1):
    device = AbstractDevice(device_kind=CHIPS[chip], num_cores=1, platform="tpu")
    return AbstractMesh((ranks, devices // ranks), ALL_AXES, (AxisType.Auto,) * 2, abstract_device=device)
