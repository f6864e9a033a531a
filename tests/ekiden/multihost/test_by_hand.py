"""One group on three real processes: a prefill worker that spans two, and a decode worker on the third."""

import asyncio
import random
import signal
from contextlib import asynccontextmanager
from ipaddress import ip_address

import psutil
import pytest

from ekiden.config.schema import Config
from ekiden.core.errors import EkidenError
from ekiden.core.request import Sampling, token_array
from ekiden.rpc.draining import workers_behind
from ekiden.worker.command import Options, run_worker
from ekidenctl.parts import PARTS
from router.generation import Job
from tests.support.checkpoints import STOP_TOKENS, VOCAB_SIZE, write_checkpoint
from tests.support.local_cluster import LocalCluster, eventually
from tests.support.processes import Deployment, are_idle, free_port, wait_for
from tests.support.references import tiny_reference
from tests.support.runners import small_runner

REFERENCE = tiny_reference("llama")
TEXT = REFERENCE.prompt + REFERENCE.continuation
PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    pool = {"max_sequences": 2, "max_step_tokens": 16}
    config = {
        "model": str(write_checkpoint("llama", folder / "model")),
        "compile_cache": str(folder / "compiled"),
        "kv_transfer": "ici",
        "devices_per_host": 1,
        "worker_port": free_port(),
        "prefill": pool | {"tensor_parallel": 2},
        "decode": pool | {"max_step_tokens": 2},
    }
    with Deployment(folder, **config) as deployment:
        roles, coordinator = ("--role", "prefill", "--role", "decode"), f"127.0.0.1:{free_port()}"
        for index in range(3):
            deployment.start("worker", *roles, "--coordinator", coordinator, "--host-index", index)
        deployment.other_layout = small_runner(config["model"], shapes=[(16, 4)], max_step_tokens=16)
        wait_for(
            lambda: deployment.log().count("ready at") == 2 or any(p.poll() for p in deployment.processes),
            200,
        )
        yield deployment


@asynccontextmanager
async def routed(group, *roles, runners=None):
    """A router in this process, with some of the group's workers and any others."""
    cluster = LocalCluster(VOCAB_SIZE, timeout_s=30)
    try:
        for name, runner in (runners or {}).items():
            await cluster.add(name, runner, tokenizer=group.config["model"])
        ports = Config(port=group.config["port"]).port_by_hand
        cluster.addresses.update({role: f"127.0.0.1:{ports(role)}" for role in roles})
        await cluster.connected()
        workers = cluster.router.describe_workers
        await eventually(lambda: all(worker["compilations"] for worker in workers()))
        compilations = {(worker["id"], worker["compilations"]) for worker in workers()}
        yield cluster
        await eventually(lambda: are_idle(workers()))
        assert {(worker["id"], worker["compilations"]) for worker in workers()} <= compilations
    finally:
        await cluster.close()


@pytest.mark.parametrize("link", ["grpc", "ici"])
def test_pages_go_from_a_worker_of_two_processes_to_one_of_another_layout_and_back(group, link):
    async def run():
        if link == "ici":
            router = routed(group, "prefill", "decode")
        else:
            router = routed(group, "prefill", runners={"decode-0": group.other_layout})
        async with router as cluster:
            assert (await cluster.complete(TEXT[:70], 20, tenant=link))[0] == TEXT[70:90]
            assert await cluster.pulled_bytes(link) == 5 * PAGE_BYTES
            assert (await cluster.complete(TEXT[:90], 4, tenant=link))[0] == TEXT[90:]
            assert (
                await cluster.pulled_bytes(link) == (5 + 1 + 1) * PAGE_BYTES
            )  # the reply's page back, and a new one

    asyncio.run(run())


def test_a_storm_of_conversations_crosses_both_ways_amid_steps_and_cancellations(group):
    draw = random.Random(1)

    async def converse(cluster, name):
        for turn in range(6):
            tenant = f"{name} {turn}"
            if draw.random() < 0.5:
                generation = cluster.generate(TEXT[:70], 24, tenant=tenant)
                await asyncio.sleep(draw.uniform(0, 0.15))
                generation.close()
            else:
                assert (await cluster.complete(TEXT[:70], 14, tenant=tenant))[0] == TEXT[70:84]
                assert (await cluster.complete(TEXT[:84], 4, tenant=tenant))[0] == TEXT[84:88]

    async def run():
        async with routed(group, "prefill", "decode") as cluster:
            await asyncio.gather(*(converse(cluster, name) for name in "abcd"))
            assert await cluster.pulled_bytes("ici") > 50 * PAGE_BYTES
            assert await cluster.pulled_bytes("grpc") == 0

    asyncio.run(run())
    assert "recomputed" not in group.log()


def test_a_follower_draws_as_its_leader_does_under_a_grammar_and_penalties(group):
    sampling = Sampling(1, seed=3, frequency_penalty=2, repetition_penalty=1.5, logit_bias=((70, 4),))
    job = Job(token_array(TEXT[:20]), 20, sampling, STOP_TOKENS, grammar="start: /[a-f]{16}/")

    async def run(*roles, runner=None):
        async with routed(group, *roles, runners=runner and {"decode-0": runner}) as cluster:
            tokens, last = await cluster.finish(cluster.router.generate(job))
            assert last.finish == "stop"
            return tokens

    assert asyncio.run(run("prefill")) == asyncio.run(run(runner=group.other_layout))


def test_every_socket_is_on_loopback(group):
    ends = [each.laddr.ip for one in group.processes for each in psutil.Process(one.pid).net_connections()]
    assert len(ends) > 10
    assert all(ip_address(end.removeprefix("::ffff:")).is_loopback for end in ends)


def test_a_follower_says_which_workers_must_drain_before_it_goes(group):
    config = Config(**group.config)
    sockets = psutil.Process(group.processes[1].pid).net_connections()
    ports = {each.laddr.port for each in sockets if each.status == "LISTEN"}
    door = f"127.0.0.1:{min(ports.intersection(config.worker_ports))}"
    assert asyncio.run(workers_behind([door])) == set(config.default_worker_addresses())


def test_when_a_follower_stalls_the_others_exit_and_the_request_is_computed_elsewhere(group):
    """It ends the group, so it comes last."""
    leader, follower, decode = group.processes

    async def run():
        async with routed(group, "prefill", runners={"decode-0": group.other_layout}) as cluster:
            follower.send_signal(signal.SIGSTOP)
            assert (await cluster.complete(TEXT[:70], 24, tenant="stall"))[0] == TEXT[70:]
            await eventually(lambda: len(cluster.router.describe_workers()) == 1)

    asyncio.run(run())
    assert (leader.wait(20), decode.wait(20)) == (1, 1)
    assert "Host 1 of this group" in group.log()
    follower.kill()


@pytest.mark.parametrize(
    ("per_host", "options", "reason"),
    [
        (1, ("127.0.0.1", None, None, None), "span 2 hosts"),
        (1, ("127.0.0.1", None, "127.0.0.1:9", 2), "from 0 to 1"),
        (1, ("127.0.0.1", None, "nowhere", 0), "must be HOST:PORT"),
        (2, ("127.0.0.1", None, "127.0.0.1:9", 0), "fit on one"),
    ],
)
def test_options_that_do_not_suit_the_topology_are_refused(tmp_path, per_host, options, reason):
    (path := tmp_path / "ekiden.yaml").write_text(
        f"devices_per_host: {per_host}\ndecode: {{tensor_parallel: 2}}"
    )
    with pytest.raises(EkidenError, match=reason):
        run_worker(["decode"], Options(path, *options), PARTS)
