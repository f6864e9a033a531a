"""Real runners of different layouts, behind real workers, against transformers' tokens."""

import asyncio

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ekiden.core.errors import TransferError
from ekiden.runner.compiler import count_compilations
from ekiden.worker.lender import Lender
from tests.support.checkpoints import write_checkpoint
from tests.support.references import tiny_reference
from tests.support.runners import small_runner
from tests.support.transport_pair import KINDS, OWN_DEVICES, pair

REFERENCE = tiny_reference("llama")


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    model = write_checkpoint("llama", tmp_path_factory.mktemp("tiny"))
    sizes = {"max_step_tokens": 16, "max_context": 128, "page_size": 4, "kv_cache_gib": 2**-13}
    return {size: small_runner(model, own, [(16, 4)], **sizes) for size, own in OWN_DEVICES.items()}


@pytest.mark.parametrize(("prefill", "decode"), [(1, 4), (4, 1), (2, 4)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hand_off_and_the_next_turn_give_the_reference_tokens(runners, kind, prefill, decode):
    async def run():
        async with pair(runners, kind, prefill, decode) as cluster:
            compilations, layout = count_compilations(), runners[1].info.identity.layout
            assert (await cluster.complete(REFERENCE.prompt, 20))[0] == REFERENCE.continuation[:20]
            assert await cluster.pulled_bytes(kind) == 18 * layout.page_bytes  # 70 tokens

            # The prefill worker fetches pages 17 to 21 of the reply, and sends back only page 22.
            tokens, _ = await cluster.complete(REFERENCE.prompt + REFERENCE.continuation[:20], 4)
            assert tokens == REFERENCE.continuation[20:]
            assert await cluster.pulled_bytes(kind) == (18 + 5 + 1) * layout.page_bytes
            assert count_compilations() == compilations

    asyncio.run(run())


@pytest.mark.parametrize(("source", "receiver"), [(1, 4), (4, 2)])
def test_ici_within_a_host_makes_no_host_copy(runners, source, receiver, monkeypatch):
    """JAX's transfer guard ignores a CPU's arrays, so this watches the property that it guards."""
    array_type, copied = type(jax.device_put(0)), []
    value = array_type._value
    monkeypatch.setattr(
        array_type, "_value", property(lambda array: copied.append(array.ndim) or value.fget(array))
    )
    written = []
    write = runners[receiver].write_pages
    monkeypatch.setattr(
        runners[receiver], "write_pages", lambda *call: written.append(call[1]) or write(*call)
    )

    async def run():
        async with pair(runners, "ici", source, receiver) as cluster:
            copied.clear()
            written.clear()
            assert (await cluster.complete(REFERENCE.prompt, 4))[0] == REFERENCE.continuation[:4]

    asyncio.run(run())
    assert written
    assert all(isinstance(frame, jax.Array) for frame in written)
    assert 6 not in copied  # a frame's rank
    by_heads = NamedSharding(Mesh(np.array(OWN_DEVICES[2]), ("heads",)), P(None, None, "heads"))
    jax.device_put(runners[4].read_pages([0]), by_heads)  # JAX does this one through the host
    assert 6 in copied


@pytest.mark.parametrize("fault", ["expires", "stalls"])
@pytest.mark.parametrize("kind", KINDS)
def test_pages_that_stop_coming_are_recomputed(runners, kind, fault, monkeypatch):
    read = Lender.read

    async def faulty(lender, lease_id, first, count):
        if first + count > 8:
            await asyncio.sleep(3600 if fault == "stalls" else 0.1)
            raise TransferError("the lease has ended")
        return await read(lender, lease_id, first, count)

    monkeypatch.setattr(Lender, "read", faulty)

    async def run():
        async with pair(runners, kind, 1, 2, timeout_s=0.5) as cluster:
            assert (await cluster.complete(REFERENCE.prompt, 24))[0] == REFERENCE.continuation
            assert await cluster.pulled_bytes(kind) <= 8 * runners[1].info.identity.layout.page_bytes

    asyncio.run(run())
