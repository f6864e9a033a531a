import pytest
from pydantic import ValidationError

from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config, Pool
from ekiden.config.sizes import engine_sizes
from ekiden.config.topology import plan_groups
from ekiden.core.errors import EkidenError
from ekiden.core.step import Limits
from ekiden.cost.shape import shape_of
from tests.support.paper import hybrid_keys
from tests.support.published import published_spec


@pytest.fixture
def sizes_of(tmp_path):
    def sizes(pool, name="Qwen3.5-397B-A17B", hardware="tpu-v7", **keys):
        settings = Config(hardware=hardware, decode=pool, max_context=1000, **keys).engine_settings(
            "decode", 1
        )
        return engine_sizes(settings, shape_of(published_spec(name, tmp_path)), hardware.partition("-")[0])

    return sizes


@pytest.mark.parametrize(
    ("pool", "keys", "limits"),
    [
        ({"tensor_parallel": 8}, {}, (256, 8192, 1)),
        ({"data_parallel": 8}, {}, (8 * 64, 1024, 8)),
        ({"data_parallel": 8}, {"state_dtype": "bfloat16"}, (8 * 128, 1024, 8)),
        ({"data_parallel": 2}, {"name": "Qwen3-8B"}, (2 * 256, 2048, 2)),
        ({}, {"name": "Qwen3.5-35B-A3B", "hardware": "cpu"}, (8, 512, 1)),
    ],
)
def test_default_sizes_follow_the_ranks_and_the_state(sizes_of, pool, keys, limits):
    assert sizes_of(pool, speculation="none", **keys)[1] == Limits(1000, *limits)


def test_only_the_config_narrows_a_type(sizes_of):
    default, narrow = sizes_of({})[0], sizes_of({}, kv_dtype="fp8", state_dtype="bfloat16")[0]
    assert (default.dtype, default.state.dtype, default.page_bytes) == ("bfloat16", "float32", 256 * 32 << 10)
    assert (narrow.dtype, narrow.state.dtype, narrow.state.taps_dtype) == (
        "float8_e4m3fn",
        "bfloat16",
        "bfloat16",
    )


@pytest.mark.parametrize(
    ("keys", "layers", "guesses"),
    [
        ({}, 16, (15, 3)),
        ({"speculation": "mtp"}, 16, (15, 3)),
        ({"speculation": "ngram"}, 15, (15, 0)),
        ({"speculation": "none"}, 15, (0, 0)),
        ({"name": "Qwen3-8B"}, 36, (15, 0)),
    ],
)
def test_the_head_adds_a_layer_even_in_a_pool_too_small_to_guess(sizes_of, keys, layers, guesses):
    (layout, limits), (small_layout, small) = sizes_of({}, **keys), sizes_of({"max_step_tokens": 8}, **keys)
    assert (layout.layers, (limits.max_guesses, limits.head_guesses)) == (layers, guesses)
    assert (small_layout, small.max_guesses, small.head_guesses) == (layout, 0, 0)


def test_mtp_needs_a_head(sizes_of):
    with pytest.raises(EkidenError, match="has no prediction head"):
        sizes_of({}, name="Qwen3-8B", speculation="mtp")


def test_on_paper_the_head_is_used_only_if_asked_for_and_takes_memory(tmp_path):
    auto, mtp = (
        paper_worker(Config(**hybrid_keys(tmp_path, speculation=mode)), "decode").info
        for mode in ("auto", "mtp")
    )
    assert (auto.limits.max_guesses, auto.limits.head_guesses, mtp.limits.head_guesses) == (0, 0, 3)
    assert 0.9 < mtp.pages / auto.pages < 0.99 * 15 / 16


def test_a_worker_has_the_devices_of_all_its_ranks():
    config = Config(
        hardware="tpu-v7", prefill={"workers": 0}, decode={"tensor_parallel": 2, "data_parallel": 8}
    )
    assert [(group.devices, group.hosts) for group in plan_groups(config)] == [(16, 2)]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"max_sequences": 6}, "multiple of data_parallel"),
        ({"max_sequences": 8, "max_step_tokens": 1}, "at least max_sequences / data_parallel"),
        ({"expert_parallel": 8}, "expert_parallel must divide"),
    ],
)
def test_sizes_that_ranks_cannot_share_are_refused(keys, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Pool(data_parallel=4, **keys)
