"""Ends a worker that is stuck, so that whatever started it starts another."""

import asyncio
import faulthandler
import logging
import math
import os
import threading

from ekiden.core.errors import EkidenError
from ekiden.patience import NAP_S, until_stuck
from ekiden.worker.device import Device

log = logging.getLogger(__name__)

_SLOWDOWN = 10  # a step may take this many times as long as predicted, on top of the timeout


async def watch_device(worker_id: str, device: Device, timeout_s: float) -> None:
    """Until cancelled. The device works in order, so the oldest call is the one that it is on."""
    waited_s = await until_stuck(
        lambda: next(iter(device.unfinished), None),
        lambda oldest: timeout_s + _SLOWDOWN * device.unfinished[oldest] if oldest else math.inf,
    )
    raise EkidenError(
        f"{worker_id} is hung: its device has spent {waited_s:.0f} s on work that should take "
        f"{next(iter(device.unfinished.values())):.2f} s. If it is only slow, raise `hang_timeout_s`."
    )


async def watch_event_loop(timeout_s: float) -> None:
    """Until cancelled. Nothing can be raised on a loop that is stuck, so a thread ends the process."""
    turns, ended = 0, False

    def watch() -> None:
        waited_s = asyncio.run(until_stuck(lambda: turns, lambda _: 0 if ended else timeout_s))
        if not ended:
            log.error("This worker is hung: its event loop has stood still for %.0f s, here:", waited_s)
            faulthandler.dump_traceback()
            os._exit(1)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        while True:
            turns += 1
            await asyncio.sleep(NAP_S)
    finally:
        ended = True
