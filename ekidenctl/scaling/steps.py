"""From the groups that there are to the workers that are wanted."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple, TypeAlias

from ekiden.config.schema import Config
from ekiden.config.topology import Group, Member, form_group, plan_groups
from ekiden.core.settings import ROLES, RoleName

Counts: TypeAlias = Mapping[RoleName, int]
State: TypeAlias = Literal["waiting", "starting", "ready", "leaving"]  # the first is for chips
Kind: TypeAlias = tuple[RoleName, ...]  # a group's roles

_DISCOVERY_S = 3  # for routers to find a worker that is ready
_PATIENCE_S = 15  # for spare chips, before an outdated group gives up its own
_LAST_PATIENCE_S = 600  # likewise, if nothing would be left to serve


@dataclass(eq=False)
class Unit:
    """A group, from when it is asked for until its chips are free again."""

    group: Group
    changes_role: bool
    since_s: float
    state: State = "waiting"
    outdated: bool = False  # it was started from another config
    sequences: int = 0
    roles: list[RoleName] = field(init=False)  # of its members, now

    def __post_init__(self) -> None:
        self.roles = [member.role for member in self.group.members]


class Add(NamedTuple):
    group: Group


class Remove(NamedTuple):
    unit: Unit


class ChangeRole(NamedTuple):
    unit: Unit
    member: int
    role: RoleName


Step: TypeAlias = Add | Remove | ChangeRole


def count_workers(units: Collection[Unit]) -> Counter[RoleName]:
    return Counter(role for unit in units if unit.state != "leaving" for role in unit.roles)


def steps_toward(config: Config, wanted: Counts, units: Collection[Unit], now: float) -> Iterator[Step]:
    """The caller applies each step to `units` before it takes the next."""
    while step := _role_change(wanted, units) or _start_or_stop(config, wanted, units, now):
        yield step


def _role_change(wanted: Counts, units: Collection[Unit]) -> ChangeRole | None:
    """It takes no time and keeps the cache, so it goes before any start."""
    present = count_workers(units)
    spare, short = sorted(ROLES, key=lambda role: wanted[role] - present[role])
    able = [u for u in units if u.changes_role and u.state == "ready" and spare in u.roles and not u.outdated]
    if not (able and present[spare] > wanted[spare] and present[short] < wanted[short]):
        return None
    unit = min(able, key=lambda unit: unit.sequences)
    return ChangeRole(unit, unit.roles.index(spare), short)


def _start_or_stop(
    config: Config, wanted: Counts, units: Collection[Unit], now: float
) -> Add | Remove | None:
    if config.kv_transfer == "ici":
        shape = _first_roles(plan_groups(config)[0])
        kinds = Counter({shape: sum(wanted.values()) // len(shape)})
        kind_of = {unit: _first_roles(unit.group) for unit in units}
    else:
        kinds = Counter({(role,): wanted[role] for role in ROLES})
        kind_of = {unit: tuple(unit.roles) for unit in units}
    staying = sorted((unit for unit in units if unit.state != "leaving"), key=_worth)
    old = [unit for unit in staying if unit.outdated or kind_of[unit] not in kinds]
    new = [unit for unit in staying if unit not in old]
    present = Counter(kind_of[unit] for unit in new)

    if surplus := [unit for unit in new if present[kind_of[unit]] > kinds[kind_of[unit]]]:
        return Remove(surplus[0])
    if old:
        # Replaced one at a time, so that it takes no second fleet.
        everyone = Counter(kind_of[unit] for unit in staying)
        first = min(old, key=lambda u: (u.state == "ready", kinds[kind_of[u]] - everyone[kind_of[u]]))
        workers_left = sum(len(unit.roles) for unit in staying if unit is not first)
        coming = [unit for unit in new if unit.state != "ready" or now - unit.since_s < _DISCOVERY_S]
        if first.state != "ready":
            return Remove(first)
        if len(staying) < len(units):
            return None
        if coming:
            is_last = not any(u.state == "ready" and "decode" in u.roles for u in staying if u is not first)
            waited_s = max(now - unit.since_s if unit.state == "waiting" else 0 for unit in coming)
            return Remove(first) if waited_s > (_LAST_PATIENCE_S if is_last else _PATIENCE_S) else None
        if workers_left >= sum(wanted.values()):
            return Remove(first)
    missing = max(kinds - present, key=lambda kind: "decode" in kind, default=None)
    return Add(_new_group(config, missing, units)) if missing else None


def _first_roles(group: Group) -> Kind:
    return tuple(member.role for member in group.members)


def _worth(unit: Unit) -> tuple[bool, bool, int, float]:
    return unit.state == "ready", unit.state == "starting", unit.sequences, -unit.since_s


def _new_group(config: Config, kind: Kind, units: Collection[Unit]) -> Group:
    """Its members take the lowest free numbers."""
    taken = {member.id for unit in units for member in unit.group.members}
    members = []
    for role in kind:
        name = next(name for index in count() if (name := f"{role}-{index}") not in taken)
        taken.add(name)
        members.append(Member(name, role, config.pool(role).devices))
    return form_group(config, members)
