import socket
import subprocess
import sys

import pytest

from ekiden.config.topology import Group, Member
from ekiden.core.errors import EkidenError
from ekiden.multihost.runtime import join_runtime
from tests.support.processes import free_port

HOST = """
import sys
from ekiden.config.topology import Group, Member
from ekiden.core.errors import EkidenError
from ekiden.multihost.agreement import require_same
from ekiden.multihost.runtime import join_runtime
from ekiden.runner.memory import free_device_bytes, host_limit_bytes

index, coordinator = int(sys.argv[1]), sys.argv[2]
group = Group((Member("decode-0", "decode", 4),), hosts=2)
devices = join_runtime("cpu", group, "127.0.0.1", index, coordinator)
print([device.process_index for device in devices])
free = free_device_bytes(devices, engines_on_host=[1, 8][index])
print(free, free < host_limit_bytes() / 8)
try:
    require_same("the config", {"dtype": "auto", "page_size": 16 << index})
except EkidenError as error:
    print(error)
"""


def test_hosts_settle_on_the_least_memory_and_name_what_they_disagree_on():
    coordinator = f"127.0.0.1:{free_port()}"
    hosts = [
        subprocess.Popen([sys.executable, "-c", HOST, index, coordinator], stdout=subprocess.PIPE, text=True)
        for index in "01"
    ]
    try:
        first, second = (host.communicate(timeout=60)[0].splitlines() for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first == second
    assert first[0] == "[0, 0, 1, 1]"
    assert first[1].endswith("True")
    assert first[2].endswith("one has page_size = 16, and another page_size = 32.")


def test_a_taken_coordinator_port_is_a_plain_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(EkidenError, match="cannot listen"):
        group = Group((Member("decode-0", "decode", 2),), hosts=2)
        join_runtime("cpu", group, "127.0.0.1", 0, f"127.0.0.1:{taken.getsockname()[1]}")
