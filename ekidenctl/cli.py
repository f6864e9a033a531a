"""The `ekiden` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import asyncio
from enum import StrEnum
from typing import Annotated

import typer

from ekiden.console import configure_logging, plain_errors, run_until_signalled
from ekiden.worker.options import Coordinator, HostAddress, HostIndex
from ekidenctl.bench.command import bench
from ekidenctl.check.command import check
from ekidenctl.drain import drain
from ekidenctl.options import ConfigFile
from ekidenctl.sim.command import plan, simulate
from ekidenctl.status.command import status

app = typer.Typer(
    help="Serve a language model from separate prefill and decode pools.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Port = Annotated[int | None, typer.Option(min=1, max=65535, help="The port to listen on.")]


class RoleOption(StrEnum):
    prefill = "prefill"
    decode = "decode"


@app.command()
def serve(
    config: ConfigFile = None,
    model: Annotated[str | None, typer.Option(help="A hub name or a folder.")] = None,
    port: Port = None,
) -> None:
    """Start the router and both pools, on Ray."""
    from ekiden.config.live import LiveConfig
    from ekidenctl.pools.serve import serve

    serve(LiveConfig(config, model=model, port=port))


@app.command()
def worker(
    role: Annotated[list[RoleOption], typer.Option(help="Repeat it for several workers in one process.")],
    config: ConfigFile = None,
    host: HostAddress = "127.0.0.1",
    port: Port = None,
    coordinator: Coordinator = None,
    host_index: HostIndex = None,
) -> None:
    """Run a worker, with no Ray."""
    from ekiden.worker.command import Options, run_worker
    from ekidenctl.parts import PARTS

    options = Options(config, host, port, coordinator, host_index)
    run_worker(["prefill" if one is RoleOption.prefill else "decode" for one in role], options, PARTS)


@app.command()
def router(config: ConfigFile = None, port: Port = None) -> None:
    """Run a router, with no Ray. It finds workers through `worker_addresses`."""
    from functools import partial

    from ekiden.config.live import LiveConfig
    from router.discovery import resolve
    from router.server import serve_router

    live, stopping = LiveConfig(config), asyncio.Event()
    # Workers take their default ports from the file's `port`, whatever this router listens on.
    names = live.current.worker_addresses or live.current.default_worker_addresses()
    live = live.with_options(port=port) if port else live
    run_until_signalled(serve_router(live, partial(resolve, names), stopping), on_sigterm=stopping.set)


for command in (status, drain, bench, simulate, plan, check):
    app.command()(command)


def main() -> None:
    configure_logging()
    with plain_errors():
        app()
