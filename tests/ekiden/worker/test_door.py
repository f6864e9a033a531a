import asyncio

import pytest

from ekiden.config.schema import Config
from ekiden.core.errors import EkidenError
from ekiden.rpc import channels
from ekiden.rpc.draining import drain_workers
from ekiden.worker.door import Door
from tests.support.local_cluster import checksum_runner, local_cluster
from tests.support.processes import free_port


def test_workers_that_are_still_starting_take_a_port_each():
    async def run():
        ports = range(first := free_port(), first + 2)
        doors = [Door("127.0.0.1", ports) for _ in ports]
        assert [door.address for door in doors] == [f"127.0.0.1:{port}" for port in ports]
        with pytest.raises(EkidenError, match="the port is taken"):
            Door("127.0.0.1", ports)

    asyncio.run(run())


def test_a_worker_that_refuses_the_secret_does_not_pass_for_drained(monkeypatch):
    async def run():
        async with local_cluster({"decode-0": checksum_runner("decode")}) as cluster:
            monkeypatch.setattr(channels, "_credentials", None)  # so that it is put back
            channels.secure(Config(cluster_secret="another secret, just as long as the first"))
            with pytest.raises(EkidenError, match=r"cannot be drained: .*cluster_secret"):
                await drain_workers(cluster.addresses.values(), 60)

    asyncio.run(run())
