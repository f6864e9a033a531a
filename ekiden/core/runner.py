"""The device, as the worker loop sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray

from ekiden.core.layout import CacheLayout
from ekiden.core.step import Limits, StepPlan, StepResult

T = TypeVar("T")

Pending: TypeAlias = Callable[[], T]
"""Work that the device has been given. Calling it, from any thread, waits for the outcome."""


class Frame(Protocol):
    """A copy of some pages, in `CacheLayout.frame_shape`, on a device or on the host."""

    def __array__(self) -> NDArray[Any]: ...


@dataclass(frozen=True, slots=True)
class ModelIdentity:
    """Workers may exchange pages only if these are equal."""

    weights: str  # a digest of the checkpoint and of the settings that change its arithmetic
    vocab_size: int
    layout: CacheLayout


@dataclass(frozen=True, slots=True)
class RunnerInfo:
    identity: ModelIdentity
    limits: Limits
    pages: int  # the scheduler may use ids 0 to pages - 1
    host_pages: int = 0  # the size of the host-memory tier
    page_share: float = 1  # the part of each page that one device holds

    @property
    def window_frames(self) -> int:
        return self.identity.layout.frames_in_flight(
            self.limits.max_step_tokens, self.pages * self.page_share
        )


class Runner(Protocol):
    """Calls come from one thread, do not wait for the device, and take effect in the order made.

    The scheduler leans on that order. A page may be read, shared or given to another sequence as
    soon as the plan that writes it has been submitted.
    """

    @property
    def info(self) -> RunnerInfo: ...

    @property
    def compilations(self) -> int:
        """How many programs this process has compiled or loaded. Constant once ready."""

    def submit(self, plan: StepPlan) -> Pending[StepResult]: ...

    def read_pages(self, pages: Sequence[int]) -> Frame:
        """Copy out as many pages as one of the layout's `frame_sizes`."""

    def write_pages(self, pages: Sequence[int], frame: Frame) -> Pending[object]: ...
