import asyncio

from ekiden.scheduler.pacer import Pacer
from ekiden.worker.device import Device
from tests.support.checksum_runner import continuation
from tests.support.local_cluster import checksum_runner, local_cluster


def test_steps_are_applied_in_order_though_the_loop_hears_of_the_later_one_first(monkeypatch):
    """As it may when its thread has been off the CPU while both ended."""
    step, held, overtaken = Device.step, [], []

    def newest_first(device, *call):
        async def hear(result):
            result = await result
            if held:
                overtaken.append(asyncio.get_running_loop().call_later(0.01, held.pop().set))
            else:
                held.append(released := asyncio.Event())
                await released.wait()
            return result

        return asyncio.ensure_future(hear(step(device, *call)))

    monkeypatch.setattr(Device, "step", newest_first)
    monkeypatch.setattr(Pacer, "next_plan_s", lambda pacer, now: now if len(pacer._plans) < 2 else None)

    async def run():
        async with local_cluster({"decode-0": checksum_runner("decode")}) as cluster:
            assert (await cluster.complete([1, 2, 3], 10))[0] == continuation([1, 2, 3], 10)

    asyncio.run(run())
    assert len(overtaken) == 5
