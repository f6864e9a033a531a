"""For growth.py: the engine's parts on a CPU, with SmolLM2-135M's sizes. Each gives the work to time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import uvloop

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
from ekiden.ops.logprobs import logprobs
from ekiden.ops.sampling import Draws, sample
from ekiden.ops.steering import BIAS_ENTRIES, Steering, steer
from ekiden.runner import cpu_options
from ekiden.worker.buffers import empty_frame
from ekiden.worker.host_tier import HostMemory

Work: TypeAlias = Callable[[], object]
VOCAB_SIZE = 49_152


def loading(layers: int) -> Work:
    folder = fetch(Config().model, weights=True)
    spec, checkpoint = replace(read_spec(folder), layers=layers), Checkpoint(folder)
    model, mesh = describe(spec, find_storage(checkpoint, spec, "auto")), make_mesh(jax.devices()[:1], 1)
    return partial(load_weights, checkpoint, model, Split(spec), "float32", mesh)


def _on_logits(function: Callable[..., object], rows: int, *arguments: object) -> Work:
    logits = jnp.asarray(np.random.default_rng(0).normal(0, 3, (rows, VOCAB_SIZE)), jnp.float32)
    compiled = jax.jit(function).lower(logits, *arguments).compile(cpu_options.PLAIN)
    return lambda: jax.block_until_ready(compiled(logits, *arguments))


def drawing(rows: int, temperature: float = 1, top_p: float = 1, top_k: int = 0, min_p: float = 0) -> Work:
    options = (jnp.full(rows, one) for one in (float(temperature), float(top_p), top_k, float(min_p)))
    return _on_logits(sample, rows, Draws._make([*options, jnp.zeros((rows, 2), "uint32"), jnp.arange(rows)]))


def steering(rows: int) -> Work:
    wishes = Steering._make(jnp.full(rows, one) for one in (0.5, 0.5, 1.1, 30, 1, 0))
    biases, masks = jnp.zeros((rows, 2, BIAS_ENTRIES), "int32"), jnp.ones((rows, VOCAB_SIZE // 32), "int32")
    return _on_logits(steer, rows, wishes, jnp.ones((rows, VOCAB_SIZE), "uint16"), biases, masks)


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
    ("Greedy draws: streams", 3, partial(drawing, temperature=0)),
    ("Draws with a temperature: streams", 3, drawing),
    ("With `top_p`, `top_k` and `min_p`: streams", 3, partial(drawing, top_p=0.9, top_k=50, min_p=0.01)),
    ("Penalties, bias and a mask: streams", 3, steering),
    ("20 `top_logprobs`: streams", 3, lambda n: _on_logits(partial(logprobs, k=20), n, jnp.arange(n))),
    ("Host tier, there and back: pages", 32, host_tier),
    ("Evicting a whole tier: pages", 10_000, turnover),
]
