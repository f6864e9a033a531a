"""The shape of the cache: the one source for allocation, transfer and cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

_MAX_FRAME_BYTES = 16 << 20
_MAX_FRAME_PAGES = 32
_WINDOW_SHARE = 1 / 32  # of one device's pool, since a frame is whole on every device


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """What a page holds, whatever the sharding or the kernel that a worker keeps it for."""

    layers: int
    kv_heads: int
    head_dim: int
    page_size: int  # tokens
    dtype: str

    def frame_shape(self, pages: int) -> tuple[int, ...]:
        """The array in which pages leave and enter a runner. The axis of 2 is keys, then values."""
        return (pages, self.layers, self.kv_heads, 2, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        return math.prod(self.frame_shape(1)) * np.dtype(self.dtype).itemsize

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

    def frames_in_flight(self, step_tokens: int, device_pages: float) -> int:
        """How many frames may be on their way at once, in each direction.

        Frames queue behind steps on the device, so the window must hold what two steps produce.
        A large pool affords more, so that a long prefix need not wait for many steps of a busy worker.
        """
        pages = max(2 * self.pages_for(step_tokens), int(device_pages * _WINDOW_SHARE))
        return max(4, -(-pages // self.frame_sizes[-1]))
