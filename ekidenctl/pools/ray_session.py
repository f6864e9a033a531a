"""Starting Ray, or joining it."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from ekiden.core.errors import EkidenError

_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray accepts; nothing is stored there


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
    import ray
    from ray.exceptions import AuthenticationError

    try:
        if address is None:
            ray.init(
                address="local",
                namespace=namespace,
                num_cpus=0,  # or Ray would start an idle process for each core
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
        else:
            try:
                ray.init(address=address, namespace=namespace, logging_level=logging.ERROR)
            except AuthenticationError:
                raise EkidenError(
                    f"cannot join the Ray cluster at {address} without its token. Set RAY_AUTH_TOKEN; "
                    "or RAY_AUTH_MODE=disabled, for a cluster that has none."
                ) from None
            except (ConnectionError, ValueError) as error:
                raise EkidenError(f"cannot join the Ray cluster at {address}: {error}") from None
        yield
    finally:
        ray.shutdown()
