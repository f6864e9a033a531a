"""Starting Ray, or joining it."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO

from ekiden.core.errors import EkidenError

_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray accepts; nothing is stored there


class RequestLinesOnly(StringIO):
    """Ray prints the routers' request log to stdout, and among it its own notices, such as of a death."""

    def __init__(self) -> None:
        super().__init__()
        self._stdout = sys.stdout

    def write(self, text: str) -> int:
        if text != "\n":  # `print` writes a line and its end apart, and two threads print
            stream = self._stdout if text.startswith("{") else sys.stderr
            stream.write(text + "\n")
            stream.flush()
        return len(text)


@contextmanager
def ray_session(address: str | None, namespace: str) -> Iterator[None]:
    """With no address, a Ray of our own, which ends with the session. Ray must not be imported before."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # which would also probe cloud metadata addresses
    os.environ["RAY_DEDUP_LOGS"] = "0"
    os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"  # so that a request's line stays JSON
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    if address is None:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  (or any busy process starves the workers)
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps every port on loopback, on Linux too
        # Ray starts as many processes at once as it is told of CPUs, which would be one.
        os.environ["RAY_worker_maximum_startup_concurrency"] = str(os.cpu_count())  # noqa: SIM112
    import ray

    try:
        if address is None:
            _start(namespace)
        else:
            _join(address, namespace)
        with redirect_stdout(RequestLinesOnly()):
            yield
    finally:
        ray.shutdown()


def _start(namespace: str) -> None:
    import ray
    from ray._private.node import Node

    # `ray.init` has no option to leave out the autoscaler, which has no nodes to add here, or the dashboard's
    # server, which is left with usage statistics to send. They would take 190 MiB, and the second is awaited.
    Node.start_monitor = Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign, assignment]
    ray.init(
        address="local",
        namespace=namespace,
        num_cpus=0,  # or Ray would start an idle process for each core
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
    )


def _join(address: str, namespace: str) -> None:
    import ray
    from ray.exceptions import AuthenticationError

    try:
        ray.init(address=address, namespace=namespace, logging_level=logging.ERROR)
    except AuthenticationError:
        raise EkidenError(
            f"cannot join the Ray cluster at {address} without its token. Set RAY_AUTH_TOKEN; "
            "or RAY_AUTH_MODE=disabled, for a cluster that has none."
        ) from None
    except (ConnectionError, ValueError) as error:
        raise EkidenError(f"cannot join the Ray cluster at {address}: {error}") from None
