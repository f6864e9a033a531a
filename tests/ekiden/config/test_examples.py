from pathlib import Path

import pytest

from ekiden.config.load import load_config
from ekiden.config.paper import paper_worker
from ekiden.config.topology import plan_groups
from ekiden.core.settings import ROLES
from ekiden.models.source import fetch
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from tests.support.published import PUBLISHED, published_spec

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.yaml"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_can_be_placed_and_split_and_holds_the_models_whole_context(path, tmp_path):
    config = load_config(path)
    if (name := config.model.rpartition("/")[2]) in PUBLISHED:
        published_spec(name, tmp_path)
        config = load_config(path, model=str(tmp_path))
    spec = read_spec(fetch(config.model, weights=False))
    assert plan_groups(config)
    for role in ROLES:
        pool = config.pool(role)
        Split(spec, pool.tensor_parallel, pool.data_parallel, pool.expert_parallel)
        assert paper_worker(config, role).info.limits.max_context == spec.max_positions
