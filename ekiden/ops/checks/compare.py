"""Before a worker is ready, each of its kernels must agree with the XLA form on its own chip."""

import jax

from ekiden.ops.attention_check import check_kernel
from ekiden.ops.choice import Ops


def check_kernels(ops: Ops, device: jax.Device) -> None:
    check_kernel(ops.attention, ops.sizes.heads, device)
