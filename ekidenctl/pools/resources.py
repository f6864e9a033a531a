"""What a group of workers asks Ray for."""

import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from ray.util.tpu import SlicePlacementGroup

from ekiden.config.schema import Config
from ekiden.config.topology import CHIPS_PER_SLICE_HOST, Group, slice_shape
from ekiden.core.errors import EkidenError
from ekiden.worker.background import in_background

log = logging.getLogger(__name__)

CPU_DEVICES = "cpu_devices"
"""Nodes without chips may declare how many virtual devices they take, and are then filled like TPU hosts."""

TPU_VERSIONS = {"tpu-v5e": "v5litepod", "tpu-v6e": "v6e", "tpu-v7": "v7x"}
_TOKEN_BUNDLE = {"memory": float(1 << 20)}  # a bundle must ask for something


@asynccontextmanager
async def reserve(config: Config, group: Group) -> AsyncIterator[list[dict[str, Any]]]:
    """Actor options for each of the group's processes. Several hosts are reserved all at once, or not at all.

    Ray shows each process only the chips that it asked for, so small workers can share a host.
    """
    resource = _accelerator(config)
    chips = _chips(config, group) // group.hosts
    options: dict[str, Any] = {"num_gpus": chips} if resource == "GPU" else {}
    if resource not in ("GPU", None):
        options["resources"] = {resource: chips}
    if group.hosts == 1:
        yield [{**options, "scheduling_strategy": "SPREAD"}]
        return

    log.info("%s: waiting for %d hosts", group.name, group.hosts)
    with ExitStack() as stack:
        if resource == "TPU":
            tpu_slice = await in_background(_reserve_slice, config, group)
            stack.callback(tpu_slice.shutdown)
            hosts = tpu_slice.slice_placement_group
            assert hosts is not None
        else:
            bundle = {resource: float(chips)} if resource else _TOKEN_BUNDLE
            hosts = placement_group([bundle] * group.hosts, "STRICT_SPREAD" if resource else "SPREAD")
            stack.callback(remove_placement_group, hosts)
        yield [
            {**options, "scheduling_strategy": PlacementGroupSchedulingStrategy(hosts, index)}
            for index in range(group.hosts)
        ]


def check_capacity(config: Config, groups: list[Group]) -> None:
    """A Ray of our own cannot grow, so a group that finds no chips would wait for ever."""
    resource = _accelerator(config)
    spans_hosts = next((group for group in groups if group.hosts > 1), None)
    if spans_hosts and resource == "TPU" and config.hardware == "auto":
        raise EkidenError(f"{spans_hosts.name} needs a TPU slice, so `hardware` must name the chip.")
    if resource and config.ray_address is None:
        if spans_hosts:
            raise EkidenError(
                f"{spans_hosts.name} spans {spans_hosts.hosts} hosts. Set `ray_address` to a cluster's."
            )
        needed, present = sum(_chips(config, group) for group in groups), int(_cluster().get(resource, 0))
        if needed > present:
            raise EkidenError(
                f"the workers need {needed} {resource} chips, and this machine has {present}. "
                "Lower `workers` or `tensor_parallel` (`prefill.workers: 0` serves from one pool), "
                "or set `hardware: cpu`."
            )


def _reserve_slice(config: Config, group: Group) -> SlicePlacementGroup:
    """Blocks until a whole slice is free, or the autoscaler has made one."""
    return SlicePlacementGroup(
        slice_shape(config.hardware, group),
        TPU_VERSIONS[config.hardware],
        chips_per_vm=CHIPS_PER_SLICE_HOST,
        head_reservation_timeout_s=None,
    )


def _accelerator(config: Config) -> str | None:
    if config.runner == "timed":
        return None
    if config.hardware in ("auto", "cpu"):
        wanted = ("TPU", "GPU", CPU_DEVICES) if config.hardware == "auto" else (CPU_DEVICES,)
        return next((resource for resource in wanted if _cluster().get(resource)), None)
    return "GPU" if config.hardware == "gpu" else "TPU"


def _chips(config: Config, group: Group) -> int:
    found_v7 = any(name.startswith("accelerator_type:TPU-V7") for name in _cluster())
    v7 = config.hardware == "tpu-v7" or (config.hardware == "auto" and found_v7)
    return -(-group.devices // 2) if v7 else group.devices


def _cluster() -> dict[str, float]:
    resources: dict[str, float] = ray.cluster_resources()
    return resources
