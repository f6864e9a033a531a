"""The command-line options that every way of starting a worker has."""

from typing import Annotated

import typer

HostAddress = Annotated[str, typer.Option(help="The address to listen on.")]
Coordinator = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Across hosts: a free port of host 0, where they meet."),
]
HostIndex = Annotated[int | None, typer.Option(min=0, help="Across hosts: which one this is, from 0.")]
