import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups, slice_shape
from ekiden.core.errors import EkidenError


def plan(prefill, decode, **keys):
    """Each pool is (workers, tensor_parallel)."""
    prefill, decode = ({"workers": workers, "tensor_parallel": size} for workers, size in (prefill, decode))
    return plan_groups(Config(prefill=prefill, decode=decode, **keys))


def test_without_ici_each_worker_is_a_group():
    assert [group.name for group in plan((1, 1), (2, 1))] == ["prefill-0", "decode-0", "decode-1"]


def test_ici_forms_as_many_like_groups_as_it_can():
    assert [group.name for group in plan((2, 1), (4, 1), kv_transfer="ici")] == [
        "prefill-0+decode-0+decode-2",
        "prefill-1+decode-1+decode-3",
    ]


@pytest.mark.parametrize(
    ("hardware", "devices", "hosts", "shape"),
    [
        ("cpu", 64, 1, None),
        ("gpu", 16, 1, None),
        ("tpu-v5e", 2, 1, None),
        ("tpu-v6e", 8, 1, None),
        ("tpu-v6e", 16, 4, "4x4"),
        ("tpu-v7", 8, 1, None),
        ("tpu-v7", 16, 2, "2x2x2"),
        ("tpu-v7", 128, 16, "4x4x4"),
    ],
)
def test_the_hardware_decides_how_many_hosts_a_worker_spans(hardware, devices, hosts, shape):
    [group] = plan((0, 1), (1, devices), hardware=hardware)
    assert group.hosts == hosts
    assert hosts == 1 or slice_shape(hardware, group) == shape


def test_small_workers_share_a_host_beside_one_that_spans_two():
    [group] = plan((4, 2), (1, 8), hardware="tpu-v6e", kv_transfer="ici")
    assert [list(group.hosts_of(member)) for member in group.members] == [[2], [2], [3], [3], [0, 1]]


@pytest.mark.parametrize(
    ("prefill", "decode", "keys", "reason"),
    [
        ((0, 1), (2, 1), {"kv_transfer": "ici"}, "prefill.workers is 0"),
        ((1, 6), (1, 1), {"devices_per_host": 4}, "6 devices do not divide into hosts of 4"),
        ((1, 1), (1, 2), {"hardware": "tpu-v7"}, "half of one"),
        ((1, 4), (2, 4), {"hardware": "tpu-v6e", "kv_transfer": "ici"}, "no slice has 12 chips"),
        ((1, 3), (1, 1), {"hardware": "tpu-v5e"}, "no slice has 3 chips"),
        ((1, 16), (1, 1), {"hardware": "tpu-v6e", "devices_per_host": 8}, "has 4 devices on each"),
        ((1, 2), (2, 3), {"kv_transfer": "ici", "devices_per_host": 4}, "decode-1 would straddle"),
    ],
)
def test_an_impossible_topology_is_refused_with_the_reason(prefill, decode, keys, reason):
    with pytest.raises(EkidenError, match=reason):
        plan(prefill, decode, **keys)


pools = st.tuples(st.integers(1, 6), st.sampled_from([1, 2, 3, 4, 8]))


@settings(derandomize=True, deadline=None)
@given(pools, pools, st.integers(1, 8))
def test_a_plan_gives_each_device_to_one_worker_and_each_worker_its_leaders_first(prefill, decode, per_host):
    try:
        groups = plan(prefill, decode, kv_transfer="ici", devices_per_host=per_host)
    except EkidenError:
        return
    assert len({member for group in groups for member in group.members}) == prefill[0] + decode[0]
    for group in groups:
        assert group.devices_per_host <= per_host
        assert sorted(d for one in group.members for d in group.devices_of(one)) == list(range(group.devices))
        for member in group.members:
            hosts = group.hosts_of(member)
            others = [group.hosts_of(other) for other in group.members if other != member]
            assert len(hosts) == 1 or not any(set(hosts) & set(other) for other in others)
