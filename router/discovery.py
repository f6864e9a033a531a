"""Finds workers from a list of addresses and DNS names."""

import asyncio
import socket
from collections.abc import Iterable

from ekiden.rpc.channels import join_address


async def resolve(names: Iterable[str]) -> set[str]:
    """Every address behind each `host:port`. A name that does not resolve has no workers yet."""
    addresses = set()
    for name in names:
        host, _, port = name.rpartition(":")
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                host.strip("[]"), port, type=socket.SOCK_STREAM
            )
        except (socket.gaierror, UnicodeError):
            continue
        addresses |= {join_address(str(address[0]), int(port)) for *_, address in found}
    return addresses
