"""A runner's programs, lowered for TPUs at published models' sizes. No weight is allocated.

This checks shapes, types and sharding. It does not run the TPU's compiler.
"""

import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import jax
import pytest

from decode_worker.role import DecodeRole
from ekiden.config.sizes import compute_dtype, engine_sizes, uses_head
from ekiden.core.errors import EkidenError
from ekiden.core.settings import EngineSettings
from ekiden.core.step import StepShape
from ekiden.cost.hardware import PROFILES
from ekiden.cost.shape import shape_of
from ekiden.models.split import Split
from ekiden.models.weights import Storage
from ekiden.runner import sizing
from ekiden.runner.memory import GIB
from ekiden.runner.programs import Programs
from tests.support.published import published_spec
from tests.support.tpu import tpu_mesh

pytestmark = pytest.mark.kernels

FLAGSHIP = "Qwen3.5-397B-A17B-FP8"
PAGES = 1021  # no other axis has this length
STEP_BYTES = 4 * GIB  # an allowance: only the TPU's compiler knows
COLLECTIVES = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute"}


class QwensFp8:
    """The tensors that Qwen's FP8 checkpoints have in 8 bits."""

    def __contains__(self, name):
        return "proj" in name and not re.search(r"in_proj_[ab]\.", name)


@pytest.fixture
def programs_on(tmp_path, monkeypatch):
    """Also requires that the model and one whole context fit the devices."""

    @contextmanager
    def build(name, chip, tensor, ranks=1, changes=None, **options):
        spec, profile = published_spec(name, tmp_path, **changes or {}), PROFILES[f"tpu-{chip}"]
        options = {
            "tensor_parallel": tensor,
            "data_parallel": ranks,
            "max_context": spec.max_positions,
        } | options
        settings = EngineSettings(name, f"tpu-{chip}", **options)
        split, mesh = (
            Split(spec, tensor, ranks, settings.expert_parallel),
            tpu_mesh(chip, tensor * ranks, ranks),
        )
        layout, limits = engine_sizes(settings, shape_of(spec), "tpu")
        mtp = uses_head(settings, shape_of(spec))
        storage = Storage(fp8_names=QwensFp8(), quantization=settings.quantization, mtp=mtp)
        monkeypatch.setattr(
            sizing, "free_device_bytes", lambda *_: profile.memory_bytes // profile.devices_per_chip
        )
        with jax.sharding.use_abstract_mesh(mesh):
            programs = Programs(
                split, layout, limits, mesh, compute_dtype(settings, "tpu"), storage, settings.kernels
            )
            budget = replace(sizing.measure_budget(settings, programs, []), step_bytes=STEP_BYTES)
            sizing.fit_pool(settings, programs, budget)
            yield replace(programs, pages=PAGES), budget

    return build


def steps_of(programs):
    """The largest for prompts, and the largest for streams."""
    tokens, slots = programs.limits.max_step_tokens, programs.limits.rank_sequences
    return [programs.forward(StepShape(size, slots)) for size in (tokens, slots)]


def kernels_in(lowered):
    return set(re.findall(r'@tpu_custom_call.*kernel_name = "([^"]*)', lowered.as_text()))


def donated(lowered):
    return len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", lowered.as_text()))


def collectives_in(lowered):
    """By kind, with a function's counted each time that it is called. None may carry the pool."""
    functions = {
        function.sym_name.value: function
        for function in lowered.compiler_ir().body
        if hasattr(function, "type")
    }
    counts = {}

    def count(operation):
        kind, found = operation.operation.name.partition(".")[2], Counter()
        if kind == "call":
            if (callee := operation.callee.value) not in counts:
                counts[callee] = count(functions[callee])
            return counts[callee]
        if kind in COLLECTIVES:
            assert not any(PAGES in operand.type.shape for operand in operation.operands)
            found[kind] = 1
        inner = (each for region in operation.regions for block in region for each in block)
        return sum(map(count, inner), found)

    return count(functions["main"])


def collectives_wanted(split):
    layers, experts, wanted = split.spec.layers, len(split.spec.expert_layers), Counter()
    if split.tensor > 1:  # two a layer, and one at each end
        wanted.update(all_reduce=2 * layers + 1, all_gather=1)
    if split.ranks > 1:  # two a layer of experts, and two at each end
        wanted.update(all_gather=experts + 2, reduce_scatter=experts + 1, all_to_all=1)
    return wanted


@pytest.mark.parametrize(
    ("name", "chip", "tensor", "ranks", "options"),
    [
        ("Meta-Llama-3.1-8B", "v6e", 4, 1, {}),
        ("Qwen3-8B", "v7", 1, 1, {}),
        ("Qwen3-8B", "v5e", 8, 1, {"kernels": "xla"}),
        ("Qwen3-32B", "v6e", 4, 2, {"quantization": "int8"}),
        ("Qwen3-235B-A22B-FP8", "v6e", 4, 4, {"expert_parallel": 8}),
        ("Qwen3-Coder-480B-A35B-Instruct", "v7", 8, 1, {"quantization": "fp8"}),
        ("Qwen3.5-27B", "v6e", 4, 1, {}),
        ("Qwen3.5-35B-A3B", "v6e", 2, 2, {"state_dtype": "bfloat16"}),
        ("Qwen3.5-35B-A3B", "v5e", 2, 8, {"kernels": "xla"}),
        ("Qwen3.5-397B-A17B", "v7", 2, 8, {}),
        (FLAGSHIP, "v7", 1, 8, {"kv_dtype": "fp8"}),
        (FLAGSHIP, "v7", 8, 1, {"kv_dtype": "fp8"}),
    ],
)
def test_steps_lower_with_few_collectives_and_the_cache_in_place(
    programs_on, name, chip, tensor, ranks, options
):
    with programs_on(name, chip, tensor, ranks, **options) as (programs, _):
        steps, arrays = steps_of(programs), jax.tree.leaves(programs.cache.arrays)
    for step in steps:
        assert collectives_in(step) == collectives_wanted(programs.split)
        assert donated(step) == len(arrays)
        assert bool(kernels_in(step)) == (programs.kernels == "auto")


@pytest.mark.parametrize(
    ("name", "chip", "tensor", "ranks", "options"),
    [
        ("Qwen3.5-27B", "v6e", 4, 1, {"kernels": "xla"}),
        (FLAGSHIP, "v7", 1, 8, {"kv_dtype": "fp8"}),
    ],
)
def test_verifying_and_the_prediction_head_lower(programs_on, name, chip, tensor, ranks, options):
    with programs_on(name, chip, tensor, ranks, **options) as (programs, _):
        shapes, limits, cache = DecodeRole().shapes(programs.limits), programs.limits, programs.cache.arrays
        verifying, streams = max(s for s in shapes if s.verifies), StepShape(*[limits.rank_sequences] * 2)
        forward, settle = programs.forward(verifying), programs.settle(verifying)
        heads = {shape: programs.predict(shape) for shape in (streams, verifying)}
    assert forward.out_info[0].shape == (ranks * verifying.tokens, programs.split.spec.vocab_size)
    assert collectives_in(forward) == collectives_wanted(programs.split)
    assert donated(forward) == len(jax.tree.leaves(cache))
    assert (donated(settle), collectives_in(settle)) == (len(jax.tree.leaves(cache.states)), {})
    # An embedding for the step. For each guess: a layer, a choice of token, and its embedding.
    wanted = {"all_reduce": 4, "all_gather": 1} if tensor > 1 else {"all_gather": 5, "reduce_scatter": 3}
    for shape, head in heads.items():
        assert head.out_info[0].shape == (3, ranks * shape.sequences)
        assert (donated(head), collectives_in(head)) == (1, wanted)
    for lowered in (forward, settle, *heads.values()):
        assert bool(kernels_in(lowered)) == (programs.kernels == "auto")


def test_one_token_with_narrow_heads_lowers_in_float32(programs_on):
    changes = {"num_hidden_layers": 2, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    with programs_on("Qwen3-8B", "v5e", 1, changes=changes, dtype="float32") as (programs, _):
        assert kernels_in(programs.forward(StepShape(1, 1)))


@pytest.mark.parametrize(("tensor", "ranks", "tokens"), [(1, 8, 8e6), (2, 4, 10e6), (8, 1, 3e6)])
def test_the_flagship_fits_one_v7_host_with_no_padding_in_its_pages(programs_on, tensor, ranks, tokens):
    with programs_on(FLAGSHIP, "v7", tensor, ranks, kv_dtype="fp8") as (programs, budget):
        assert programs.limits.head_guesses
        assert budget.most_pages * ranks * programs.layout.page_size > tokens
        assert budget.state_bytes < budget.most_pages * budget.page_bytes
        assert budget.page_bytes * min(tensor, 2) == programs.layout.page_bytes


def test_in_bfloat16_it_does_not(programs_on):
    with pytest.raises(EkidenError, match="do not fit"), programs_on("Qwen3.5-397B-A17B", "v7", 8):
        pass


@pytest.mark.parametrize(
    ("name", "chip", "tensor", "ranks", "options"),
    [
        ("Qwen3-8B", "v5e", 16, 1, {}),
        ("Qwen3.5-35B-A3B", "v6e", 4, 2, {"kernels": "xla"}),
        (FLAGSHIP, "v7", 1, 8, {"kv_dtype": "fp8"}),
        (FLAGSHIP, "v7", 8, 1, {"kv_dtype": "fp8", "state_dtype": "bfloat16"}),
    ],
)
def test_the_sampler_and_the_copies_lower(programs_on, name, chip, tensor, ranks, options):
    with programs_on(name, chip, tensor, ranks, **options) as (programs, _):
        layout, cache, rows = programs.layout, programs.cache, programs.limits.max_sequences
        pages = layout.frame_sizes[-1]
        assert programs.sampling.draw_plain(rows).out_info[0].shape == (rows,)
        assert donated(programs.sampling.draw_steered()) == 1
        assert len(cache.allocate().out_info.pools) == layout.layers
        assert (read := cache.read(pages)).out_info.shape == layout.frame_shape(pages)
        assert collectives_in(read).total() == (tensor > 1) + (ranks > 1)
        assert (donated(write := cache.write(pages)), collectives_in(write)) == (layout.layers, {})
        if programs.snapshots:
            save, restore = programs.snapshots.save(), programs.snapshots.restore()
            assert (donated(save), donated(restore)) == (layout.layers, 2 * layout.state.layers)
            assert (collectives_in(save).total(), collectives_in(restore)) == (tensor > layout.kv_heads, {})
