"""The command's options. What is slow to import waits until it runs, so that `--help` is quick."""

import asyncio
import json
from pathlib import Path
from typing import Annotated

import typer

from ekidenctl.options import Json

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def status(
    url: Annotated[str | None, typer.Option(help="A router.", show_default="http://127.0.0.1:8000")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the address and the admin key from a config.")
    ] = None,
    admin_key: Annotated[str | None, typer.Option(envvar="EKIDEN_ADMIN_KEY")] = None,
    as_json: Json = False,
) -> None:
    """Show the pools, their load, and how the last minute's requests fared."""
    from yarl import URL

    from ekiden.config.load import load_config
    from ekidenctl.status.fetch import fetch_status
    from ekidenctl.status.show import show_status

    settings = load_config(config)
    host = _LOOPBACK_OF.get(settings.host, settings.host)
    url = url or str(URL.build(scheme="http", host=host, port=settings.port))
    found = asyncio.run(fetch_status(url, admin_key or settings.admin_key))
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        show_status(found)
