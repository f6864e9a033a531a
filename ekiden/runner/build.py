"""From settings to a runner that is ready: sized, loaded, compiled and warm."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.core.runner import ModelIdentity, RunnerInfo
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits, StepShape
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.loading import bytes_per_device, check_and_digest, load_weights
from ekiden.models.sharding import MESH_AXIS, Split
from ekiden.models.source import fetch
from ekiden.models.spec import ModelSpec, read_spec
from ekiden.ops.attention_check import check_kernel
from ekiden.runner.compiler import Compiler, use_cache
from ekiden.runner.jax_runner import Executables, JaxRunner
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
# A CPU's memory is shared with whatever else runs there, so its pool does not take all that is free.
_CPU_POOL_BYTES = 3 * GIB // 4
_CPU_POOL_CONTEXTS = 2


def build_runner(
    settings: EngineSettings,
    devices: Sequence[jax.Device],
    shapes: Callable[[Limits], Iterable[StepShape]],
    progress: Callable[[str], None],
) -> JaxRunner:
    """`shapes` names the step sizes to compile, once the limits are known."""
    folder = fetch(settings.model, weights=True)
    split = Split(read_spec(folder), len(devices))
    layout, limits = _sizes(settings, split.spec, _DEFAULTS[devices[0].platform])
    checkpoint = Checkpoint(folder)
    identity = ModelIdentity(check_and_digest(checkpoint, split, layout.dtype), split.spec.vocab_size, layout)
    mesh = Mesh(np.array(devices), (MESH_AXIS,))

    use_cache(settings.compile_cache)
    steps = sorted(set(shapes(limits)))
    batches = sorted({shape.sequences for shape in steps})
    compiler = Compiler(1 + len(steps) + len(batches) + 2 * len(layout.frame_sizes), progress)

    def compile_largest(programs: Programs) -> tuple[Compiled, Compiled]:
        return compiler.compile(programs.forward(steps[-1])), compiler.compile(programs.sample(batches[-1]))

    # The pool's size is compiled into a step, and the step's needs decide the pool's size. So the
    # largest step is compiled for a pool that ignores them, and again if the pool then has to shrink.
    programs = Programs(split, layout, limits, 1, mesh, settings.kernels)
    check_kernel(programs.attention, split.spec.heads // split.devices, mesh.local_devices[0])
    budget = _budget(settings, programs, devices)
    programs = _fit_pool(settings, programs, budget, devices[0].platform)
    largest = compile_largest(programs)
    budget = replace(budget, step_bytes=sum(map(_working_bytes, largest)))
    if (fitted := _fit_pool(settings, programs, budget, devices[0].platform)) != programs:
        programs = fitted
        compiler.expect(len(largest))
        largest = compile_largest(programs)
    progress(budget.describe(programs.pages))
    if programs.limits != limits:
        progress(
            f"max_context is lowered to {programs.limits.max_context}, which is all that the KV cache holds"
        )

    executables = Executables(
        allocate=compiler.compile(programs.allocate()),
        forward={shape: compiler.compile(programs.forward(shape)) for shape in steps[:-1]}
        | {steps[-1]: largest[0]},
        sample={rows: compiler.compile(programs.sample(rows)) for rows in batches[:-1]}
        | {batches[-1]: largest[1]},
        read={pages: compiler.compile(programs.read(pages)) for pages in layout.frame_sizes},
        write={pages: compiler.compile(programs.write(pages)) for pages in layout.frame_sizes},
        frame_sharding=programs.frame_sharding,
    )
    progress(f"loading {budget.weight_bytes / GIB:.2f} GiB of weights on each of {len(devices)} devices")
    info = RunnerInfo(
        identity, programs.limits, programs.pages, _host_pages(settings, layout, devices[0].platform)
    )
    runner = JaxRunner(info, load_weights(checkpoint, split, layout.dtype, mesh), executables)
    runner.warm_up()
    return runner


def _sizes(settings: EngineSettings, spec: ModelSpec, defaults: _Defaults) -> tuple[CacheLayout, Limits]:
    max_context = settings.max_context or spec.max_positions
    if max_context > spec.max_positions:
        raise EkidenError(f"max_context is {max_context}, but the model has {spec.max_positions} positions.")
    step_tokens = settings.max_step_tokens or max(defaults.max_step_tokens, settings.max_sequences or 0)
    sequences = settings.max_sequences or min(defaults.max_sequences, step_tokens)
    dtype = defaults.dtype if settings.dtype == "auto" else settings.dtype
    layout = CacheLayout(
        spec.layers, spec.kv_heads, spec.head_dim, settings.page_size or defaults.page_size, dtype
    )
    return layout, Limits(max_context, sequences, step_tokens)


def _budget(settings: EngineSettings, programs: Programs, devices: Sequence[jax.Device]) -> Budget:
    layout = programs.layout
    frame_bytes = layout.frame_sizes[-1] * layout.page_bytes
    page_elements = layout.layers * math.prod(programs.attention.pool_shape(1))
    return Budget(
        free_bytes=free_device_bytes(devices, settings.engines_on_host),
        weight_bytes=bytes_per_device(programs.split, layout.dtype),
        transfer_bytes=2 * layout.frames_in_flight(programs.limits.max_step_tokens) * frame_bytes,
        page_bytes=page_elements * np.dtype(layout.dtype).itemsize,
    )


def _fit_pool(settings: EngineSettings, programs: Programs, budget: Budget, platform: str) -> Programs:
    """Give `programs` its pool, and a context that the pool can hold."""
    layout, limits = programs.layout, programs.limits
    context_pages = layout.pages_for(limits.max_context)
    least = context_pages if settings.max_context else 1
    if settings.kv_cache_gib is not None:
        pages = int(settings.kv_cache_gib * GIB) // layout.page_bytes
        if pages < least:
            need = f"max_context of {limits.max_context}" if settings.max_context else "one page"
            raise EkidenError(
                f"kv_cache_gib is {settings.kv_cache_gib}, but {need} takes {least * layout.page_bytes / GIB:.3g} GiB."
            )
    else:
        pages = max(budget.most_pages, least)
        if platform == "cpu":
            cap_bytes = min(
                _CPU_POOL_BYTES, _CPU_POOL_CONTEXTS * limits.max_sequences * context_pages * layout.page_bytes
            )
            pages = min(pages, max(cap_bytes // layout.page_bytes, _CPU_POOL_CONTEXTS * context_pages))
    budget.require(pages)
    max_context = min(limits.max_context, pages * layout.page_size)
    return replace(programs, pages=pages, limits=replace(limits, max_context=max_context))


def _working_bytes(program: Compiled) -> int:
    """Temporaries, and outputs twice over: the next step is launched while the last one runs."""
    memory = program.memory_analysis()
    assert memory is not None
    return int(memory.temp_size_in_bytes + 2 * (memory.output_size_in_bytes - memory.alias_size_in_bytes))


def _host_pages(settings: EngineSettings, layout: CacheLayout, platform: str) -> int:
    if settings.host_cache_gib is not None:
        return int(settings.host_cache_gib * GIB) // layout.page_bytes
    return (
        0 if platform == "cpu" else host_limit_bytes() // 2 // settings.engines_on_host // layout.page_bytes
    )
