"""Joining a `jax.distributed` runtime, and comparing notes with its other hosts during start-up."""

import socket
from collections.abc import Iterable

import jax

# JAX has no public way to choose the address that CPU collectives listen on, nor to use its own store.
from jax._src import distributed, xla_bridge
from jax.extend.backend import register_backend_factory
from jaxlib import _jax

from ekiden.config.topology import Group
from ekiden.core.errors import EkidenError
from ekiden.core.settings import Hardware
from ekiden.runner.devices import claim_devices

_JOIN_TIMEOUT_S = 600
_HEARTBEAT_TIMEOUT_S = 15  # a backstop: once the post is open, it notices a lost host sooner
_SHARE_TIMEOUT_MS = 24 * 3600 * 1000  # another host may be loading weights, and if it dies we are told


def join_runtime(
    hardware: Hardware, group: Group, host: str, index: int, coordinator: str
) -> list[jax.Device]:
    """Wait for the group's other processes, and give all their devices, host by host.

    From here on a host is known by `jax.process_index()`, which on a TPU follows the slice's wiring.
    """
    if index == 0:
        _check_can_listen(coordinator)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        coordinator,
        group.hosts,
        index,
        cluster_detection_method="deactivate",  # detection asks a cloud's metadata server
        coordinator_bind_address=coordinator,
        initialization_timeout=_JOIN_TIMEOUT_S,
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_S,
    )
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo), fail_quietly=False)

    platform = claim_devices(hardware, group.devices_per_host)[0].platform
    hosts = [jax.local_devices(process, platform) for process in range(group.hosts)]
    if (fewest := min(map(len, hosts))) < group.devices_per_host:
        raise EkidenError(
            f"{group.name} needs {group.devices_per_host} devices a host, but one has {fewest}."
        )
    return [device for devices in hosts for device in devices[: group.devices_per_host]]


def share(topic: str, value: str = "", hosts: Iterable[int] | None = None) -> list[str]:
    """What each host has to say on a topic. It waits for them all, so it is also a barrier."""
    store = distributed.global_state.client
    assert store is not None
    store.key_value_set(f"ekiden/{topic}/{jax.process_index()}", f"={value}")
    return [
        store.blocking_key_value_get(f"ekiden/{topic}/{host}", _SHARE_TIMEOUT_MS)[1:]
        for host in hosts or range(jax.process_count())
    ]


def require_same(what: str, facts: dict[str, object], hosts: Iterable[int] | None = None) -> None:
    """Hosts that differ would run different programs, and hang or give wrong tokens."""
    told = share(what, "\n".join(f"{name} = {value!r}" for name, value in facts.items()), hosts)
    for other in told[1:]:
        for one, another in zip(told[0].splitlines(), other.splitlines(), strict=False):
            if one != another:
                raise EkidenError(f"The hosts disagree on {what}: one has {one}, and another {another}.")


def _check_can_listen(address: str) -> None:
    """JAX would crash, rather than raise."""
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        raise EkidenError(f"Host 0 cannot listen on the coordinator's address {address}: {error}") from None
