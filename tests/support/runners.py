"""Real runners on virtual CPU devices, and a way to see a step's logits."""

from tempfile import TemporaryDirectory

import jax
import numpy as np

from ekiden.core.request import Sampling
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Span, StepPlan, StepShape
from ekiden.runner.build import build_runner
from ekiden.runner.compiler import use_cache
from ekiden.runner.devices import claim_devices

GREEDY = Sampling()
# Claimed on import, which is before any test has started JAX with fewer.
DEVICES = claim_devices("cpu", 8)
# Most runners have the same programs for drawing and for moving pages. Each run starts with none.
_COMPILED = TemporaryDirectory()


def small_runner(model, devices=DEVICES[:1], shapes=((256, 4),), progress=lambda line: None, **settings):
    defaults = {"max_sequences": 4, "page_size": 16, "compile_cache": _COMPILED.name}
    settings = EngineSettings(str(model), **defaults | settings)
    try:
        with jax.numpy_rank_promotion("raise"):
            return build_runner(
                settings, devices, lambda _: [StepShape(*shape) for shape in shapes], progress
            )
    finally:
        use_cache(None)


def span(tokens, start, end, pages, slot=0, sampling=GREEDY):
    return Span(slot, start, end - start, tokens[start:end], pages, sampling)


def logits_after(runner, *spans):
    """Run the spans as one step, without sampling. Gives the logits after each one's last token."""
    [step] = runner.packer.pack(StepPlan(spans))
    return np.asarray(runner.forward(step))[step.rows]
