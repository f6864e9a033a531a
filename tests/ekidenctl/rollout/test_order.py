import pytest

from ekidenctl.rollout.__main__ import slices_of
from ekidenctl.rollout.order import SETTLE_S, Rollout, Slice


def old(workers=1, leaving=False):
    return Slice(("old",), True, leaving, workers)


def new(workers=1):
    return Slice(("new",), False, False, workers)


def begun():
    rollout, slices = Rollout(), [old(2), old(2), old(2)]
    assert rollout.may_proceed(slices, 3, 0)
    rollout.take(slices)
    return rollout


@pytest.mark.parametrize(
    ("slices", "replicas", "at_once", "in_the_end"),
    [
        ([old(2, leaving=True), old(2), old(2)], 3, False, False),
        ([old(2), old(2)], 3, False, False),  # the new pod cannot be made
        ([new(0), old(2), old(2)], 3, False, False),  # its worker never starts
        ([new(1), old(2), old(2)], 3, False, True),  # one of its two workers is late, or no longer wanted
        ([old(2), old(2)], 2, False, True),  # the pool has shrunk
        ([new(2), old(2), old(2)], 3, True, True),
        ([new(2), new(0), old(2), old(2)], 4, True, True),  # a spare pod finds no chips
    ],
)
def test_the_next_slice_waits_for_the_last_ones_workers(slices, replicas, at_once, in_the_end):
    rollout = begun()
    assert rollout.may_proceed(slices, replicas, 1) == at_once
    assert rollout.may_proceed(slices, replicas, 1 + SETTLE_S) == in_the_end


def test_a_restarted_job_does_not_carry_a_bad_upgrade_further():
    assert not Rollout().may_proceed([new(0), old(), old()], 3, 0)


def test_slices_that_serve_nothing_go_first():
    assert Rollout().take([old(1), new(0), old(0)]) == old(0)
    assert Rollout().take([new(), new()]) is None


def test_a_slices_pods_go_together():
    def pod(name, group, index, revision):
        labels = {"ray.io/group": group, "ray.io/worker-group-replica-index": index}
        metadata = {"name": name, "labels": labels, "annotations": {"ekiden/revision": revision}}
        return {"metadata": metadata, "status": {"podIP": f"address of {name}"}}

    pods = [pod("a", "big", "0", "1"), pod("b", "big", "1", "2"), pod("c", "big", "0", "1")]
    pods += [pod("d", "big", "1", "2"), pod("e", "small", "0", "1")]
    assert slices_of(pods, "2", ["address of c", "address of e", "address of e"]) == [
        Slice(("a", "c"), stale=True, leaving=False, workers=1),
        Slice(("b", "d"), stale=False, leaving=False, workers=0),
        Slice(("e",), stale=True, leaving=False, workers=2),
    ]
