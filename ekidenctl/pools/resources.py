"""What a group of workers asks Ray for."""

from typing import Any

import ray

from ekiden.config.schema import Config
from ekiden.config.topology import Group
from ekiden.core.errors import EkidenError


def actor_options(config: Config, group: Group) -> dict[str, Any]:
    """Ray shows each process only the chips that it asked for, so workers can share a host."""
    resource = _accelerator(config)
    if resource == "TPU":
        return {"resources": {"TPU": _chips(config, group)}}
    return {"num_gpus": group.devices} if resource == "GPU" else {}


def check_capacity(config: Config, groups: list[Group]) -> None:
    """A Ray of our own cannot grow, so a group that finds no chips would wait for ever."""
    resource = _accelerator(config)
    if resource and config.ray_address is None:
        needed, present = sum(_chips(config, group) for group in groups), int(_cluster().get(resource, 0))
        if needed > present:
            raise EkidenError(
                f"the workers need {needed} {resource} chips, and this machine has {present}. "
                "Lower `workers` or `tensor_parallel` (`prefill.workers: 0` serves from one pool), "
                "or set `hardware: cpu`."
            )


def _accelerator(config: Config) -> str | None:
    if config.hardware == "auto":
        return next((resource for resource in ("TPU", "GPU") if _cluster().get(resource)), None)
    return {"cpu": None, "gpu": "GPU"}.get(config.hardware, "TPU")


def _chips(config: Config, group: Group) -> int:
    v7 = config.hardware == "tpu-v7" or any(name.startswith("accelerator_type:TPU-V7") for name in _cluster())
    return -(-group.devices // 2) if v7 else group.devices


def _cluster() -> dict[str, float]:
    resources: dict[str, float] = ray.cluster_resources()
    return resources
