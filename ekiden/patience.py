"""Telling that something is stuck.

Time is counted in naps, not read from a clock, so a pause of this process is held against nobody.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

NAP_S = 0.25


async def until_stuck(progress: Callable[[], T], patience_s: Callable[[T], float]) -> float:
    """Returns once `progress` has given one value for as long as that value is allowed, and says how long."""
    last, still_s = progress(), 0.0
    while still_s < patience_s(last):
        await asyncio.sleep(NAP_S)
        before, last = last, progress()
        still_s = still_s + NAP_S if last == before else 0
    return still_s
