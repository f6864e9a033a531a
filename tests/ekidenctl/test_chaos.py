"""Requests under random faults, against the real processes of `ekiden serve`.

The long form is `pytest -s tests/ekidenctl/test_chaos.py --chaos-requests 1000 --chaos-seed N`.
"""

import asyncio
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from contextlib import suppress

import httpx
import psutil
import pytest

from ekiden.core.settings import ROLES
from tests.support.chaos import Clients, make_requests
from tests.support.pools import edit
from tests.support.processes import SHORT_OF_PAGES, Deployment, are_idle, wait_for

ROUND = 20  # requests for each fault
PATIENCE_S = 280


class Faults:
    """A fault that ends a worker returns once the first router has seen it go."""

    KINDS = ("kill", "freeze", "pause", "terminate", "scale", "kill_router")

    def __init__(self, cluster, rng):
        self.counts, self.noticed_s = Counter(), defaultdict(list)
        self._cluster, self._rng, self._deck = cluster, rng, []

    def draw(self):
        """The next fault. A drain waits for restarts, so that streams have somewhere to move to."""

        def streams_can_move():
            states = [(worker["role"], worker["state"]) for worker in self._cluster.workers().values()]
            return states.count(("decode", "ready")) >= 2

        self._deck = self._deck or self._rng.sample(self.KINDS, len(self.KINDS))
        self.counts[kind := self._deck.pop()] += 1
        if kind in ("terminate", "scale"):
            wait_for(streams_can_move, PATIENCE_S)
        return getattr(self, kind)

    def kill(self):
        self._lose("kill", psutil.Process.kill)

    def freeze(self):
        self._lose("freeze", psutil.Process.suspend)

    def terminate(self):
        self._lose("terminate", psutil.Process.terminate, roles={"decode"})

    def pause(self):
        with suppress(psutil.NoSuchProcess):
            (victim := self._victim()).suspend()
            time.sleep(self._rng.uniform(0.2, 3))
            victim.resume()

    def scale(self):
        role, sizes = self._rng.choice([("decode", {2, 3}), ("decode", {2, 3}), ("prefill", {1, 2})])
        workers = self._rng.choice(sorted(sizes - {self._cluster.config[role]["workers"]}))
        edit(self._cluster, **{role: SHORT_OF_PAGES | {"workers": workers}})

    def kill_router(self):
        serve, port = self._cluster.processes[0], self._cluster.config["port"] + 1
        wait_for(lambda: self._cluster.listener(serve, port), PATIENCE_S).kill()

    def _lose(self, kind, harm, roles=ROLES):
        with suppress(psutil.NoSuchProcess):
            harm(victim := self._victim(roles))
            began_s = time.monotonic()
            wait_for(
                lambda: all(w["pid"] != victim.pid for w in self._cluster.workers().values()), PATIENCE_S
            )
            self.noticed_s[kind].append(time.monotonic() - began_s)

    def _victim(self, roles=ROLES):
        """A busy worker, if one turns up soon."""

        def candidates():
            busy = time.monotonic() < until_s
            workers = [worker for worker in self._cluster.workers().values() if worker["role"] in roles]
            pids = {worker["pid"] for worker in workers if worker["running"] or not busy}
            return [process for process in self._family() if process.pid in pids]

        time.sleep(self._rng.uniform(0, 0.3))
        until_s = time.monotonic() + 2
        return self._rng.choice(wait_for(candidates, PATIENCE_S))

    def _family(self):
        return self._cluster.family(self._cluster.processes[0])


async def storm(cluster, clients, faults, rounds, rng):
    """A request lives through two faults at most. A third in a row would pass for its own doing."""
    earlier = []
    try:
        for number in range(1, rounds + 1):
            strike = await asyncio.to_thread(faults.draw)
            sent = [asyncio.create_task(clients.send(random.Random(rng.random()))) for _ in range(ROUND)]
            await asyncio.to_thread(strike)
            rests = number % 5 == 0 or number == rounds  # or a later kill might hide a leak
            await asyncio.wait_for(asyncio.gather(*earlier, *(sent if rests else [])), PATIENCE_S)
            earlier = sent
            if rests:
                await asyncio.to_thread(cluster.wait_until_idle)
    finally:
        await clients.close()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.timeout(0)  # each wait has a limit of its own, and the long form has many
def test_under_random_faults_no_request_hangs_or_is_wrong_and_nothing_is_left(tmp_path, tiny, pytestconfig):
    seed, rounds = pytestconfig.getoption("chaos_seed"), -(-pytestconfig.getoption("chaos_requests") // ROUND)
    config = tiny | {
        "routers": 2,
        "prefill": SHORT_OF_PAGES | {"workers": 1},
        "decode": SHORT_OF_PAGES | {"workers": 2},
        "transfer_timeout_s": 3600,  # so that expiry hides no lease
        "restart_wait_s": 3600,
    }
    with Deployment(tmp_path, **config) as cluster:
        cluster.start("serve")
        cluster.wait_until_ready(workers=3)
        requests, port = make_requests(), cluster.config["port"]
        replies = [cluster.complete(**request).parse().choices[0].text for request in requests]
        clients, faults = Clients([port, port + 1], requests, replies), Faults(cluster, random.Random(seed))
        asyncio.run(storm(cluster, clients, faults, rounds, random.Random(seed)))

        def second_router_is_back():
            with suppress(httpx.TransportError):
                workers = cluster.http.get(f"http://127.0.0.1:{port + 1}/admin/cluster").json()["workers"]
                return workers and are_idle(workers)

        wait_for(second_router_is_back, PATIENCE_S)
        pulled_bytes, log = cluster.pulled_bytes("grpc"), cluster.log()

    print(dict(clients.counts), dict(faults.counts), f"{pulled_bytes:.0f} bytes pulled", sep="\n")
    for event in ("moves", "recoveries"):
        print(f"{event}:", sum(map(int, re.findall(rf'"{event}":(\d+)', log))))
    for kind, times_s in faults.noticed_s.items():
        print(
            f"{kind}: gone after a median of {statistics.median(times_s):.2f} s, at most {max(times_s):.2f} s"
        )
    assert sum(clients.counts[end] for end in ("greedy", "seeded", "cancelled")) == rounds * ROUND
    assert min(clients.counts["greedy"], clients.counts["seeded"], pulled_bytes) > 0
    assert "Traceback" not in log
