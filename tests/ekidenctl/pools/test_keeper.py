import asyncio

from ekiden.core.errors import EkidenError
from ekidenctl.pools import keeper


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
