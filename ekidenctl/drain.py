"""`ekiden drain`. What is slow to import waits until it runs, so that `--help` is quick."""

import logging
import socket
from pathlib import Path
from typing import Annotated

import typer

from ekiden.console import run_until_signalled
from ekiden.core.errors import EkidenError
from ekiden.core.settings import ROLES

log = logging.getLogger(__name__)


def drain(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The workers' config.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Seconds to wait. By default, `drain_timeout_s`.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Where they listen. By default, loopback and this host's name.")
    ] = None,
) -> None:
    """Move every request off the workers on this host, and off any that share a slice with it."""
    from ekiden.config.load import load_config
    from ekiden.rpc.channels import secure

    settings = load_config(config)
    secure(settings)
    hosts = [host] if host else ["127.0.0.1", socket.gethostname()]
    by_hand = [settings.port_by_hand(role) for role in ROLES if settings.pool(role).workers]
    timeout_s = settings.drain_timeout_s if timeout is None else timeout
    run_until_signalled(_drain(hosts, list(settings.worker_ports) or by_hand, timeout_s))


async def _drain(hosts: list[str], ports: list[int], timeout_s: float) -> None:
    from ekiden.rpc.channels import join_address
    from ekiden.rpc.draining import drain_workers, workers_behind

    workers = await workers_behind([join_address(host, port) for host in hosts for port in ports])
    if not workers:
        log.info("No worker of this config listens on %s", " or ".join(hosts))
    elif late := await drain_workers(workers, timeout_s):
        raise EkidenError(f"After {timeout_s:g} s, requests are still on {', '.join(sorted(late))}.")
    else:
        log.info("Drained %s", ", ".join(sorted(workers)))
