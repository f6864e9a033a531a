"""One process's part of a group: from a config to the runners that it leads."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial

import jax

from ekiden.config.schema import Config
from ekiden.config.topology import Group, Member
from ekiden.core.runner import Runner
from ekiden.core.settings import RoleName
from ekiden.multihost.agreement import require_same
from ekiden.multihost.lockstep import Leader, Share
from ekiden.multihost.post import Post
from ekiden.runner.build import build_runner
from ekiden.scheduler.role import Role, roles_for, shapes_for

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Host:
    group: Group
    address: str  # what this process may listen on
    devices: list[jax.Device]  # the whole group's
    index: int = 0
    post: Post | None = None  # only in a group of several hosts
    runners: dict[Member, Runner] = field(default_factory=dict)  # of the workers that it leads, once built

    @property
    def led(self) -> list[Member]:
        return [member for member in self.group.members if self.leader_of(member) == self.index]

    def leader_of(self, member: Member) -> int:
        return self.group.hosts_of(member)[0]

    def devices_of(self, member: Member) -> list[jax.Device]:
        """The first is always on the leader's host."""
        return [self.devices[index] for index in self.group.devices_of(member)]

    def build(self, config: Config, roles: Mapping[RoleName, Role], engines_on_host: int) -> None:
        """Fill `runners`, and begin to follow a worker that another host leads."""
        for member in self.group.members:
            hosts = self.group.hosts_of(member)
            if self.index not in hosts:
                continue
            name = member.id if self.index == hosts[0] else f"{member.id} on host {self.index}"
            settings = config.engine_settings(member.role, engines_on_host)
            devices = self.devices_of(member)
            shapes = partial(shapes_for, roles_for(member.role, roles, changes=config.roles_change))
            runner = build_runner(settings, devices, shapes, partial(log.info, "%s: %s", name))
            if len(hosts) == 1:
                self.runners[member] = runner
                continue

            assert self.post is not None
            require_same("the model", {**asdict(runner.info.identity), "pages": runner.info.pages}, hosts)
            share = Share(runner, devices)
            if self.index == hosts[0]:
                self.runners[member] = Leader(share, self.post, hosts[1:])
            else:
                self.post.on("call", partial(self.post.launch, share.follow))
