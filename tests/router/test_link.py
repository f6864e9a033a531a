import asyncio
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from router import link
from tests.support.local_cluster import checksum_runner, local_cluster


def test_in_a_large_fleet_only_an_address_that_has_answered_is_soon_tried_again(monkeypatch):
    async def first_pause_s(address):
        one = link.Link(address, Mock())
        one._outlast_silence = AsyncMock()  # so a connection ends as soon as it is made
        with pytest.raises(EOFError):
            await one.run(all_links=range(1000))
        return sleep.call_args.args[0]

    async def run():
        async with local_cluster({"decode-0": checksum_runner("decode")}) as cluster:
            await cluster.stop("router")
            monkeypatch.setattr(link, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
            assert await first_pause_s(cluster.addresses["decode-0"]) == 0.5
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            assert 10 <= await first_pause_s(f"127.0.0.1:{deaf.getsockname()[1]}") <= 30

    sleep = AsyncMock(side_effect=EOFError)
    asyncio.run(run())
