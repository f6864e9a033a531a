"""A Ray cluster of several nodes, on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",
    "RAY_worker_maximum_startup_concurrency": "4",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a-token-for-tests",
}
_SCRIPT = """
import sys
from ray.cluster_utils import Cluster
cluster, small = Cluster(), {"object_store_memory": 80 << 20, "no_monitor": True}
for devices in sys.argv[1:]:
    cluster.add_node(num_cpus=0, resources={"cpu_devices": int(devices)}, include_dashboard=False, **small)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def ray_cluster(*devices):
    """Its address. Each node declares that many `cpu_devices`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", _SCRIPT, *map(str, devices)]
    with subprocess.Popen(command, env=os.environ | RAY_ENVIRONMENT, **pipes) as nodes:
        yield nodes.stdout.readline().strip()
