"""Running a worker by hand, with no Ray."""

import logging
import os
import re
import socket
from collections.abc import Awaitable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from ekiden.config.load import load_config
from ekiden.config.schema import Config
from ekiden.config.topology import Group, Member, form_group
from ekiden.console import configure_logging, first_error, fulfil, plain_errors, run_until_signalled
from ekiden.core.errors import EkidenError
from ekiden.core.settings import RoleName
from ekiden.worker.options import Coordinator, HostAddress, HostIndex
from ekiden.worker.process import Parts, Site, serve_group

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Options:
    config: Path | None
    host: str
    port: int | None
    coordinator: str | None
    host_index: int | None


def run_worker(roles: list[RoleName], options: Options, parts: Parts) -> None:
    """Several roles make a group. If it spans hosts, each of them runs this with the same roles."""
    config = load_config(options.config)
    ports = _ports(config, roles, options.port)
    # Every host of a group must arrive at the same ids.
    names = [f"{options.coordinator}-{index}" for index in range(len(roles))]
    if options.coordinator is None:
        names = [f"{socket.gethostname()}-{port}" for port in ports]
    members = [
        Member(f"{role}-{name}", role, config.pool(role).devices)
        for role, name in zip(roles, names, strict=True)
    ]
    group = form_group(config, members)
    _check_hosts(group, options)
    site = Site(
        options.host,
        dict(zip(members, ports, strict=True)),
        # The other role may well be started beside this one.
        max(len(roles), 2 if config.prefill.workers else 1),
        options.host_index or 0,
        options.coordinator or "",
    )
    terminated: Future[None] = Future()
    serving = serve_group(config, group, site, parts, lambda _: None, terminated)
    run_until_signalled(_then_exit(serving), on_sigterm=lambda: fulfil(terminated))


def main(parts: Parts) -> None:
    """The command line of a package that holds one role."""

    def worker(
        config: Annotated[Path | None, typer.Option(help="A YAML config.")] = None,
        host: HostAddress = "127.0.0.1",
        port: Annotated[int | None, typer.Option(min=1, max=65535)] = None,
        coordinator: Coordinator = None,
        host_index: HostIndex = None,
    ) -> None:
        """Run one worker."""
        run_worker(list(parts.roles), Options(config, host, port, coordinator, host_index), parts)

    configure_logging()
    with plain_errors():
        typer.run(worker)


def _ports(config: Config, roles: list[RoleName], first: int | None) -> list[int]:
    """They count up from the port given, or else from each role's own, where a router looks by default."""
    if first is not None:
        return [first + index for index in range(len(roles))]
    return [config.port_by_hand(role) + roles[:index].count(role) for index, role in enumerate(roles)]


def _check_hosts(group: Group, options: Options) -> None:
    if group.hosts == 1:
        if options.coordinator is not None or options.host_index is not None:
            raise EkidenError(
                f"--coordinator and --host-index are for several hosts, but these {group.devices} devices "
                "fit on one. Set devices_per_host in the config."
            )
    elif options.coordinator is None or options.host_index is None or options.host_index >= group.hosts:
        raise EkidenError(
            f"These {group.devices} devices span {group.hosts} hosts. Run this command on each, with "
            f"--coordinator HOST:PORT (an address of host 0) and --host-index from 0 to {group.hosts - 1}."
        )
    elif not (match := re.fullmatch(r"\S+:(\d{1,5})", options.coordinator)) or not 0 < int(match[1]) < 65536:
        raise EkidenError(f"--coordinator must be HOST:PORT, not {options.coordinator!r}.")
    elif options.host in ("0.0.0.0", "::"):
        raise EkidenError(
            f"--host must be an address at which the other hosts reach this one, not {options.host}."
        )


async def _then_exit(serving: Awaitable[None]) -> None:
    """An orderly exit would wait for the other hosts, and for threads that a hung device never lets go."""
    try:
        await serving
    except Exception as errors:
        error = first_error(errors)
        log.error("ekiden: %s", error, exc_info=None if isinstance(error, EkidenError) else error)
        os._exit(1)
    finally:
        os._exit(0)
