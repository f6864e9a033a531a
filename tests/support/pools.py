"""Editing a running deployment's config, and waiting for its pools to follow."""

from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil
import yaml

from tests.support.processes import wait_for

PATIENCE_S = 200


def edit(cluster, **keys):
    """As the kubelet updates a ConfigMap: the file is a link through `..data`, which is swapped."""
    cluster.config |= keys
    version = Path(mkdtemp(prefix="..", dir=cluster.folder))
    (version / cluster.path.name).write_text(yaml.safe_dump(cluster.config))
    for link, target in (("..data", version.name), (cluster.path.name, f"..data/{cluster.path.name}")):
        (cluster.folder / "new").symlink_to(target)
        (cluster.folder / "new").replace(cluster.folder / link)


def pids(cluster):
    return {worker["pid"] for worker in cluster.workers().values()}


def settle(cluster, prefill, decode, without=frozenset()):
    """Wait until just these workers are there, all ready, and none of them is among the pids `without`."""
    wanted = [("decode", "ready")] * decode + [("prefill", "ready")] * prefill

    def settled():
        workers = cluster.workers().values()
        states = sorted((worker["role"], worker["state"]) for worker in workers)
        return states == wanted and without.isdisjoint(worker["pid"] for worker in workers)

    wait_for(settled, PATIENCE_S)


def wait_until_gone(pids):
    def is_alive(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(is_alive, pids)), PATIENCE_S)
