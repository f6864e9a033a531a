"""What every Ekiden process does at its edge: logs, errors and signals."""

import asyncio
import ctypes
import gc
import logging
import resource
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import uvloop

from ekiden.core.errors import EkidenError

_PACKAGES = ("ekiden", "ekidenctl", "router", "kvtransfer")


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for name in _PACKAGES:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except* EkidenError as errors:
        sys.exit(f"ekiden: {first_error(errors)}")


def first_error(error: BaseException) -> BaseException:
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def run_until_signalled(
    main: Coroutine[Any, Any, None], on_sigterm: Callable[[], object] | None = None
) -> None:
    """Ctrl-C and a closed terminal cancel `main`, which then cleans up. By default SIGTERM does too."""

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        if on_sigterm:
            loop.add_signal_handler(signal.SIGTERM, on_sigterm)
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(supervise())


def catch_sigterm() -> Future[None]:
    """For a process whose main thread runs no event loop of ours. Call it on that thread."""
    terminated: Future[None] = Future()
    signal.signal(signal.SIGTERM, lambda *_: fulfil(terminated))
    return terminated


def fulfil(future: Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def allow_many_connections() -> None:
    """Each stream holds a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def return_free_heap() -> None:
    """glibc keeps what compiling and loading have freed, up to hundreds of MiB, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def settle_garbage_collector() -> None:
    """Call when start-up is over. A full collection would otherwise walk all it left, between two tokens."""
    gc.collect()
    gc.freeze()
