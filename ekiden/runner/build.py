"""From settings to a runner that is ready: sized, compiled, loaded and warm."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ekiden.config.sizes import engine_sizes
from ekiden.core.runner import ModelIdentity, RunnerInfo
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits, StepShape
from ekiden.cost.shape import read_shape
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.loading import check_and_digest, load_weights
from ekiden.models.sharding import MESH_AXIS
from ekiden.models.source import fetch
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekiden.ops.attention_check import check_kernel
from ekiden.runner import sizing
from ekiden.runner.compiler import Compiler, use_cache, working_bytes
from ekiden.runner.jax_runner import Executables, JaxRunner
from ekiden.runner.memory import GIB, return_free_heap
from ekiden.runner.programs import Programs


def build_runner(
    settings: EngineSettings,
    devices: Sequence[jax.Device],
    shapes: Callable[[Limits], Iterable[StepShape]],
    progress: Callable[[str], None],
) -> JaxRunner:
    """`shapes` names the step sizes to compile, once the limits are known."""
    split = Split(read_spec(fetch(settings.model, weights=False)), len(devices))  # refused before a download
    folder = fetch(settings.model, weights=True)
    layout, limits = engine_sizes(settings, read_shape(folder), devices[0].platform)
    checkpoint = Checkpoint(folder)
    identity = ModelIdentity(check_and_digest(checkpoint, split, layout.dtype), split.spec.vocab_size, layout)
    mesh = Mesh(np.array(devices), (MESH_AXIS,))
    steps = sorted(set(shapes(limits)))
    decodes = steps[0].tokens == 1
    narrow = decodes and sizing.affords_narrow(settings, checkpoint, split, layout, devices)
    programs = Programs(split, layout, limits, 1, mesh, settings.kernels, decodes, narrow)

    use_cache(settings.compile_cache)
    check_kernel(programs.attention, split.spec.heads // split.devices, mesh.local_devices[0])
    sampling, batches = programs.sampling, sorted({shape.sequences for shape in steps})
    compiler = Compiler(1 + len(steps) + sampling.count(batches) + 2 * len(layout.frame_sizes), progress)

    # The pool's size is compiled into a step, and the step's needs decide the pool's size. So the
    # largest step is compiled for a pool that ignores them, and again if the pool then has to shrink.
    budget = sizing.measure_budget(settings, programs, devices)
    trial = sizing.fit_pool(settings, programs, budget)
    step_bytes = working_bytes(compiler.compile(trial.forward, steps[-1]))
    budget = replace(budget, step_bytes=step_bytes + sampling.device_bytes(compiler, batches[-1]))
    programs = sizing.fit_pool(settings, trial, budget)
    if programs is not trial:
        compiler.expect(1)
    progress(budget.describe(programs.pages))
    if (max_context := programs.limits.max_context) < limits.max_context:
        progress(f"max_context is lowered to {max_context}, which is all that the KV cache holds")

    executables = Executables(
        allocate=compiler.compile(programs.allocate),
        forward={shape: compiler.compile(programs.forward, shape) for shape in steps},
        sampling=sampling.compile(compiler, batches),
        read={pages: compiler.compile(programs.read, pages) for pages in layout.frame_sizes},
        write={pages: compiler.compile(programs.write, pages) for pages in layout.frame_sizes},
        frame_sharding=NamedSharding(mesh, PartitionSpec()),
    )
    progress(f"loading weights, {budget.weight_bytes / GIB:.2f} GiB a device")
    page_share = min(1, budget.page_bytes / layout.page_bytes)
    info = RunnerInfo(
        identity, programs.limits, programs.pages, sizing.host_pages(settings, programs), page_share
    )
    runner = JaxRunner(info, load_weights(checkpoint, split, layout.dtype, mesh, narrow), executables)
    runner.warm_up()
    return_free_heap()
    return runner
