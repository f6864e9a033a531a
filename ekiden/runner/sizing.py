"""The size of the KV pool and of the host tier, from the memory that is there."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.core.settings import EngineSettings
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.loading import bytes_per_device
from ekiden.models.weights import Narrow
from ekiden.runner.memory import GIB, Budget, free_device_bytes, host_limit_bytes
from ekiden.runner.programs import Programs

_CPU_POOL_BYTES = GIB // 2
_CPU_PROMPT_POOL_BYTES = GIB * 3 // 8  # where no stream holds pages for the length of its reply
_CPU_STEP_BYTES = GIB // 4  # a guess at the largest step's needs, before it is compiled
_CPU_CONTEXT = 32_768  # unless the config asks for more: a CPU takes many minutes over such a prompt


def choose_narrow(
    settings: EngineSettings, checkpoint: Checkpoint, programs: Programs, devices: Sequence[jax.Device]
) -> Narrow:
    """A CPU takes few rows through a matrix fastest from a copy in bfloat16. Prompts need only the head's.

    Only where that changes no number, takes at most half of the memory, and leaves room for the rest.
    """
    lossless = checkpoint.is_bfloat16 or programs.dtype == "bfloat16"
    if programs.platform != "cpu" or programs.split.devices > 1 or not lossless:
        return "none"
    narrow: Narrow = "all" if programs.decodes else "head"
    storage = replace(programs.storage, narrow=narrow)
    budget = measure_budget(settings, replace(programs, storage=storage), devices)
    pages = max(_asked_pages(settings, programs), _CPU_POOL_BYTES // programs.layout.page_bytes)
    leaves_room = replace(budget, step_bytes=_CPU_STEP_BYTES).most_pages >= pages
    most_bytes = host_limit_bytes() // settings.engines_on_host // 2
    return narrow if leaves_room and budget.weight_bytes <= most_bytes else "none"


def measure_budget(settings: EngineSettings, programs: Programs, devices: Sequence[jax.Device]) -> Budget:
    layout, cache = programs.layout, programs.cache
    free_bytes = free_device_bytes(devices, settings.engines_on_host)
    weight_bytes = bytes_per_device(programs.weights, programs.split, programs.dtype)
    most_pages = max(0, free_bytes - weight_bytes) // layout.page_bytes
    if programs.platform == "cpu" and settings.kv_cache_gib is None:
        most_pages = min(most_pages, _cpu_pages(settings, programs))
    frames = 2 * layout.frames_in_flight(programs.limits.max_step_tokens, most_pages)  # both ways
    transfer_bytes = frames * layout.frame_sizes[-1] * layout.page_bytes
    return Budget(free_bytes, weight_bytes, transfer_bytes, cache.page_bytes, cache.state_bytes)


def fit_pool(settings: EngineSettings, programs: Programs, budget: Budget) -> Programs:
    """Give each rank its pool, and a context that the pool can hold."""
    layout, limits = programs.layout, programs.limits
    least, pages = _least_pages(settings, layout), _asked_pages(settings, programs)
    if settings.kv_cache_gib is not None:
        if pages < least:
            need = f"max_context of {settings.max_context}" if settings.max_context else "one page"
            need += " with snapshots" * bool(layout.state) + " on each rank" * (limits.ranks > 1)
            need_gib = least * layout.page_bytes * limits.ranks / GIB
            raise EkidenError(
                f"kv_cache_gib is {settings.kv_cache_gib}, but {need} takes {need_gib:.3g} GiB."
            )
    else:
        pages = max(budget.most_pages, least)
        if programs.platform == "cpu":
            pages = min(pages, _cpu_pages(settings, programs))
    budget.require(pages)
    max_context = min(limits.max_context, (pages - _spare_pages(layout)) * layout.page_size)
    if (pages, max_context) == (programs.pages, limits.max_context):
        return programs
    return replace(programs, pages=pages, limits=replace(limits, max_context=max_context))


def host_pages(settings: EngineSettings, programs: Programs) -> int:
    if settings.host_cache_gib is not None:
        return int(settings.host_cache_gib * GIB) // programs.layout.page_bytes
    if programs.platform == "cpu":
        return 0
    return host_limit_bytes() // 2 // settings.engines_on_host // programs.layout.page_bytes


def _asked_pages(settings: EngineSettings, programs: Programs) -> int:
    """For each rank. A worker does not start with fewer."""
    if settings.kv_cache_gib is None:
        return _least_pages(settings, programs.layout)
    return int(settings.kv_cache_gib * GIB) // programs.layout.page_bytes // programs.limits.ranks


def _least_pages(settings: EngineSettings, layout: CacheLayout) -> int:
    return layout.pages_for(settings.max_context or 1) + _spare_pages(layout)


def _cpu_pages(settings: EngineSettings, programs: Programs) -> int:
    """A CPU's memory is shared with whatever else runs there, so its pool does not take all of it.

    A rank's holds at least one full context, and at most two for each sequence: one running, one cached.
    """
    layout, limits = programs.layout, programs.limits
    context = layout.pages_for(settings.max_context or min(limits.max_context, _CPU_CONTEXT)) + _spare_pages(
        layout
    )
    pool_bytes = _CPU_POOL_BYTES if programs.decodes else _CPU_PROMPT_POOL_BYTES
    return min(
        max(pool_bytes // layout.page_bytes // limits.ranks, context), 2 * context * limits.rank_sequences
    )


def _spare_pages(layout: CacheLayout) -> int:
    """Beside the longest context: the snapshot that it resumes from, and the one that it leaves."""
    return 2 * layout.snapshot_pages
