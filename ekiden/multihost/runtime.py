"""Joining a `jax.distributed` runtime."""

import socket

import jax

# JAX has no public way to choose the address that CPU collectives listen on.
from jax._src import distributed, xla_bridge
from jax.extend.backend import register_backend_factory
from jaxlib import _jax

from ekiden.config.topology import Group
from ekiden.core.errors import EkidenError
from ekiden.core.settings import Hardware
from ekiden.runner.devices import claim_devices

_JOIN_TIMEOUT_S = 600
_HEARTBEAT_TIMEOUT_S = 15  # a backstop: once the post is open, it notices a lost host sooner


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


def _check_can_listen(address: str) -> None:
    """JAX would crash, rather than raise."""
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        raise EkidenError(f"Host 0 cannot listen on the coordinator's address {address}: {error}") from None
