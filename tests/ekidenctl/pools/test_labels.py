import pytest

from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekidenctl.pools.labels import Label


def build(**keys):
    return Label.of(Config(**keys), plan_groups(Config())[0]).build


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer": "other"},
        {"speculation": "none"},
        {"time_scale": 2},
        {"decode": {"max_sequences": 2}},
    ],
)
def test_a_key_that_workers_read_outdates_them(keys):
    assert build(**keys) != build()


def test_counts_and_the_routers_keys_do_not():
    pools = {"decode": {"workers": 3, "max_workers": 9}, "autoscale": {"start_up_s": 1}}
    assert build(**pools, slo={"ttft_ms": 1}, api_keys={"a": "key"}, served_name="b", routers=2) == build()
