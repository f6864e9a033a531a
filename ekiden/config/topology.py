"""From worker counts to processes: which workers share a JAX runtime, and on how many hosts."""

from dataclasses import dataclass

from ekiden.config.schema import Config
from ekiden.core.settings import ROLES, RoleName


@dataclass(frozen=True, slots=True)
class Member:
    id: str
    role: RoleName
    devices: int


@dataclass(frozen=True, slots=True)
class Group:
    """Workers that start, stop and restart as one. They take the runtime's devices in order."""

    members: tuple[Member, ...]

    @property
    def name(self) -> str:
        return "+".join(member.id for member in self.members)

    @property
    def devices(self) -> int:
        return sum(member.devices for member in self.members)


def plan_groups(config: Config) -> list[Group]:
    return [
        Group((Member(f"{role}-{index}", role, config.pool(role).tensor_parallel),))
        for role in ROLES
        for index in range(config.pool(role).workers)
    ]
