"""Whether this machine can hold a config's workers, since a Ray of our own cannot grow."""

from collections.abc import Sequence
from contextlib import suppress

import psutil
import ray

from ekiden.config.schema import Config
from ekiden.config.topology import Group, plan_groups
from ekiden.core.errors import EkidenError
from ekidenctl.pools.resources import chip_resource, count_chips

_GIB = 1 << 30
_LEAST_WORKER_BYTES = 200 << 20  # Python, Ray and JAX, with no model


def check_chips(config: Config, running: Sequence[Group] = ()) -> None:
    groups, resource = plan_groups(config), chip_resource(config)
    spans_hosts = next((group for group in groups if group.hosts > 1), None)
    if spans_hosts and resource == "TPU" and config.hardware == "auto":
        raise EkidenError(f"{spans_hosts.name} needs a TPU slice, so `hardware` must name the chip.")
    if resource is None or config.ray_address:
        return
    if spans_hosts:
        raise EkidenError(
            f"{spans_hosts.name} spans {spans_hosts.hosts} hosts. Set `ray_address` to a cluster's."
        )
    needed = sum(count_chips(config, group) for group in groups)
    if config.kv_transfer == "ici" and running and running[0].devices != groups[0].devices:
        needed += count_chips(config, running[0])  # which serves until a group of the new shape is ready
    if needed > (present := int(ray.cluster_resources().get(resource, 0))):
        raise EkidenError(
            f"the workers need {needed} {resource} chips, and this machine has {present}. "
            "Lower `workers`, `tensor_parallel` or `data_parallel` "
            "(`prefill.workers: 0` serves from one pool), or set `hardware: cpu`."
        )


def check_memory(more_workers: int, pids: Sequence[int]) -> None:
    """A new worker is taken to need as much as those that run here now, on average."""
    held_bytes = 0
    for pid in set(pids):
        with suppress(psutil.NoSuchProcess):
            held_bytes += psutil.Process(pid).memory_info().rss
    needed_bytes = more_workers * max(_LEAST_WORKER_BYTES, held_bytes / max(1, len(pids)))
    if needed_bytes > (free_bytes := psutil.virtual_memory().available):
        raise EkidenError(
            f"{more_workers} more workers need about {needed_bytes / _GIB:.1f} GiB of memory, "
            f"and this machine has {free_bytes / _GIB:.1f} free."
        )
