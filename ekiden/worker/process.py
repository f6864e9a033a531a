"""A worker process: claims devices, builds an engine for each worker that it leads, and serves them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import jax

from ekiden.config.paper import estimate_costs, paper_worker
from ekiden.config.schema import ENGINE_KEYS, Config
from ekiden.config.topology import Group, Member
from ekiden.console import settle_garbage_collector
from ekiden.core.settings import RoleName
from ekiden.cost.model import Links
from ekiden.multihost.agreement import require_same, share
from ekiden.multihost.host import Host
from ekiden.multihost.post import Post
from ekiden.multihost.runtime import join_runtime
from ekiden.rpc.channels import secure
from ekiden.rpc.draining import drain_workers
from ekiden.runner.devices import claim_devices, hardware_of
from ekiden.scheduler.role import Role, roles_for, shapes_for
from ekiden.timed.runner import TimedHostTier, TimedRunner
from ekiden.worker.background import in_background
from ekiden.worker.buffers import reuse_freed_frames
from ekiden.worker.door import Door
from ekiden.worker.engine import Equipment
from ekiden.worker.server import WorkerServer
from ekiden.worker.transport import Transport
from ekiden.worker.watchdog import watch_event_loop

# An accelerator hides the Python of each plan and report. On a CPU, that takes the cores from the step.
_CPU_PLAN_S = 0.05

log = logging.getLogger(__name__)

# The config keys that decide which programs a host runs.
_PROGRAM_KEYS = {*ENGINE_KEYS, "prefill", "decode", "kv_transfer"}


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
    ports: Mapping[Member, int]  # a worker that is left out takes the first that is free of `worker_ports`
    engines_on_host: int
    host_index: int = 0
    coordinator: str = ""  # an address of host 0, if the group has several hosts


class _Stop(Exception):
    """Ends a task group."""


async def serve_group(
    config: Config,
    group: Group,
    site: Site,
    parts: Parts,
    on_ready: Callable[[list[str]], object],
    terminated: Future[None] | None = None,
) -> None:
    """Serve until cancelled, or until `terminated` is done and the whole group has drained.

    Once the group is compiled, `on_ready` gets this host's workers' addresses.
    """
    secure(config)
    workers: list[str] = []
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_drain_when(terminated or Future(), workers, config.drain_timeout_s))
            host = None if config.runner == "timed" else await open_host(config, group, site, tasks)
            led, addresses = await _start_workers(config, group, site, parts, host, tasks)
            workers += addresses
            tasks.create_task(watch_event_loop(config.hang_timeout_s))
            on_ready(led)
    except* _Stop:
        pass


async def _start_workers(
    config: Config, group: Group, site: Site, parts: Parts, host: Host | None, tasks: asyncio.TaskGroup
) -> tuple[list[str], list[str]]:
    """Gives the addresses of the workers that this host leads, and of all the group's."""
    members = host.led if host else group.members
    doors = [
        Door(site.host, [site.ports[m]] if m in site.ports else config.worker_ports or [0]) for m in members
    ]
    addresses = led = [door.address for door in doors]
    if host and host.post:
        addresses = " ".join(await in_background(share, "workers", " ".join(led))).split()
    if not members and config.worker_ports:  # for `ekiden drain`
        doors.append(Door(site.host, config.worker_ports))
        tasks.create_task(doors[0].stand_alone())
    for door in doors:
        door.group = addresses

    if host:
        equipment = await in_background(_equip, config, host, site, parts)
    else:
        equipment = {member: _equip_timed(config, group, member, parts) for member in members}
    settle_garbage_collector()
    reuse_freed_frames()
    for member, door in zip(members, doors, strict=False):
        server = WorkerServer(member.id, group.name, door, config.tokenizer or config.model)
        tasks.create_task(server.run(equipment[member], config.transfer_timeout_s, config.hang_timeout_s))
        await server.started.wait()
        log.info("%s: ready at %s", member.id, server.address)
    return led, addresses


async def _drain_when(terminated: Future[None], workers: list[str], timeout_s: float) -> None:
    """The group cannot outlive any of its hosts, so all its workers drain. Until it is ready it has none."""
    await asyncio.wrap_future(terminated)
    log.info("Draining, for up to %g s", timeout_s)
    if late := await drain_workers(workers, timeout_s):
        log.warning("Requests are still on %s. Their routers will start them again.", ", ".join(late))
    raise _Stop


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
            plan_s=_CPU_PLAN_S if found.hardware == "cpu" else 0,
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
        TimedRunner(paper.info, costs.step, shapes_for(roles, paper.info.limits), paper.head_acceptance),
        parts.timed_transport(costs.links, page_size, [one.id for one in group.members]),
        roles,
        costs,
        TimedHostTier(costs.links.host, page_size),
    )
