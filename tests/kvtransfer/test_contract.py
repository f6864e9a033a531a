"""One contract, for every transport."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from ekiden.config.topology import Group
from ekiden.core.errors import EkidenError, TransferError
from ekiden.core.messages import Source
from ekiden.multihost.host import Host
from ekiden.rpc.pages_pb2 import FrameRequest
from kvtransfer import dcn_transport
from tests.support.local_cluster import eventually
from tests.support.processes import free_port
from tests.support.runners import DEVICES
from tests.support.transport_contract import CHECKS, MEMBERS, PoollessRunner, check_read, lending


def both_ends(kind, **options):
    return lending(kind, Host(Group(MEMBERS), "127.0.0.1", DEVICES[:2]), **options)


@contextmanager
def contract_process(*arguments):
    command = [sys.executable, "-m", "tests.support.transport_contract", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("kind", ["grpc", "dcn", "ici"])
def test_the_contract(kind, check):
    async def run():
        async with both_ends(kind) as [(_, source), (transport, _)], asyncio.timeout(60):
            peer, link = transport.reach(source)
            assert link == kind
            await check(peer)

    asyncio.run(run())


def test_the_contract_over_ici_between_two_processes_in_both_directions_at_once():
    coordinator = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        hosts = [stack.enter_context(contract_process("check", index, coordinator)) for index in range(2)]
        for host in hosts:
            printed, _ = host.communicate(timeout=120)
            assert all(f"passed over ici: {check.__name__}" in printed for check in CHECKS)


def test_ici_reaches_another_group_over_grpc():
    async def run():
        async with both_ends("ici") as [(_, source), _], both_ends("ici") as [(transport, _), _]:
            peer, link = transport.reach(Source("prefill-1", source.address, 0))
            assert link == "grpc"
            await check_read(peer, "plain", 0, 4)

    asyncio.run(run())


@pytest.mark.parametrize("kind", ["grpc", "dcn"])
def test_a_process_that_is_paused_or_killed_amid_reads_fails_them_and_harms_nothing(kind):
    async def run(lender, address):
        async def read_on():
            while True:
                await check_read(transport.reach(Source("other", address, 0))[0], "plain", 0, 32)
                frames.append(None)

        async def fails_after(number):
            frames.clear()
            readers = [asyncio.create_task(read_on()) for _ in range(4)]
            await eventually(lambda: len(frames) > 4)
            lender.send_signal(number)
            outcomes = await asyncio.gather(*readers, return_exceptions=True)
            assert all(isinstance(outcome, TransferError) for outcome in outcomes), outcomes
            await check_read(transport.reach(healthy)[0], "plain", 0, 32)

        frames = []
        async with both_ends(kind, timeout_s=2) as [(_, healthy), (transport, _)], asyncio.timeout(60):
            await fails_after(signal.SIGSTOP)
            lender.send_signal(signal.SIGCONT)
            await fails_after(signal.SIGKILL)

    with contract_process("lend", kind) as lender:
        asyncio.run(run(lender, lender.stdout.readline().strip()))


def test_grpc_notices_a_bit_flipped_on_the_wire():
    async def run():
        async def pipe(reader, writer):
            passed = 0
            while data := bytearray(await reader.read(1 << 16)):
                if 0 <= 500_000 - passed < len(data):
                    data[500_000 - passed] ^= 1
                passed += len(data)
                writer.write(data)
            writer.close()

        async def relay(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(*source.address.split(":"))
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True)

        async with both_ends("grpc") as [(_, source), (transport, _)]:
            proxy = await asyncio.start_server(relay, "127.0.0.1", 0)
            peer, _ = transport.reach(Source("other", f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}", 0))
            with pytest.raises(TransferError, match="checksum"):
                await peer.read("plain", 0, 32)
            proxy.close()

    asyncio.run(run())


def test_dcn_notices_a_flipped_bit():
    class Flipping:
        def __init__(self, server):
            self._server, self.address = server, server.address

        def await_pull(self, key, arrays, deadline):
            bits = arrays[0]
            flipped = bits.at[0, 1, 1, 1, 7, 9].set(bits[0, 1, 1, 1, 7, 9] ^ 0x8000)
            self._server.await_pull(key, [flipped, arrays[1]], deadline)

    async def run():
        async with both_ends("dcn") as [(lender, source), (transport, _)]:
            lender._server = Flipping(lender._server)
            with pytest.raises(TransferError, match="checksum"):
                await transport.reach(source)[0].read("plain", 0, 1)

    asyncio.run(run())


def test_dcn_lets_go_of_a_frame_that_nobody_collects():
    async def run():
        async with both_ends("dcn", timeout_s=1) as [(lender, _), (transport, _)]:
            kept, dropped = [
                await lender.Display(FrameRequest(lease="plain", count=1), None) for _ in range(2)
            ]
            await transport._collect(kept, 1)
            await asyncio.sleep(1.3)
            with pytest.raises(TransferError, match="no frame came"):
                await transport._collect(dropped, 1)

    asyncio.run(run())


def test_dcn_refuses_to_listen_on_every_address():
    with pytest.raises(EkidenError, match="no authentication"):
        dcn_transport.DcnTransport(PoollessRunner(DEVICES[0]), DEVICES[0], "0.0.0.0", 1)
