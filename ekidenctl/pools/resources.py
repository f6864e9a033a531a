"""What a group of workers asks Ray for. It is all named and detached, and so outlives the controller."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources
from ray.util.placement_group import get_placement_group, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from ray.util.tpu import SlicePlacementGroup, get_tpu_slice_name_from_node

from ekiden.config.schema import Config
from ekiden.config.topology import CHIPS_PER_SLICE_HOST, Group, slice_shape
from ekidenctl.scaling.steps import Unit

CPU_DEVICES = "cpu_devices"
"""Nodes without chips may declare how many virtual devices they take, and are then filled like TPU hosts."""

TPU_VERSIONS = {"tpu-v5e": "v5litepod", "tpu-v6e": "v6e", "tpu-v7": "v7x"}
_TOKEN_BUNDLE = {"memory": float(1 << 20)}  # a bundle must ask for something


async def reserve(config: Config, group: Group, label: str) -> list[dict[str, Any]]:
    """Actor options for each of the group's processes. Several hosts are reserved all at once, or not at all.

    Ray shows each process only the chips that it asked for, so small workers can share a host.
    """
    bundle = _bundle(config, group)
    custom = {name: chips for name, chips in bundle.items() if name != "GPU"}
    options = {"lifetime": "detached", "num_gpus": bundle.get("GPU"), "resources": custom}
    if group.hosts == 1:
        # Chips are packed, so that whole nodes fall idle and are given back.
        strategies: list[object] = ["DEFAULT" if bundle else "SPREAD"]
    else:
        if "TPU" in bundle:
            await _reserve_slice(config, group, label)
        else:
            bundles = [bundle or _TOKEN_BUNDLE] * group.hosts
            placement_group(bundles, "STRICT_SPREAD" if bundle else "SPREAD", f"{label}#hosts", "detached")
        hosts = get_placement_group(f"{label}#hosts")
        strategies = [PlacementGroupSchedulingStrategy(hosts, index) for index in range(group.hosts)]
    return [
        {**options, "name": f"{label}#{index}", "scheduling_strategy": strategy}
        for index, strategy in enumerate(strategies)
    ]


async def release(label: str) -> None:
    """Kill the group's processes, and give back its hosts. Afterwards the label can be used again."""
    while names := [name for name in _actor_names() if name.startswith(f"{label}#")]:
        for name in names:
            with suppress(ValueError):  # it has just died
                ray.kill(ray.get_actor(name))
        await asyncio.sleep(0.1)
    for part in ("hosts", "slice"):
        with suppress(ValueError):  # it has none
            remove_placement_group(get_placement_group(f"{label}#{part}"))


class SliceOrders:
    """Ray's autoscaler makes a slice only when it is asked for all of its hosts at once."""

    def __init__(self) -> None:
        self._ordered: list[dict[str, float]] | None = None

    def update(self, config: Config, units: Collection[Unit]) -> None:
        """An order includes the slices that exist, and would keep them, so it lapses once none is awaited."""
        slices = [unit for unit in units if unit.group.hosts > 1 and unit.state != "leaving"]
        hosts = [_bundle(config, unit.group) for unit in slices for _ in range(unit.group.hosts)]
        order = list(filter(None, hosts)) if any(unit.state == "waiting" for unit in slices) else []
        if order != self._ordered and (slices or self._ordered):
            request_resources(bundles=[{name: int(chips) for name, chips in host.items()} for host in order])
            self._ordered = order


def labels_in_use() -> set[str]:
    groups = [one["name"] for one in ray.util.placement_group_table().values() if one["state"] != "REMOVED"]
    return {name.rpartition("#")[0] for name in [*_actor_names(), *groups]}


def engines_on_node(config: Config, group: Group, node_id: str, workers: list[Group]) -> int:
    """How many share its memory. Where chips are counted, as many as would fill the node."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if config.ray_address and (node_chips := nodes.get(node_id, {}).get(chip_resource(config))):
        return -(-_engines([group]) * int(node_chips) // count_chips(config, group))
    return -(-max(_engines(workers), config.most_workers) // len(nodes))


def chip_resource(config: Config) -> str | None:
    if config.chip_resource or config.runner == "timed":
        return config.chip_resource
    if config.hardware in ("auto", "cpu"):
        wanted = ("TPU", "GPU", CPU_DEVICES) if config.hardware == "auto" else (CPU_DEVICES,)
        return next((resource for resource in wanted if ray.cluster_resources().get(resource)), None)
    return "GPU" if config.hardware == "gpu" else "TPU"


def count_chips(config: Config, group: Group) -> int:
    v7 = config.hardware == "tpu-v7" or (
        config.hardware == "auto"
        and any(name.startswith("accelerator_type:TPU-V7") for name in ray.cluster_resources())
    )
    return -(-group.devices // 2) if v7 else group.devices


def _bundle(config: Config, group: Group) -> dict[str, float]:
    """For one host."""
    names = chip_resource(config), config.pool(group.members[0].role).node_resource
    return {name: count_chips(config, group) // group.hosts for name in names if name}


async def _reserve_slice(config: Config, group: Group, label: str) -> None:
    """Waits until a whole slice is free, or Ray's autoscaler has made one.

    A slice belongs to whoever holds its first host's head resource. `SlicePlacementGroup` would claim that
    itself, but only for the life of this process.
    """
    from ray._private.accelerators.tpu import infer_tpu_pod_type_from_topology

    shape, version = slice_shape(config.hardware, group), TPU_VERSIONS[config.hardware]
    head = {f"TPU-{infer_tpu_pod_type_from_topology(shape, version)}-head": 1.0}
    claim = placement_group([head], name=f"{label}#slice", lifetime="detached")
    await claim.ready()
    node_id = ray.util.placement_group_table(claim)["bundles_to_node_id"][0]
    [name] = [get_tpu_slice_name_from_node(node) for node in ray.nodes() if node["NodeID"] == node_id]
    SlicePlacementGroup(
        shape,
        version,
        {"CPU": 0, **_bundle(config, group)},
        name=f"{label}#hosts",
        lifetime="detached",
        chips_per_vm=CHIPS_PER_SLICE_HOST,
        bundle_label_selector=[{"ray.io/tpu-slice-name": str(name)}] * group.hosts,
    )


def _actor_names() -> list[str]:
    names: list[str] = ray.util.list_named_actors()
    return names


def _engines(groups: list[Group]) -> int:
    return sum(len(group.hosts_of(member)) for group in groups for member in group.members)
