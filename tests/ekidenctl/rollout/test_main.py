import asyncio
from unittest.mock import AsyncMock

import aiohttp
import pytest
import yaml

from ekidenctl.rollout import __main__ as job
from tests.support.scripted_api import serve


def test_a_router_that_refuses_the_key_is_named_and_the_key_is_not(tmp_path):
    async def ask(host):
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            cluster = object.__new__(job.Cluster)  # there is no Kubernetes here
            cluster._http, cluster._config = http, tmp_path / "access.yaml"
            cluster._list = AsyncMock(return_value=[{"status": {"podIP": host}, "metadata": {}}])
            await cluster.ready_hosts("demo")

    with serve({}, admin_key="right") as api:
        host, port = api.address
        (tmp_path / "access.yaml").write_text(yaml.safe_dump({"port": port, "admin_key": "hush"}))
        with pytest.raises(aiohttp.ClientError, match="no router answers: 401") as refused:
            asyncio.run(ask(host))
    assert "hush" not in str(refused.value)


def test_a_call_that_times_out_is_given_as_the_reason(monkeypatch):
    said = []
    monkeypatch.setattr(job, "_advance", AsyncMock(side_effect=[TimeoutError(), None]))
    monkeypatch.setattr(job, "_PERIOD_S", 0)
    monkeypatch.setattr(job.log, "info", lambda text, *_: said.append(text))
    asyncio.run(job.roll_out(None, "1"))
    assert said[0] == "Waiting: TimeoutError"
