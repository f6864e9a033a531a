"""Every program of a runner, lowered for TPUs at a real model's size. No weight is allocated.

This checks shapes, types and sharding. It does not run the TPU's compiler.
"""

import re
from contextlib import contextmanager
from dataclasses import replace

import jax
import pytest

from ekiden.core.layout import CacheLayout
from ekiden.core.step import Limits, StepShape
from ekiden.models.spec import ModelSpec, Rope
from ekiden.models.split import Split
from ekiden.runner.programs import Programs
from tests.support.tpu import CHIPS, tpu_mesh

pytestmark = pytest.mark.kernels

QWEN3_8B = ModelSpec(
    family="qwen3",
    layers=36,
    hidden=4096,
    heads=32,
    kv_heads=8,
    head_dim=128,
    ffn=12288,
    vocab_size=151_936,
    norm_eps=1e-6,
    rope=Rope(1e6),
    qkv_bias=False,
    out_bias=False,
    mlp_bias=False,
    qk_norm=True,
    tied_embeddings=False,
    stop_tokens=frozenset(),
)
LARGEST = StepShape(tokens=2048, sequences=256)


@contextmanager
def programs_on(chip, devices, kernels="auto", spec=QWEN3_8B, dtype="bfloat16", context=40_960):
    layout = CacheLayout(spec.layers, spec.kv_heads, spec.head_dim, page_size=256, dtype=dtype)
    limits = Limits(context, LARGEST.sequences, LARGEST.tokens)
    mesh = tpu_mesh(chip, devices)
    with jax.sharding.use_abstract_mesh(mesh):
        yield Programs(Split(spec, devices), layout, limits, 1024, mesh, kernels)


def kernels_in(lowered):
    """Pallas calls by name: RPAd attends for one-token spans, and RPAm for longer ones."""
    return set(re.findall(r'@tpu_custom_call.*kernel_name = "(RPA.)', lowered.as_text()))


def donated(lowered):
    return len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", lowered.as_text()))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize(
    ("kernels", "calls"), [("auto", {"RPAd", "RPAm"}), ("xla", set())], ids=["auto", "xla"]
)
def test_the_step_lowers_with_its_pools_donated(chip, devices, kernels, calls):
    with programs_on(chip, devices, kernels) as programs:
        step = programs.forward(LARGEST)
    assert kernels_in(step) == calls
    assert donated(step) == QWEN3_8B.layers
    assert ("all_reduce" in step.as_text()) == (devices > 1)


@pytest.mark.parametrize(
    ("changes", "options", "shape"),
    [
        ({}, {"context": 262_144}, LARGEST),
        ({"heads": 9, "kv_heads": 3, "head_dim": 64}, {"dtype": "float32"}, StepShape(1, 1)),
    ],
    ids=["several calls a layer", "one token with narrow heads in float32"],
)
def test_other_sizes_lower(changes, options, shape):
    with programs_on("v7", 1, spec=replace(QWEN3_8B, layers=2, **changes), **options) as programs:
        assert kernels_in(programs.forward(shape)) == {"RPAd", "RPAm"}


@pytest.mark.parametrize(("chip", "devices"), [("v7", 8), ("v6e", 1), ("v5e", 16)])
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_the_sampler_and_the_page_copies_lower(chip, devices, kernels):
    with programs_on(chip, devices, kernels) as programs:
        pages = programs.layout.frame_sizes[-1]
        assert programs.sampling.draw(LARGEST.sequences).out_info[0].shape == (LARGEST.sequences,)
        assert len(programs.allocate().out_info) == QWEN3_8B.layers
        assert programs.read(pages).out_info.shape == programs.layout.frame_shape(pages)
        assert donated(programs.write(pages)) == QWEN3_8B.layers
