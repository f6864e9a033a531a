"""A worker process: claims devices, builds an engine for each worker that it leads, and serves them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import jax

from ekiden.config.paper import estimate_costs, paper_worker
from ekiden.config.schema import Config
from ekiden.config.topology import Group, Member
from ekiden.console import settle_garbage_collector
from ekiden.core.settings import RoleName
from ekiden.cost.model import Links
from ekiden.multihost.host import Host
from ekiden.multihost.post import Post
from ekiden.multihost.runtime import join_runtime, require_same, share
from ekiden.runner.devices import claim_devices, hardware_of
from ekiden.scheduler.role import Role, roles_for, shapes_for
from ekiden.timed.runner import TimedHostTier, TimedRunner
from ekiden.worker.background import in_background
from ekiden.worker.buffers import reuse_freed_frames
from ekiden.worker.server import Equipment, WorkerServer
from ekiden.worker.transport import Transport

log = logging.getLogger(__name__)

# The config keys that decide which programs a host runs.
_PROGRAM_KEYS = {
    "hardware",
    "kernels",
    "dtype",
    "max_context",
    "page_size",
    "prefill",
    "decode",
    "kv_transfer",
}


@dataclass(frozen=True, slots=True)
class Parts:
    """What the packages above this one supply."""

    roles: Mapping[RoleName, Role]
    transports: Callable[[Config, Host], Mapping[Member, Transport]]
    timed_transport: Callable[[Links, int, Collection[str]], Transport]


@dataclass(frozen=True, slots=True)
class Site:
    """Where a process runs."""

    host: str
    ports: Mapping[Member, int]  # a worker that is left out takes any free port
    engines_on_host: int
    host_index: int = 0
    coordinator: str = ""  # an address of host 0, if the group has several hosts


async def serve_group(
    config: Config, group: Group, site: Site, parts: Parts, on_ready: Callable[[list[str]], object]
) -> None:
    """Serve until cancelled. Once the group is compiled, `on_ready` gets this host's workers' addresses."""
    config.check_runner()
    async with asyncio.TaskGroup() as tasks:
        host = None if config.runner == "timed" else await open_host(config, group, site, tasks)
        members = host.led if host else group.members
        servers = {
            one: WorkerServer(one.id, group.name, site.host, site.ports.get(one, 0)) for one in members
        }
        if host:
            equipment = await in_background(_equip, config, host, site, parts)
        else:
            equipment = {member: _equip_timed(config, group, member, parts) for member in members}
        settle_garbage_collector()
        reuse_freed_frames()
        for member, server in servers.items():
            tasks.create_task(server.run(equipment[member], config.transfer_timeout_s))
            await server.started.wait()
            log.info("%s: ready at %s", member.id, server.address)
        on_ready([server.address for server in servers.values()])


async def open_host(config: Config, group: Group, site: Site, tasks: asyncio.TaskGroup) -> Host:
    """Claim devices. From here on, losing another host of the group ends `tasks`."""
    if group.hosts == 1:
        return Host(group, site.host, await in_background(claim_devices, config.hardware, group.devices))
    post = Post(site.host)
    await post.open()
    log.info("%s: host %d of %d, meeting at %s", group.name, site.host_index, group.hosts, site.coordinator)
    devices = await in_background(
        join_runtime, config.hardware, group, site.host, site.host_index, site.coordinator
    )
    facts = {"workers": group.name, **config.model_dump(include=_PROGRAM_KEYS)}
    await in_background(require_same, "the config", facts)
    tasks.create_task(post.run(jax.process_index(), await in_background(share, "post", post.address)))
    return Host(group, site.host, devices, jax.process_index(), post)


def _equip(config: Config, host: Host, site: Site, parts: Parts) -> dict[Member, Equipment]:
    host.build(config, parts.roles, site.engines_on_host)
    if host.post:
        share("built")  # transports warm up with other hosts' help
    transports = parts.transports(config, host)
    if host.post:
        share("ready")
    found = config.model_copy(update={"hardware": hardware_of(host.devices[0])})
    return {
        member: Equipment(
            runner,
            transports[member],
            roles_for(member.role, parts.roles, changes=config.roles_change),
            estimate_costs(found, member.role),
        )
        for member, runner in host.runners.items()
    }


def _equip_timed(config: Config, group: Group, member: Member, parts: Parts) -> Equipment:
    log.warning(
        "%s: `runner: timed` runs no model. Its replies mean nothing; only their timing does.", member.id
    )
    paper = paper_worker(config, member.role)
    roles = roles_for(member.role, parts.roles, changes=config.roles_change)
    costs, page_size = paper.costs.scaled(config.time_scale), paper.info.identity.layout.page_size
    return Equipment(
        TimedRunner(paper.info, costs.step, shapes_for(roles, paper.info.limits)),
        parts.timed_transport(costs.links, page_size, [one.id for one in group.members]),
        roles,
        costs,
        TimedHostTier(costs.links.host, page_size),
    )
