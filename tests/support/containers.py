"""Containers' commands as processes. Each has an address on the private loopback of scripts/isolated.sh."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

_addresses = (f"127.0.1.{number}" for number in count(1))
_HOSTS_BYTES = 4000


def new_address():
    assert "HOSTS_FILE" in os.environ, "run this with `make test-deploy`"
    return next(_addresses)


def publish(names):
    """Make each name resolve to its addresses. One write of a fixed size, so no reader sees half."""
    lines = [f"{address} {name}" for name, addresses in names.items() for address in addresses]
    with Path(os.environ["HOSTS_FILE"]).open("r+b", buffering=0) as hosts:
        hosts.write("\n".join(["127.0.0.1 localhost", *lines, ""]).encode().ljust(_HOSTS_BYTES, b"\n"))


class Container:
    """The command is process 1 of its own namespace, so all that it started ends with it."""

    def __init__(self, command, address, env, home, log):
        self._log = log
        self._home = home
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        self._env = {"PATH": path, "HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"} | env
        self._env["RESOLV_HOST_CONF"] = os.environ["RESOLV_HOST_CONF"]
        apart = ["unshare", "--pid", "--uts", "--mount-proc", "--kill-child"]
        # Two Ray nodes that start at once in one folder take the same name for a socket.
        own_folder = 'mount --bind "$HOME" "$RAY_TMPDIR" && ' if "RAY_TMPDIR" in env else ""
        script = f'{own_folder}hostname "$0" && exec "$@"'
        self.process = self.exec([*apart, "sh", "-c", script, address, *command])

    def exec(self, command):
        with self._log.open("a") as log:
            where = {"cwd": self._home, "start_new_session": True}
            return subprocess.Popen(command, env=self._env, stdout=log, stderr=log, **where)

    def stop(self, grace_s):
        with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            for first in psutil.Process(self.process.pid).children():
                first.send_signal(signal.SIGTERM)
            self.process.wait(grace_s)
        return self.kill()

    def kill(self):
        self.process.kill()
        return self.process.wait()
