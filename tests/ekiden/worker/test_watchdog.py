"""The watchdog counts naps, so these tests hand it the naps and take no time."""

import asyncio
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest

from ekiden import patience
from ekiden.core.errors import EkidenError
from ekiden.worker import watchdog

HUNG = pytest.raises(EkidenError, match="decode-0 is hung: its device has spent")


@pytest.mark.parametrize(
    ("calls", "outcome"),
    [
        pytest.param([(0.03, 11)], HUNG, id="a stuck step"),
        pytest.param([(0, 11)], HUNG, id="a stuck copy"),
        pytest.param([(30, 311)], HUNG, id="a stuck prefill"),
        pytest.param([(30, 300)], nullcontext(), id="a long prefill, on a machine ten times too slow"),
        pytest.param([(0.03, 9)] * 20, nullcontext(), id="a crawl"),
        pytest.param([(None, 600), (0.03, 9)], nullcontext(), id="an idle spell"),
    ],
)
def test_health_follows_the_devices_progress(monkeypatch, calls, outcome):
    """`calls` are the expected and the true seconds of each."""
    device = SimpleNamespace(unfinished={})

    def naps():
        for expected_s, true_s in calls:
            device.unfinished = {} if expected_s is None else {object(): expected_s}
            yield from range(int(true_s / patience.NAP_S))

    left = naps()

    async def nap(_):
        if next(left, None) is None:
            raise TimeoutError

    async def watch():
        with suppress(TimeoutError):
            await watchdog.watch_device("decode-0", device, timeout_s=10)

    monkeypatch.setattr(patience, "asyncio", SimpleNamespace(sleep=nap))
    with outcome:
        asyncio.run(watch())
