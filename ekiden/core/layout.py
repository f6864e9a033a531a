"""The shape of the cache: the one source for allocation, transfer and cost."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

_MAX_FRAME_BYTES = 16 << 20
_MAX_FRAME_PAGES = 32
_WINDOW_SHARE = 1 / 32  # of one device's pool, since a frame is whole on every device


@cache
def bytes_of(dtype: str) -> int:
    """A name such as `float8_e4m3fn` gives its bits first. NumPy needs ml_dtypes, which is slow to import."""
    return int(re.findall(r"\d+", dtype)[0]) // 8


def unsigned(item_bytes: int) -> str:
    """The type that holds a number's bits."""
    return f"uint{8 * item_bytes}"


@dataclass(frozen=True, slots=True)
class StateLayout:
    """One sequence's recurrent state. A layer has a matrix for each value head, and its last few inputs."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # how many inputs the convolution looks back on
    dtype: str  # of the matrices
    taps_dtype: str

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def bytes(self) -> int:
        matrices = self.value_heads * self.key_dim * self.value_dim * bytes_of(self.dtype)
        return self.layers * (matrices + self.taps * self.channels * bytes_of(self.taps_dtype))


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """What a page holds, whatever the sharding or the kernel that a worker keeps it for.

    A page holds the KV of some tokens, or a piece of a snapshot of recurrent state. So the two share
    memory as the traffic demands, and one host tier, one lease and one transport serve both.
    """

    layers: int
    kv_heads: int
    head_dim: int
    page_size: int  # tokens
    dtype: str
    state: StateLayout | None = None

    @property
    def frame_dtype(self) -> str:
        """Frames are plain bits, so that nothing on their way takes a snapshot's bytes for numbers."""
        return unsigned(bytes_of(self.dtype))

    @property
    def snapshot_pages(self) -> int:
        return -(-self.state.bytes // self.page_bytes) if self.state else 0

    def frame_shape(self, pages: int) -> tuple[int, ...]:
        """The array in which pages leave and enter a runner. The axis of 2 is keys, then values."""
        return (pages, self.layers, self.kv_heads, 2, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        return math.prod(self.frame_shape(1)) * bytes_of(self.dtype)

    @property
    def frame_sizes(self) -> tuple[int, ...]:
        """The page counts that move as one array: powers of two, so that few shapes are compiled."""
        most = min(_MAX_FRAME_PAGES, max(1, _MAX_FRAME_BYTES // self.page_bytes))
        return tuple(1 << power for power in range(most.bit_length()))

    def next_frame(self, pages: int) -> int:
        """The largest frame that `pages` pages fill."""
        return max(size for size in self.frame_sizes if size <= pages)

    def frames(self, pages: int) -> Iterator[slice]:
        first = 0
        while first < pages:
            count = self.next_frame(pages - first)
            yield slice(first, first + count)
            first += count

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def whole_pages(self, tokens: int) -> int:
        """In tokens."""
        return tokens - tokens % self.page_size

    def frames_in_flight(self, step_tokens: int, device_pages: float) -> int:
        """How many frames may be on their way at once, in each direction.

        Frames queue behind steps on the device, so the window must hold what two steps produce.
        A large pool affords more, so that a long prefix need not wait for many steps of a busy worker.
        """
        pages = max(2 * self.pages_for(step_tokens), int(device_pages * _WINDOW_SHARE))
        return max(4, -(-pages // self.frame_sizes[-1]))
