"""The autoscaler in the simulator, which runs it as the controller does."""

import pytest

from ekiden.config.schema import Config
from ekidenctl.scaling.autoscaler import Autoscaler
from ekidenctl.scaling.splits import Split, allowed_splits
from ekidenctl.scaling.steps import count_workers
from tests.support.paper import PaperCluster

SLO = {"ttft_ms": 5000, "tpot_ms": 10}
RANGE = {"workers": 1, "min_workers": 1, "max_workers": 6}


def cluster_of(folder, **keys):
    cluster = PaperCluster(folder, **{"slo": SLO, "autoscale": {"start_up_s": 20}} | keys)
    cluster.start_balancing()
    return cluster


def counts(cluster):
    present = count_workers(cluster.units)
    return present["prefill"], present["decode"]


def attainment(calls):
    met = [not call.error and call.ttft_s <= 5 and call.tpot_s <= 0.0101 for call in calls]
    return sum(met) / len(met)


def test_a_pool_grows_out_of_an_overload_holds_still_and_shrinks_with_no_stream_lost(tmp_path):
    cluster = cluster_of(tmp_path, prefill=0, decode=RANGE)
    calls = cluster.ask_steadily(240, 3, 100, 1000)
    assert attainment(calls[:90]) < 0.7
    sizes, steady = set(), []
    for _ in range(6):
        steady += cluster.ask_steadily(20, 3, 100, 1000)
        sizes.add(counts(cluster))
    assert len(sizes) == 1
    assert 1 < counts(cluster)[1] < 5

    calls += steady + cluster.ask_steadily(240, 0.3, 100, 1000)
    cluster.wait(20)
    assert attainment(steady) > 0.9
    assert (counts(cluster), len(cluster.fleet.workers), cluster.chips) == ((0, 1), 1, 4)
    assert all(call.error.kind == "overloaded" if call.error else call.tokens == 1000 for call in calls)


def test_pools_of_different_layouts_are_sized_apart(tmp_path):
    cluster = cluster_of(tmp_path, prefill=RANGE, decode=RANGE | {"workers": 3, "tensor_parallel": 16})
    cluster.ask_steadily(200, 3, 20_000, 2)
    prefill, decode = counts(cluster)
    assert prefill > 1
    assert decode < 3
    assert all(worker.id.startswith(worker.role) for worker in cluster.fleet.ready())


def test_a_target_that_no_fleet_could_meet_adds_no_worker(tmp_path):
    cluster = cluster_of(tmp_path, prefill=RANGE, decode=RANGE, slo={"ttft_ms": 1})
    cluster.ask_steadily(100, 1, 2000, 20)
    assert counts(cluster) == (1, 1)


@pytest.mark.parametrize(
    ("keys", "splits"),
    [
        ({}, [(1, 3), (2, 3), (3, 3)]),
        ({"autoscale": {"roles_only": True}}, [(1, 2), (2, 1)]),
        ({"kv_transfer": "ici"}, [(1, 2), (2, 4), (3, 6)]),
    ],
)
def test_the_splits_that_a_config_allows(keys, splits):
    config = Config(prefill=RANGE | {"max_workers": 3}, decode=RANGE | {"workers": 2}, **keys)
    assert allowed_splits(config, lambda split: split.decode >= 3) == [Split(*pair) for pair in splits]


def test_an_edit_to_workers_is_obeyed_at_once():
    autoscaler = Autoscaler(Config(decode=RANGE), [], 0)
    for decode, workers in [({"workers": 5}, 5), ({"workers": 5, "max_workers": 9}, 5), ({"workers": 2}, 2)]:
        autoscaler.configure(Config(decode=RANGE | decode), 1)
        assert autoscaler.decide([], 2) == {"prefill": 1, "decode": workers}


def test_roles_only_needs_pools_that_can_swap_workers():
    with pytest.raises(ValueError, match="roles_only needs min_workers and max_workers in both pools"):
        Config(decode=RANGE, autoscale={"roles_only": True})


def test_a_load_that_comes_and_goes_does_not_make_the_pool_flap(tmp_path):
    cluster, sizes = cluster_of(tmp_path, prefill=0, decode=RANGE), []
    for _ in range(3):
        cluster.ask_steadily(120, 3, 100, 1000)
        cluster.ask_steadily(200, 0.1, 100, 1000)
        sizes.append(counts(cluster)[1])
    assert sizes[0] == 1 < sizes[1]
