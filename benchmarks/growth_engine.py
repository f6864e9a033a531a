"""For growth.py: the engine's parts on a CPU, with SmolLM2-135M's sizes. Each gives the work to time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax
import numpy as np
import uvloop

from benchmarks.sampling_options import OPTIONS, drawing
from ekiden.cache.leases import Location
from ekiden.cache.pool import PagePool
from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config
from ekiden.core.runner import Frame
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.inspection import find_storage
from ekiden.models.loading import load_weights
from ekiden.models.sharding import make_mesh
from ekiden.models.source import fetch
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekiden.models.weights import describe
from ekiden.worker.buffers import empty_frame
from ekiden.worker.host_tier import HostMemory

Work: TypeAlias = Callable[[], object]


def loading(layers: int) -> Work:
    folder = fetch(Config().model, weights=True)
    spec, checkpoint = replace(read_spec(folder), layers=layers), Checkpoint(folder)
    model, mesh = describe(spec, find_storage(checkpoint, spec, "auto")), make_mesh(jax.devices()[:1], 1)
    return partial(load_weights, checkpoint, model, Split(spec), "float32", mesh)


def host_tier(pages: int) -> Work:
    layout = paper_worker(Config(), "decode").info.identity.layout
    tier, places = HostMemory(layout, pages), [Location(False, page) for page in range(pages)]

    async def there_and_back() -> None:
        async def frame() -> Frame:
            return spare[: part.stop - part.start]

        spare = empty_frame(layout, layout.frame_sizes[-1])
        for part in layout.frames(pages):
            await tier.store(range(pages)[part], frame())
            await tier.load(places[part], None)

    return lambda: uvloop.run(there_and_back())


def turnover(pages: int) -> Work:
    pool, rng = PagePool(pages), np.random.default_rng(0)

    def replace_all() -> None:
        for _ in range(pages // 100):
            held = pool.publish(pool.allocate(100), rng.integers(1 << 62, size=100).view("V8").tolist())
            pool.appraise(held, rng.random())
            pool.unpin(held)
            pool.take_changes()

    replace_all()
    return replace_all


FEATURES: list[tuple[str, int, Callable[[int], Work]]] = [
    ("Loading weights: layers", 3, loading),
    *((f"Draws. {name}: streams", 3, partial(drawing, option)) for name, option in OPTIONS.items()),
    ("Host tier, there and back: pages", 32, host_tier),
    ("Evicting a whole tier: pages", 10_000, turnover),
]
