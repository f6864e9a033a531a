"""What differs between a prefill worker and a decode worker."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from ekiden.core.settings import RoleName
from ekiden.core.step import Limits, StepShape
from ekiden.scheduler.draft import Draft
from ekiden.scheduler.sequence import Sequence


class Role(Protocol):
    @property
    def name(self) -> RoleName: ...

    def shapes(self, limits: Limits) -> Iterable[StepShape]:
        """What to compile. The largest must hold the most tokens and the most sequences."""

    def fill(self, draft: Draft, runnable: list[Sequence]) -> None:
        """Choose the next step from sequences in order of admission, of which there is at least one."""


def roles_for(first: RoleName, roles: Mapping[RoleName, Role], *, changes: bool) -> list[Role]:
    return [roles[first], *(role for name, role in roles.items() if changes and name != first)]


def shapes_for(roles: Iterable[Role], limits: Limits) -> set[StepShape]:
    return {shape for role in roles for shape in role.shapes(limits)}


def growing(smallest: int, largest: int, factor: int) -> list[int]:
    """From `smallest`, each `factor` times the last, ending with `largest` itself."""
    sizes = []
    while smallest < largest:
        sizes.append(smallest)
        smallest *= factor
    return [*sizes, largest]


def prompt_shapes(limits: Limits, sequences: int, smallest: int) -> list[StepShape]:
    """Few of them where steps are small. That is on a CPU, where each program takes about 100 MiB."""
    largest = limits.max_step_tokens
    smaller = [size for size in growing(smallest, largest, 2)[:-1] if size <= 128 or largest > 512]
    return [StepShape(size, min(size // 4, sequences)) for size in smaller] + [StepShape(largest, sequences)]
