"""Running a worker by hand, with no Ray."""

import socket
from pathlib import Path
from typing import Annotated

import typer

from ekiden.config.load import load_config
from ekiden.config.topology import Group, Member
from ekiden.console import configure_logging, plain_errors, run_until_signalled
from ekiden.core.settings import RoleName
from ekiden.worker.process import Parts, Site, serve_group


def run_worker(path: Path | None, roles: list[RoleName], host: str, port: int | None, parts: Parts) -> None:
    """Several roles make several workers in this one process."""
    config = load_config(path)
    port = config.worker_port(roles[0]) if port is None else port
    members = (
        Member(f"{role}-{socket.gethostname()}-{port + index}", role, config.pool(role).tensor_parallel)
        for index, role in enumerate(roles)
    )
    # The other role may well be started beside this one.
    site = Site(host, port, engines_on_host=max(len(roles), 2 if config.prefill.workers else 1))
    run_until_signalled(serve_group(config, Group(tuple(members)), site, parts, lambda _: None))


def main(parts: Parts) -> None:
    """The command line of a package that holds one role."""

    def worker(
        config: Annotated[Path | None, typer.Option(help="A YAML config.")] = None,
        host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
        port: Annotated[int | None, typer.Option(min=1, max=65535)] = None,
    ) -> None:
        """Run one worker."""
        run_worker(config, list(parts.roles), host, port, parts)

    configure_logging()
    with plain_errors():
        typer.run(worker)
