"""Host memory for frames. Faulting in fresh memory costs several times more than copying into it."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ekiden.core.layout import CacheLayout

_ALIGNMENT_BYTES = 64
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def empty_frame(layout: CacheLayout, pages: int) -> NDArray[Any]:
    """Aligned, so that a CPU device reads it in place."""
    size = pages * layout.page_bytes
    room = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT_BYTES
    return room[start : start + size].view(layout.frame_dtype).reshape(layout.frame_shape(pages))


def reuse_freed_frames() -> None:
    """Have glibc keep freed blocks of a frame's size, ours, gRPC's and XLA's, rather than unmap each."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)  # a thread's heap is this large, and is otherwise unmapped once empty
