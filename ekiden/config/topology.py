"""From worker counts to processes: which workers share a JAX runtime, and on how many hosts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ekiden.config.schema import Config
from ekiden.core.errors import EkidenError
from ekiden.core.settings import ROLES, Hardware, RoleName

CHIPS_PER_SLICE_HOST = 4  # in every slice of several hosts


class Chip(NamedTuple):
    devices: int  # as JAX counts them
    one_host: tuple[int, ...]  # the numbers of chips that a process can be given on a single host
    slices: Mapping[int, str]  # the shapes that span hosts, by their number of chips


_FLAT_SLICES = {8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC_SLICES = {8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8", 512: "8x8x8"}
CHIPS: Mapping[Hardware, Chip] = {
    "tpu-v5e": Chip(1, (1, 2, 4, 8), _FLAT_SLICES),
    "tpu-v6e": Chip(1, (1, 2, 4, 8), _FLAT_SLICES),
    "tpu-v7": Chip(2, (1, 2, 4), _CUBIC_SLICES),
}


@dataclass(frozen=True, slots=True)
class Member:
    id: str
    role: RoleName
    devices: int


@dataclass(frozen=True, slots=True)
class Group:
    """Workers that share one runtime, with a process on each host. They start, stop and restart as one."""

    members: tuple[Member, ...]
    hosts: int = 1

    @property
    def name(self) -> str:
        return "+".join(member.id for member in self.members)

    @property
    def devices(self) -> int:
        return sum(member.devices for member in self.members)

    @property
    def devices_per_host(self) -> int:
        return self.devices // self.hosts

    def devices_of(self, member: Member) -> range:
        """Counted host by host. Larger workers come first, which keeps them on host boundaries."""
        order = sorted(self.members, key=lambda other: -other.devices)
        start = sum(other.devices for other in order[: order.index(member)])
        return range(start, start + member.devices)

    def hosts_of(self, member: Member) -> range:
        """The first is the worker's leader."""
        devices = self.devices_of(member)
        return range(devices[0] // self.devices_per_host, devices[-1] // self.devices_per_host + 1)


def plan_groups(config: Config) -> list[Group]:
    pools = [
        [Member(f"{role}-{index}", role, pool.devices) for index in range(pool.workers)]
        for role, pool in zip(ROLES, map(config.pool, ROLES), strict=True)
    ]
    if config.kv_transfer != "ici":
        return [form_group(config, [member]) for pool in pools for member in pool]
    if not config.prefill.workers:
        raise EkidenError(
            "kv_transfer: ici joins prefill workers to decode workers, but prefill.workers is 0. "
            "Add a prefill worker, or set `kv_transfer: grpc`."
        )
    count = math.gcd(*map(len, pools))  # the most groups that can be alike
    return [form_group(config, [one for pool in pools for one in pool[at::count]]) for at in range(count)]


def form_group(config: Config, members: Sequence[Member]) -> Group:
    """Lay the workers out on hosts, or say why that cannot be done."""
    whole = Group(tuple(members))
    chip = CHIPS.get(config.hardware)
    per_host = config.devices_per_host or _usual_host(chip, whole.devices)
    group = Group(whole.members, -(-whole.devices // per_host))
    if obstacle := (chip and _chip_obstacle(group, per_host, chip)) or _host_obstacle(group, per_host):
        sizes = " + ".join(str(member.devices) for member in members)
        raise EkidenError(
            f"Cannot place {group.name} ({sizes} devices, hardware {config.hardware}): {obstacle}."
        )
    return whole if config.runner == "timed" else group  # with no chips, one process serves


def slice_shape(hardware: Hardware, group: Group) -> str:
    """Of a group that spans TPU hosts."""
    return CHIPS[hardware].slices[group.hosts * CHIPS_PER_SLICE_HOST]


def _usual_host(chip: Chip | None, devices: int) -> int:
    if chip is None or devices <= chip.one_host[-1] * chip.devices:
        return devices
    return CHIPS_PER_SLICE_HOST * chip.devices


def _chip_obstacle(group: Group, per_host: int, chip: Chip) -> str | None:
    chips, half = divmod(group.devices, chip.devices)
    if half:
        return f"a chip is {chip.devices} devices, and a process cannot have half of one"
    if chips not in (chip.one_host if group.hosts == 1 else chip.slices):
        sizes = ", ".join(str(size * chip.devices) for size in sorted({*chip.one_host, *chip.slices}))
        return f"no slice has {chips} chips. The devices must add up to one of {sizes}"
    if group.hosts > 1 and per_host != (usual := CHIPS_PER_SLICE_HOST * chip.devices):
        return f"a slice of several hosts has {usual} devices on each, but devices_per_host is {per_host}"
    return None


def _host_obstacle(group: Group, per_host: int) -> str | None:
    if group.hosts > 1 and group.devices % per_host:
        return f"{group.devices} devices do not divide into hosts of {per_host}"
    for member in group.members:
        hosts = len(group.hosts_of(member))
        if hosts > 1 and member.devices != hosts * per_host:
            return (
                f"{member.id} would straddle two hosts of {per_host} devices. "
                "A worker must fit within a host, or fill whole hosts"
            )
    return None
