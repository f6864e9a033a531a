"""How much memory an engine may use, and how many KV pages that leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import psutil

from ekiden.core.errors import EkidenError
from ekiden.multihost.agreement import share

GIB = 1 << 30
_USABLE_SHARE = 0.95  # the rest is for the programs' code, and for fragmentation
_PAGE_COUNT_BITS = 6


@dataclass(frozen=True, slots=True)
class Budget:
    """Bytes on one device."""

    free_bytes: int
    weight_bytes: int
    transfer_bytes: int
    page_bytes: int
    state_bytes: int  # of all the slots
    step_bytes: int = 0  # known once the largest step has been compiled

    @property
    def most_pages(self) -> int:
        """Rounded down a little: the pool's size is compiled in, and a restart should find it cached."""
        reserved = self.weight_bytes + self.state_bytes + self.transfer_bytes + self.step_bytes
        pages = max(0, int(self.free_bytes * _USABLE_SHARE) - reserved) // self.page_bytes
        dropped_bits = max(0, pages.bit_length() - _PAGE_COUNT_BITS)
        return pages >> dropped_bits << dropped_bits

    def describe(self, pages: int) -> str:
        parts = {
            "weights": self.weight_bytes,
            "KV cache": pages * self.page_bytes,
            "recurrent state": self.state_bytes,
            "transfers": self.transfer_bytes,
            "the largest step": self.step_bytes,
        }
        uses = ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items() if size)
        usable_gib = self.free_bytes * _USABLE_SHARE / GIB
        return f"memory budget of each device, in GiB: {usable_gib:.2f} usable; {uses}"

    def require(self, pages: int) -> None:
        if pages > self.most_pages:
            raise EkidenError(
                f"The model and {pages} pages of KV cache do not fit. The {self.describe(pages)}. "
                "Give the worker more devices, set `quantization`, or lower kv_cache_gib, max_context, "
                "max_sequences or max_step_tokens."
            )


def free_device_bytes(devices: Sequence[jax.Device], engines_on_host: int) -> int:
    """What the fullest device can still hold. All of a worker's hosts ask, and get the same answer."""
    hosts = sorted({device.process_index for device in devices})
    local = [device for device in devices if device.process_index == jax.process_index()]
    own = _free_local_bytes(local, engines_on_host)
    return own if len(hosts) == 1 else min(map(int, share("free bytes", str(own), hosts)))


def _free_local_bytes(local: Sequence[jax.Device], engines_on_host: int) -> int:
    if local[0].platform != "cpu":
        return min(int(s["bytes_limit"] - s["bytes_in_use"]) for s in (d.memory_stats() for d in local))
    unused_share = host_limit_bytes() // engines_on_host - psutil.Process().memory_info().rss
    return max(0, min(unused_share, psutil.virtual_memory().available // engines_on_host)) // len(local)


def host_limit_bytes(proc: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The host's RAM, or the tightest limit on this process's cgroup and those above it."""
    limits = [psutil.virtual_memory().total]
    for line in proc.read_text().splitlines() if proc.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        file = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1, or v2
        for path in (root / controllers / folder / file for folder in (group, *group.parents)):
            if path.exists() and (limit := path.read_text().strip()) != "max":
                limits.append(int(limit))
    return min(limits)
