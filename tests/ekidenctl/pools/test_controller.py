"""`ekiden serve` while its config is edited and its processes are lost. Timed workers start quickly."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

import httpx
import psutil
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.pools import PATIENCE_S, edit, pids, settle, wait_until_gone
from tests.support.processes import Deployment, free_port, wait_for
from tests.support.ray_cluster import RAY_ENVIRONMENT, ray_cluster

REPLY_TOKENS = 100
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def timed(tmp_path):
    model = write_checkpoint("qwen3", tmp_path / "model")
    return {"model": str(model), "runner": "timed", "profile": {"step": {"fixed_s": 0.02}}}


@contextmanager
def traffic(cluster):
    """Clients that never pause. Each request must be served whole."""
    stop = Event()

    def client(number):
        while True:
            *_, last = cluster.complete([5 + number] * 40, REPLY_TOKENS, **WITH_USAGE).parse()
            assert last.usage.completion_tokens == REPLY_TOKENS
            if stop.is_set():
                return

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client, number) for number in range(4)]
        try:
            yield
        finally:
            stop.set()
        for each in clients:
            each.result()


def test_the_pools_follow_the_file_and_mend_themselves_and_no_request_is_dropped(tmp_path, timed):
    with Deployment(tmp_path, **timed) as cluster:
        edit(cluster)
        process = cluster.start("serve")
        cluster.wait_until_ready(workers=2)
        with traffic(cluster):
            edit(cluster, decode={"workers": 4096})
            wait_for(lambda: "4095 more workers need about" in cluster.log())

            model = tmp_path / "model/config.json"
            hidden = model.rename(tmp_path / "hidden")
            edit(cluster, decode={"workers": 2})
            wait_for(lambda: "decode-1 has stopped, and will be restarted" in cluster.log(), PATIENCE_S)
            hidden.rename(model)
            settle(cluster, prefill=1, decode=2)

            frozen, terminated = (cluster.workers()[name]["pid"] for name in ("decode-0", "prefill-0"))
            psutil.Process(frozen).suspend()
            psutil.Process(terminated).terminate()
            settle(cluster, prefill=1, decode=2, without={frozen, terminated})
            wait_until_gone({frozen, terminated})

            before = pids(cluster)
            edit(cluster, prefill={"workers": 0}, decode={"workers": 1})
            settle(cluster, prefill=0, decode=1)
            assert pids(cluster) < before
            wait_until_gone(before - pids(cluster))
        cluster.wait_until_idle()

        family = [member.pid for member in cluster.family(process)]
        reply = cluster.complete([5], REPLY_TOKENS, **WITH_USAGE)
        process.terminate()
        assert list(reply.parse())[-1].usage.completion_tokens == REPLY_TOKENS
        assert process.wait(PATIENCE_S) == 0
        wait_until_gone(family)
        assert "Traceback" not in cluster.log()


def test_a_router_that_restarts_while_the_file_is_broken_has_the_last_good_keys(tmp_path, timed):
    def status_for(key):
        with suppress(httpx.TransportError):
            return cluster.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).status_code

    with Deployment(tmp_path, **timed, prefill={"workers": 0}, api_keys={"alice": "old"}) as cluster:
        process = cluster.start("serve")
        wait_for(lambda: "Serving test" in cluster.log(), PATIENCE_S)
        edit(cluster, api_keys={"alice": "new"})
        wait_for(lambda: "edit is in force" in cluster.log() and status_for("new") == 200)
        edit(cluster, misspelt=1)
        wait_for(lambda: "edit is ignored" in cluster.log())

        router = cluster.listener(process, cluster.config["port"])
        router.kill()
        wait_until_gone({router.pid})
        assert wait_for(lambda: status_for("old"), PATIENCE_S) == 401
        assert status_for("new") == 200
        assert cluster.log().count("edit is in force") == cluster.log().count("edit is ignored") == 1


def test_workers_outlive_the_controller_and_the_next_adopts_them_or_replaces_them(tmp_path, timed):
    first = free_port()
    keys = {
        "routers": 0,
        "worker_port": first,
        "worker_addresses": [f"127.0.0.1:{port}" for port in range(first, first + 8)],
        "prefill": {"workers": 0},
    }
    with ray_cluster(2) as address, Deployment(tmp_path, ray_address=address, **timed, **keys) as cluster:
        stranger = cluster.start("serve", env=RAY_ENVIRONMENT | {"RAY_AUTH_TOKEN": "another"})
        assert stranger.wait(PATIENCE_S) == 1
        assert "without its token" in cluster.log()
        cluster.processes.remove(stranger)

        controller = cluster.start("serve", env=RAY_ENVIRONMENT)
        cluster.start("router")
        cluster.wait_until_ready(workers=1)
        original = pids(cluster)
        with traffic(cluster):
            successor = cluster.start("serve", env=RAY_ENVIRONMENT)
            wait_for(lambda: "Another controller runs these workers" in cluster.log(), PATIENCE_S)
            controller.kill()
            wait_for(lambda: "decode-0 is adopted\n" in cluster.log(), PATIENCE_S)
            successor.terminate()
            assert successor.wait(PATIENCE_S) == 0
            assert pids(cluster) == original

            edit(cluster, transfer_timeout_s=31)
            controller = cluster.start("serve", env=RAY_ENVIRONMENT)
            settle(cluster, prefill=0, decode=1, without=original)
        last = pids(cluster)
        controller.send_signal(signal.SIGINT)
        assert controller.wait(PATIENCE_S) == 0
        wait_until_gone(original | last)
