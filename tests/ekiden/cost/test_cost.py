import json
import random

import pytest

from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config
from ekiden.core.errors import EkidenError
from ekiden.cost.model import Learner, Work, attention_pairs
from ekiden.cost.shape import read_shape
from ekiden.models.source import fetch
from ekiden.models.spec import read_spec
from tests.support.paper import hybrid_keys
from tests.support.references import REAL_MODEL


@pytest.fixture
def worker(tmp_path):
    return paper_worker(Config(**hybrid_keys(tmp_path)), "decode")


def test_a_shape_counts_the_weights_that_the_model_has(tmp_path):
    hybrid_keys(tmp_path)
    assert read_shape(fetch(REAL_MODEL, weights=False)).weights == pytest.approx(134.5e6, rel=0.001)
    assert read_shape(tmp_path).weights == pytest.approx(397e9, rel=0.005)


@pytest.mark.parametrize(
    ("family", "head_dim"),
    [
        ({"model_type": "qwen3"}, 128),
        ({"architectures": ["Qwen3ForCausalLM"]}, 128),
        ({"model_type": "llama"}, 16),
    ],
)
def test_the_cache_and_the_model_agree_on_a_head_size_that_is_left_out(tmp_path, family, head_dim):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 8}
    config = family | sizes | {"vocab_size": 8, "max_position_embeddings": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_shape(tmp_path).head_dim == read_spec(tmp_path).head_dim == head_dim


@pytest.mark.parametrize(
    ("streams", "published_ms"), [(4, 6.9), (8, 8.03), (16, 10.64), (32, 13.78), (64, 18.41)]
)
def test_the_v7_profile_gives_the_published_decode_steps(worker, streams, published_ms):
    assert worker.costs.step.decode_s(streams, streams * 7834) * 1000 == pytest.approx(published_ms, rel=0.06)


def test_a_hand_off_costs_its_pages_and_the_recurrent_state(worker):
    assert worker.costs.links.network.pull_s(100_000) == pytest.approx(
        (100_000 * 15_360 + (180 << 20)) / 4.5e9, 0.01
    )
    assert worker.costs.links.network.pull_s(0) == 0


def test_a_model_that_does_not_fit_gives_its_budget(tmp_path):
    config = Config(**hybrid_keys(tmp_path, quantization="auto"))
    with pytest.raises(EkidenError, match="its weights take 738 of 768 GiB"):
        paper_worker(config, "decode")


@pytest.mark.parametrize("seed", range(5))
def test_prices_that_start_far_off_are_corrected_by_noisy_steps(worker, seed):
    rng, truth = random.Random(seed), worker.costs.step
    learner = Learner(truth.scaled(rng.choice([0.3, 0.5, 2, 3]) for _ in range(6)))

    def step():
        streams, tokens = rng.randint(1, 30), rng.choice([0, 0, 0, 512, 8192])
        return Work(streams, tokens, streams * 100_000, attention_pairs(100_000, tokens))

    for _ in range(3000):
        work = step()
        learner.observe(work, truth.step_s(work) * rng.gauss(1, 0.05) * (100 if rng.random() < 0.002 else 1))
    for work in [step() for _ in range(20)]:
        assert learner.costs.step_s(work) == pytest.approx(truth.step_s(work), rel=0.15)
