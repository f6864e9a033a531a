"""What every transport must do, as checks on a `Peer` whose far end is a `ScriptedLender`.

Run as a program, it is one host with such a lender:

    python -m tests.support.transport_contract lend KIND
    python -m tests.support.transport_contract check HOST_INDEX COORDINATOR
"""

import asyncio
import os
import random
import sys
import zlib
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from ekiden.cache.leases import Offer
from ekiden.config.schema import Config
from ekiden.config.topology import Group, Member
from ekiden.core.errors import TransferError
from ekiden.core.layout import CacheLayout
from ekiden.core.messages import Source
from ekiden.multihost.agreement import share
from ekiden.rpc.channels import open_server
from ekiden.runner.compiler import count_compilations
from ekiden.worker.process import Site, open_host
from kvtransfer.choice import make_transports

LAYOUT = CacheLayout(
    layers=2, kv_heads=2, head_dim=256, page_size=16, dtype="bfloat16"
)  # frames of up to 2 MiB
MEMBERS = (Member("prefill-0", "prefill", 1), Member("decode-0", "decode", 1))
HASHES = [bytes([index]) * 32 for index in range(5)]


def expected_bits(lease_id, first, count):
    """Any bits at all, so NaNs, subnormals and negative zeros too."""
    generator = np.random.default_rng([zlib.crc32(lease_id.encode()), first])
    return generator.integers(0, 1 << 16, LAYOUT.frame_shape(count), np.uint16)


async def check_read(peer, lease_id, first, count):
    frame = await peer.read(lease_id, first, count)
    bits = await asyncio.to_thread(np.asarray, frame)
    assert np.array_equal(bits, expected_bits(lease_id, first, count))


class ScriptedLender:
    """A lease's id says how it behaves. Frames from an odd page are on the host, as the host tier's are."""

    def __init__(self, device):
        self._device = device
        self._open = 0

    async def lease(self, lease_id, hashes):
        if lease_id == "census":
            yield Offer(self._open, True)
            return
        self._open += 1
        try:
            yield Offer(1, False)
            if lease_id == "expires":
                raise TransferError("the lease has ended")
            yield Offer(sum(mine == theirs for mine, theirs in zip(HASHES, hashes, strict=True)), True)
            await asyncio.Event().wait()
        finally:
            self._open -= 1

    async def read(self, lease_id, first, count):
        if lease_id == "expires":
            raise TransferError("the lease has ended")
        if lease_id == "stalls":
            await asyncio.Event().wait()
        frame = expected_bits(lease_id, first, count)
        return frame if first % 2 else jax.device_put(frame, self._device)


class PoollessRunner:
    info = SimpleNamespace(identity=SimpleNamespace(layout=LAYOUT))

    def __init__(self, device):
        self._device = device

    def read_pages(self, pages):
        return jax.device_put(np.zeros(LAYOUT.frame_shape(len(pages)), LAYOUT.frame_dtype), self._device)

    def write_pages(self, pages, frame):
        return lambda: None


@asynccontextmanager
async def lending(kind, host, timeout_s=30):
    """For each worker that the host leads: its transport, and how others name it."""
    host.runners.update({member: PoollessRunner(host.devices_of(member)[0]) for member in host.led})
    config = Config(kv_transfer=kind, transfer_timeout_s=timeout_s)
    transports = await asyncio.to_thread(make_transports, config, host)
    servers, ends = [], []
    for member, transport in transports.items():
        server, address = open_server("127.0.0.1", 0)
        transport.attach(member.id, server, ScriptedLender(host.devices_of(member)[0]), LAYOUT)
        await server.start()
        servers.append(server)
        ends.append((transport, Source(member.id, address, 0)))
    try:
        yield ends
    finally:
        for server, transport in zip(servers, transports.values(), strict=True):
            await transport.close()
            await server.stop(None)


async def frames_of_every_size_arrive_bit_for_bit_with_nothing_compiled(peer):
    compilations = count_compilations()
    for count in LAYOUT.frame_sizes:
        for first in (0, 1):
            await check_read(peer, "plain", first, count)
    assert count_compilations() == compilations


async def a_lease_reports_progress_and_ends_when_closed(peer):
    async def open_leases():
        async with aclosing(peer.lease("census", [])) as offers:
            return (await anext(offers)).pages

    async with aclosing(peer.lease("plain", HASHES)) as offers:
        assert [await anext(offers), await anext(offers)] == [Offer(1, False), Offer(5, True)]
        assert await open_leases() == 1
    while await open_leases():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def an_expired_lease_is_a_transfer_error_with_the_reason(peer):
    with pytest.raises(TransferError, match="has ended"):
        await peer.read("expires", 0, 1)
    with pytest.raises(TransferError, match="has ended"):
        async for _ in peer.lease("expires", HASHES):
            pass
    await check_read(peer, "plain", 0, 1)


async def a_stalled_read_holds_up_no_other_and_can_be_cancelled(peer):
    stalled = asyncio.create_task(peer.read("stalls", 0, 1))
    await check_read(peer, "plain", 0, 2)
    assert stalled.cancel()
    await asyncio.wait([stalled])
    await check_read(peer, "plain", 2, 2)


async def a_storm_of_overlapping_and_cancelled_reads_mixes_nothing_up(peer):
    draw = random.Random(0)
    outcomes = []

    async def reader(name):
        for first in range(20):
            read = asyncio.create_task(check_read(peer, name, first, draw.choice([1, 1, 2, 8])))
            if draw.random() < 0.4:
                await asyncio.sleep(draw.choice([0, 0.001, 0.004, 0.01]))
                read.cancel()
            await asyncio.wait([read])
            outcomes.append("cancelled" if read.cancelled() else read.result())

    await asyncio.gather(*(reader(f"reader {index}") for index in range(8)))
    assert outcomes.count("cancelled") > 10
    assert outcomes.count(None) > 80


CHECKS = [
    frames_of_every_size_arrive_bit_for_bit_with_nothing_compiled,
    a_lease_reports_progress_and_ends_when_closed,
    an_expired_lease_is_a_transfer_error_with_the_reason,
    a_stalled_read_holds_up_no_other_and_can_be_cancelled,
    a_storm_of_overlapping_and_cancelled_reads_mixes_nothing_up,
]


async def lend(kind):
    async with asyncio.TaskGroup() as tasks:
        host = await open_host(Config(hardware="cpu"), Group(MEMBERS[:1]), Site("127.0.0.1", {}, 1), tasks)
        async with lending(kind, host) as [(_, source)]:
            print(source.address, flush=True)
            await asyncio.Event().wait()


async def check_each_other(index, coordinator):
    """Two hosts of one runtime run the checks at once, so frames cross in both directions."""
    async with asyncio.TaskGroup() as tasks:
        site = Site("127.0.0.1", {}, 1, int(index), coordinator)
        host = await open_host(Config(hardware="cpu"), Group(MEMBERS, hosts=2), site, tasks)
        async with lending("ici", host) as [(transport, own)]:
            other = 1 - host.index
            addresses = await asyncio.to_thread(share, "addresses", own.address)
            peer, link = transport.reach(Source(MEMBERS[other].id, addresses[other], 0))
            for check in CHECKS:
                await check(peer)
                print(f"passed over {link}: {check.__name__}", flush=True)
            await asyncio.to_thread(share, "done")
            os._exit(0)


if __name__ == "__main__":
    asyncio.run({"lend": lend, "check": check_each_other}[sys.argv[1]](*sys.argv[2:]))
