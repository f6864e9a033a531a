"""From settings to a runner that is ready: sized, compiled, loaded and warm."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
from jax.stages import Compiled

from ekiden.config.sizes import compute_dtype, engine_sizes, uses_head
from ekiden.console import return_free_heap
from ekiden.core.runner import ModelIdentity, RunnerInfo
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits, StepShape
from ekiden.cost.shape import shape_of
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.inspection import check_and_digest, find_storage
from ekiden.models.loading import load_weights
from ekiden.models.sharding import make_mesh
from ekiden.models.source import fetch
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekiden.models.weights import MTP_JOIN
from ekiden.ops.checks.compare import check_kernels
from ekiden.runner import sizing
from ekiden.runner.compiler import Compiler, use_cache, working_bytes
from ekiden.runner.devices import hardware_of
from ekiden.runner.jax_runner import Executables, JaxRunner
from ekiden.runner.memory import GIB
from ekiden.runner.programs import Programs
from ekiden.runner.snapshot_check import check_snapshots


def build_runner(
    settings: EngineSettings,
    devices: Sequence[jax.Device],
    shapes: Callable[[Limits], Iterable[StepShape]],
    progress: Callable[[str], None],
) -> JaxRunner:
    """`shapes` names the step sizes to compile, once the limits are known."""
    settings, platform = replace(settings, hardware=hardware_of(devices[0])), devices[0].platform
    spec, ranks = read_spec(fetch(settings.model, weights=False)), settings.data_parallel
    split = Split(spec, len(devices) // ranks, ranks, settings.expert_parallel)  # refused before a download
    model_shape = shape_of(spec)
    layout, limits = engine_sizes(settings, model_shape, platform)
    checkpoint, dtype = Checkpoint(fetch(settings.model, weights=True)), compute_dtype(settings, platform)
    if settings.speculation == "auto" and spec.prediction_head and MTP_JOIN not in checkpoint:
        progress("the checkpoint lacks the prediction head that config.json declares, so it is not used")
        settings = replace(settings, speculation="ngram")  # transformers drops the head when it saves a model
        layout, limits = engine_sizes(settings, model_shape, platform)
    storage = find_storage(checkpoint, spec, settings.quantization)
    storage = replace(storage, mtp=uses_head(settings, model_shape))
    if platform == "cpu" and checkpoint.is_bfloat16:
        storage = replace(storage, expert_dtype="bfloat16")  # the same numbers, widened as they are read
    identity = ModelIdentity(check_and_digest(checkpoint, spec, storage, dtype), spec.vocab_size, layout)
    mesh, steps = make_mesh(devices, ranks), sorted(set(shapes(limits)))
    if not any(shape.verifies for shape in steps):
        limits = replace(limits, max_guesses=0, head_guesses=0)
    programs = Programs(
        split, layout, limits, mesh, dtype, storage, settings.kernels, decodes=steps[0].tokens == 1
    )
    narrow = sizing.choose_narrow(settings, checkpoint, programs, devices)
    programs = replace(programs, storage=replace(storage, narrow=narrow))

    use_cache(settings.compile_cache)
    check_kernels(programs.ops, mesh.local_devices[0])
    sampling = programs.sampling
    copies = 2 * (len(layout.frame_sizes) + bool(layout.state))
    settled = [shape for shape in steps if shape.verifies and layout.state]
    predicted = steps if storage.mtp else []
    compiler = Compiler(1 + len(steps + settled + predicted) + sampling.count(steps) + copies, progress)

    # The pool's size is compiled into a step, and the step's needs decide the pool's size. So the
    # largest step is compiled for a pool that ignores them, and again if the pool then has to shrink.
    budget = sizing.measure_budget(settings, programs, devices)
    trial = sizing.fit_pool(settings, programs, budget)
    greatest = {shape.verifies: shape for shape in steps}.values()  # one that verifies has far more logits
    largest = [compiler.compile(trial.forward, shape) for shape in greatest]
    largest += _compile_snapshots(compiler, trial)
    heads = [compiler.compile(trial.predict, shape) for shape in predicted[-1:]]
    step_bytes = max(map(working_bytes, largest)) + sum(map(working_bytes, heads))
    step_bytes += sampling.device_bytes(compiler, steps)
    budget = replace(budget, step_bytes=step_bytes)
    programs = sizing.fit_pool(settings, trial, budget)
    if programs is not trial:
        compiler.expect(len(largest + heads))
    progress(budget.describe(programs.pages))
    if (max_context := programs.limits.max_context) < limits.max_context:
        progress(f"max_context is lowered to {max_context}, which is all that the KV cache holds")

    progress(f"loading weights, {budget.weight_bytes / GIB:.2f} GiB a device")
    with ThreadPoolExecutor(1, "load") as loader:  # while the other programs compile
        loading = loader.submit(load_weights, checkpoint, programs.weights, split, dtype, mesh)
        executables = Executables(
            mesh=mesh,
            allocate=compiler.compile(programs.cache.allocate),
            forward={shape: compiler.compile(programs.forward, shape) for shape in steps},
            sampling=sampling.compile(compiler, steps),
            read={pages: compiler.compile(programs.cache.read, pages) for pages in layout.frame_sizes},
            write={pages: compiler.compile(programs.cache.write, pages) for pages in layout.frame_sizes},
            snapshots=_compile_snapshots(compiler, programs),
            settle={shape: compiler.compile(programs.settle, shape) for shape in settled},
            predict={shape: compiler.compile(programs.predict, shape) for shape in predicted},
        )
    page_share = min(1, budget.page_bytes / layout.page_bytes)
    host_pages = sizing.host_pages(settings, programs)
    info = RunnerInfo(identity, programs.limits, ranks * programs.pages, host_pages, page_share)
    runner = JaxRunner(info, loading.result(), executables)
    runner.warm_up()
    if layout.state and platform != "cpu":
        check_snapshots(runner)
    return_free_heap()
    return runner


def _compile_snapshots(compiler: Compiler, programs: Programs) -> list[Compiled]:
    snapshots = programs.snapshots
    return [compiler.compile(snapshots.save), compiler.compile(snapshots.restore)] if snapshots else []
