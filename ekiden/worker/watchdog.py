"""Ends a worker that is stuck, so that whatever started it starts another.

Time is counted in naps, not read from a clock, so a process that was paused is not taken for stuck.
"""

import asyncio
import faulthandler
import logging
import os
import threading

from ekiden.core.errors import EkidenError
from ekiden.worker.device import Device

log = logging.getLogger(__name__)

_NAP_S = 0.25
_SLOWDOWN = 10  # a step may take this many times as long as predicted, on top of the timeout


async def watch_device(worker_id: str, device: Device, timeout_s: float) -> None:
    """Until cancelled. The device works in order, so the oldest call is the one that it is on."""
    watched, waited_s = None, 0.0
    while True:
        await asyncio.sleep(_NAP_S)
        oldest = next(iter(device.unfinished), None)
        watched, waited_s = oldest, waited_s + _NAP_S if oldest is watched else 0
        if oldest and waited_s > timeout_s + _SLOWDOWN * (expected_s := device.unfinished[oldest]):
            raise EkidenError(
                f"{worker_id} is hung: its device has spent {waited_s:.0f} s on work that should take "
                f"{expected_s:.2f} s. If it is only slow, raise `hang_timeout_s`."
            )


async def watch_event_loop(timeout_s: float) -> None:
    """Until cancelled. Nothing can be raised on a loop that is stuck, so a thread ends the process."""
    turned, ended = threading.Event(), threading.Event()

    def watch() -> None:
        waited_s = 0.0
        while not ended.wait(_NAP_S):
            waited_s = 0 if turned.is_set() else waited_s + _NAP_S
            turned.clear()
            if waited_s > timeout_s:
                log.error("This worker is hung: its event loop has stood still for %.0f s, here:", waited_s)
                faulthandler.dump_traceback()
                os._exit(1)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        while True:
            turned.set()
            await asyncio.sleep(_NAP_S)
    finally:
        ended.set()
