"""The size of the KV pool and of the host tier, from the memory that is there."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.core.settings import EngineSettings
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.loading import bytes_per_device
from ekiden.models.split import Split
from ekiden.runner.memory import GIB, Budget, free_device_bytes, host_limit_bytes
from ekiden.runner.programs import Programs

_CPU_POOL_BYTES = GIB // 2
_CPU_PROMPT_POOL_BYTES = GIB * 3 // 8  # where no stream holds pages for the length of its reply


def affords_narrow(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    split: Split,
    layout: CacheLayout,
    devices: Sequence[jax.Device],
) -> bool:
    """Whether to keep the matrices in bfloat16 as well, which halves what a lone stream reads on a CPU.

    Only where that loses no bit of them, and leaves most of the memory free.
    """
    on_one_cpu = [device.platform for device in devices] == ["cpu"]
    lossless = layout.dtype == "float32" and checkpoint.is_bfloat16
    share_bytes = host_limit_bytes() // settings.engines_on_host
    return on_one_cpu and lossless and bytes_per_device(split, layout.dtype, narrow=True) <= share_bytes / 2


def measure_budget(settings: EngineSettings, programs: Programs, devices: Sequence[jax.Device]) -> Budget:
    layout = programs.layout
    item_bytes = np.dtype(layout.dtype).itemsize
    page_bytes = layout.layers * math.prod(programs.attention.pool_shape(1)) * item_bytes
    free_bytes = free_device_bytes(devices, settings.engines_on_host)
    weight_bytes = bytes_per_device(programs.split, layout.dtype, programs.narrow)
    most_pages = max(0, free_bytes - weight_bytes) // layout.page_bytes
    if programs.platform == "cpu" and settings.kv_cache_gib is None:
        most_pages = min(most_pages, _cpu_pages(programs))
    frames = 2 * layout.frames_in_flight(programs.limits.max_step_tokens, most_pages)  # both ways
    return Budget(free_bytes, weight_bytes, frames * layout.frame_sizes[-1] * layout.page_bytes, page_bytes)


def fit_pool(settings: EngineSettings, programs: Programs, budget: Budget) -> Programs:
    """Give `programs` its pool, and a context that the pool can hold."""
    layout, limits = programs.layout, programs.limits
    least = layout.pages_for(settings.max_context or 1)
    if settings.kv_cache_gib is not None:
        pages = int(settings.kv_cache_gib * GIB) // layout.page_bytes
        if pages < least:
            need = f"max_context of {settings.max_context}" if settings.max_context else "one page"
            need_gib = least * layout.page_bytes / GIB
            raise EkidenError(
                f"kv_cache_gib is {settings.kv_cache_gib}, but {need} takes {need_gib:.3g} GiB."
            )
    else:
        pages = max(budget.most_pages, least)
        if programs.platform == "cpu":
            pages = min(pages, _cpu_pages(programs))
    budget.require(pages)
    if pages == programs.pages and limits.max_context <= pages * layout.page_size:
        return programs
    max_context = min(limits.max_context, pages * layout.page_size)
    return replace(programs, pages=pages, limits=replace(limits, max_context=max_context))


def host_pages(settings: EngineSettings, programs: Programs) -> int:
    if settings.host_cache_gib is not None:
        return int(settings.host_cache_gib * GIB) // programs.layout.page_bytes
    if programs.platform == "cpu":
        return 0
    return host_limit_bytes() // 2 // settings.engines_on_host // programs.layout.page_bytes


def _cpu_pages(programs: Programs) -> int:
    """A CPU's memory is shared with whatever else runs there, so its pool does not take all of it.

    It holds at least one full context, and at most two for each sequence: one running, one cached.
    """
    layout, limits = programs.layout, programs.limits
    context = layout.pages_for(limits.max_context)
    pool_bytes = _CPU_POOL_BYTES if programs.decodes else _CPU_PROMPT_POOL_BYTES
    return min(max(pool_bytes // layout.page_bytes, context), 2 * context * limits.max_sequences)
