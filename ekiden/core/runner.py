"""The device, as the worker loop sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray

from ekiden.core.layout import CacheLayout
from ekiden.core.step import Limits, StepPlan, StepResult

T = TypeVar("T")

Pending: TypeAlias = Callable[[], T]
"""Work that the device has been given. Calling it, from any thread, waits for the outcome."""


class Frame(Protocol):
    """A copy of some pages, in the layout's `frame_shape` and `frame_dtype`, on a device or on the host."""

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
    pages: int  # the scheduler may use ids 0 to pages - 1; a multiple of the ranks
    host_pages: int = 0  # the size of the host-memory tier
    page_share: float = 1  # the part of each page that one device holds

    @property
    def rank_pages(self) -> int:
        return self.pages // self.limits.ranks

    @property
    def window_frames(self) -> int:
        return self.identity.layout.frames_in_flight(
            self.limits.max_step_tokens, self.rank_pages * self.page_share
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

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        """Let the last plan draw, if it has constrained spans. Only then may its result be awaited,
        or another plan be submitted.

        A mask depends on the token before, which may have been unknown when the plan was submitted.
        There is one for each such span's slot: a bit for each token, lowest first, in whole 32-bit words.
        A span with guesses has one for each of its draws, end to end.
        """

    def read_pages(self, pages: Sequence[int]) -> Frame:
        """Copy out as many pages as one of the layout's `frame_sizes`, of any ranks."""

    def write_pages(self, pages: Sequence[int], frame: Frame) -> Pending[object]: ...
