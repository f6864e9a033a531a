import asyncio
from unittest.mock import AsyncMock

from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekiden.core.errors import EkidenError
from ekiden.rpc import channels
from ekidenctl.pools import keeper
from ekidenctl.pools.labels import Label
from tests.support.local_cluster import checksum_runner, local_cluster


def test_restarts_back_off_and_a_long_life_is_forgiven(monkeypatch):
    lives, now, waits_s = iter([1] * 8 + [1000, 1]), [0.0], []

    async def run():
        if life_s := next(lives, None):
            now[0] += life_s
            raise EkidenError("it crashed")

    async def sleep(wait_s):
        waits_s.append(wait_s)

    monkeypatch.setattr(keeper, "monotonic", lambda: now[0])
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(keeper._keep_alive("decode-0", run, lambda *_: None))
    assert waits_s == [1, 2, 4, 8, 16, 32, 60, 60, 1, 2]


def test_a_group_with_an_old_secret_is_removed_though_it_cannot_be_drained(monkeypatch):
    config = Config(cluster_secret="the secret of the new controller")
    label = Label.of(config, plan_groups(config)[0])
    monkeypatch.setattr(keeper, "release", release := AsyncMock())

    async def run():
        async with local_cluster({"decode-0": checksum_runner("decode")}) as cluster:
            monkeypatch.setattr(channels, "_credentials", None)  # so that it is put back
            channels.secure(config)
            adopted = keeper.GroupKeeper(config, label, list)
            adopted.addresses = set(cluster.addresses.values())
            adopted._run_once = asyncio.Event().wait  # there is no Ray here
            adopted.leave()
            await adopted.run(lambda *_: None)

    asyncio.run(run())
    release.assert_awaited_once_with(str(label))
