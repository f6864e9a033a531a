"""The sizes that the config leaves open: defaults by platform, and the pool that memory allows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits
from ekiden.models.loading import bytes_per_device
from ekiden.models.spec import ModelSpec
from ekiden.runner.memory import GIB, Budget, free_device_bytes, host_limit_bytes
from ekiden.runner.programs import Programs


class _Defaults(NamedTuple):
    dtype: str
    page_size: int
    max_sequences: int
    max_step_tokens: int


_DEFAULTS = {
    "cpu": _Defaults("float32", 16, 32, 512),
    "gpu": _Defaults("bfloat16", 64, 128, 2048),
    "tpu": _Defaults("bfloat16", 256, 256, 2048),
}
_CPU_POOL_BYTES = GIB // 2


def choose_sizes(settings: EngineSettings, spec: ModelSpec, platform: str) -> tuple[CacheLayout, Limits]:
    defaults = _DEFAULTS[platform]
    max_context = settings.max_context or spec.max_positions
    if max_context > spec.max_positions:
        raise EkidenError(f"max_context is {max_context}, but the model has {spec.max_positions} positions.")
    step_tokens = settings.max_step_tokens or max(defaults.max_step_tokens, settings.max_sequences or 0)
    sequences = settings.max_sequences or min(defaults.max_sequences, step_tokens)
    dtype = defaults.dtype if settings.dtype == "auto" else settings.dtype
    page_size = settings.page_size or defaults.page_size
    layout = CacheLayout(spec.layers, spec.kv_heads, spec.head_dim, page_size, dtype)
    return layout, Limits(max_context, sequences, step_tokens)


def measure_budget(settings: EngineSettings, programs: Programs, devices: Sequence[jax.Device]) -> Budget:
    layout = programs.layout
    frame_bytes = layout.frame_sizes[-1] * layout.page_bytes
    page_elements = layout.layers * math.prod(programs.attention.pool_shape(1))
    return Budget(
        free_bytes=free_device_bytes(devices, settings.engines_on_host),
        weight_bytes=bytes_per_device(programs.split, layout.dtype),
        transfer_bytes=2 * layout.frames_in_flight(programs.limits.max_step_tokens) * frame_bytes,
        page_bytes=page_elements * np.dtype(layout.dtype).itemsize,
    )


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
            pages = min(pages, _cpu_pages(layout, limits))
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


def _cpu_pages(layout: CacheLayout, limits: Limits) -> int:
    """A CPU's memory is shared with whatever else runs there, so its pool does not take all of it.

    It holds at least one full context, and at most two for each sequence: one running, one cached.
    """
    context = layout.pages_for(limits.max_context)
    return min(max(_CPU_POOL_BYTES // layout.page_bytes, context), 2 * context * limits.max_sequences)
