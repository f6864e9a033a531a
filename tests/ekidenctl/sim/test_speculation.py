from dataclasses import replace

import pytest

from ekiden.config.schema import Config
from ekidenctl.load.recorder import Window
from ekidenctl.load.workload import open_workload
from ekidenctl.sim.capacity import estimate_load
from ekidenctl.sim.run import Run, Scenario
from tests.support.paper import hybrid_keys


def scenario(folder, speculation, policy="ekiden"):
    config = Config(**hybrid_keys(folder, prefill=3, speculation=speculation))
    aimed = Scenario.aimed(config, open_workload(name="8k1k"), Window(5, 15, 30), None, 10)
    return replace(aimed, policy=policy)


@pytest.mark.parametrize("policy", ["ekiden", "llm-d"])
def test_the_head_shortens_every_policys_tokens_by_less_than_its_acceptance_length(tmp_path, policy):
    plain, guessing = (Run(scenario(tmp_path, kind, policy), 2).finish() for kind in ("none", "mtp"))
    assert 1.5 < plain.tpot_p50_ms / guessing.tpot_p50_ms < 2.73


def test_the_estimate_that_ranks_layouts_counts_the_head(tmp_path):
    assert estimate_load(scenario(tmp_path, "mtp")) > 2 * estimate_load(scenario(tmp_path, "none"))
