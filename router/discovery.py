"""Finds workers from a list of addresses and DNS names."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Iterable

from ekiden.rpc.channels import join_address


async def resolve(names: Iterable[str]) -> set[str]:
    """Every address behind each `host:port`. A name that does not resolve has no workers yet."""
    ports = defaultdict(list)
    for name in names:
        host, _, port = name.rpartition(":")
        ports[host.strip("[]")].append(int(port))
    addresses = set()
    for host in ports:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError):
            continue
        addresses |= {join_address(str(address[0]), port) for *_, address in found for port in ports[host]}
    return addresses
