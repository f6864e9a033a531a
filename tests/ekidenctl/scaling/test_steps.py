from random import Random

import pytest

from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekidenctl.scaling.steps import Add, Remove, Unit, count_workers, steps_toward


def config_of(prefill, decode, **keys):
    return Config(prefill={"workers": prefill}, decode={"workers": decode}, **keys)


def running(config, *, changes_role=False, outdated=False):
    return [Unit(group, changes_role, 0, "ready", outdated) for group in plan_groups(config)]


def act(config, units, now=100):
    """Take the steps toward the config's counts, and describe them."""
    wanted, taken = {"prefill": config.prefill.workers, "decode": config.decode.workers}, []
    for step in steps_toward(config, wanted, units, now):
        if isinstance(step, Add):
            units.append(Unit(step.group, False, now))
            taken.append(f"add {step.group.name}")
        elif isinstance(step, Remove):
            step.unit.state = "leaving"
            taken.append(f"remove {step.unit.group.name}")
        else:
            step.unit.roles[step.member] = step.role
            taken.append(f"{step.unit.group.name} becomes {step.role}")
    return taken


@pytest.mark.parametrize("transport", ["grpc", "ici"])
def test_a_first_start_makes_the_groups_of_the_plan(transport):
    config, units = config_of(2, 4, kv_transfer=transport), []
    act(config, units)
    assert sorted(len(unit.roles) for unit in units) == sorted(len(g.members) for g in plan_groups(config))
    assert len({member.id for unit in units for member in unit.group.members}) == 6


def test_a_role_changes_before_anything_starts_but_only_where_it_can():
    before, after = config_of(2, 1), config_of(1, 3)
    assert act(after, running(before, changes_role=True)) == ["prefill-0 becomes decode", "add decode-1"]
    assert act(after, running(before)) == ["remove prefill-0", "add decode-1", "add decode-2"]


def test_the_one_that_is_not_ready_goes_first_and_then_the_least_busy():
    units = running(config_of(0, 3))
    units[0].sequences, units[2].state = 5, "starting"
    assert act(config_of(0, 1), units) == ["remove decode-2", "remove decode-1"]


def test_an_outdated_group_makes_way_when_no_chips_come_but_the_last_waits_longer():
    config = config_of(0, 2)
    units = running(config, outdated=True)
    assert act(config, units, 100) == ["add decode-2"]
    assert act(config, units, 110) == []
    assert act(config, units, 120) == ["remove decode-0"]

    alone = config_of(0, 1)
    units = running(alone, outdated=True)
    assert act(alone, units, 100) + act(alone, units, 400) == ["add decode-1"]
    assert act(alone, units, 800) == ["remove decode-0"]


@pytest.mark.parametrize("seed", range(60))
def test_any_change_ends_as_asked_and_something_always_serves(seed):
    random = Random(seed)
    transport, outdated = random.choice(["grpc", "ici"]), random.random() < 0.5
    before, after = (
        config_of(random.randint(1, 4), random.randint(1, 4), kv_transfer=transport) for _ in "ab"
    )
    units = running(before, changes_role=transport == "grpc" and seed % 2, outdated=outdated)
    most = max(len(units), len(plan_groups(after)))
    for now in range(100, 300):
        act(after, units, now)
        assert any(unit.state == "ready" and "decode" in unit.roles for unit in units)
        assert len(units) <= most + 1 or not outdated or transport == "ici"
        for unit in list(units):
            if unit.state == "leaving" and random.random() < 0.5:
                units.remove(unit)
            elif unit.state == "waiting" and random.random() < 0.5:
                unit.state, unit.since_s = "ready", now
    assert count_workers(units) == {"prefill": after.prefill.workers, "decode": after.decode.workers}
    assert [len(unit.roles) for unit in units] == [len(group.members) for group in plan_groups(after)]
    assert not any(unit.outdated for unit in units)
