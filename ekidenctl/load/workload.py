"""A workload: a trace or a built-in name, read once and replayed at any load."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ekiden.core.errors import EkidenError
from ekidenctl.load import generated
from ekidenctl.load.closed_loop import ClosedLoop
from ekidenctl.load.open_loop import OpenLoop
from ekidenctl.load.replay import Replay, ReplaySettings
from ekidenctl.load.script import TimedRequest
from ekidenctl.load.traces import Trace, read_trace

_AGENT_TTFT_S = 2.0
_OTHER_TTFT_S = 5.0


@dataclass(frozen=True)
class Workload:
    name: str
    trace: Trace
    ttft_s: float  # the target, unless the user gives one

    @property
    def closed_loop(self) -> bool:
        """Whether load counts live agents or clients. If not, it is a multiple of the recorded rate."""
        return bool(self.trace.conversations)

    def rounded(self, load: float) -> float:
        """Whole agents or clients, or a multiple to three digits."""
        return max(1, round(load)) if self.closed_loop else float(f"{load:.3g}")

    def replay(self, settings: ReplaySettings) -> Replay:
        for option, value in (("--load", settings.load), ("--scale", settings.scale)):
            if not 0 < value < math.inf:
                raise EkidenError(f"{option} must be a number above 0, not {value:g}.")
        if self.closed_loop:
            return ClosedLoop(self.trace.conversations, settings)
        return OpenLoop(self.trace.requests, settings)

    def half(self, which: str) -> "Workload":
        """The `even` or the `odd` conversations, counted from zero: tune on one half and report the other."""
        parity = ("even", "odd").index(which)
        trace = Trace(self.trace.conversations[parity::2], _alternate(self.trace.requests, parity))
        if not (trace.conversations or trace.requests):
            raise EkidenError(f"{self.name} has one conversation, so it has no {which} half.")
        return replace(self, name=f"{self.name} ({which} half)", trace=trace)


def open_workload(trace: Path | None = None, name: str | None = None, half: str | None = None) -> Workload:
    """From the options `--trace`, `--workload` and `--half`."""
    if (trace is None) == (name is None):
        raise EkidenError("Give either --trace PATH or --workload 8k1k|agentic.")
    if trace is not None:
        recorded = read_trace(trace)
        workload = Workload(
            trace.name or str(trace), recorded, _AGENT_TTFT_S if recorded.conversations else _OTHER_TTFT_S
        )
    elif name == "agentic":
        workload = Workload("agentic", Trace(generated.coding_agents()), _AGENT_TTFT_S)
    elif name == "8k1k":
        workload = Workload("8k1k", Trace(generated.fixed_lengths(8192, 1024)), _OTHER_TTFT_S)
    else:
        raise EkidenError(f"There is no workload named {name!r}. The built-in ones are 8k1k and agentic.")
    return workload.half(half) if half else workload


def _alternate(requests: list[TimedRequest], parity: int) -> list[TimedRequest]:
    numbers: dict[object, int] = {}
    kept = []
    for index, request in enumerate(requests):
        conversation = ("alone", index) if request.conversation is None else request.conversation
        if numbers.setdefault(conversation, len(numbers)) % 2 == parity:
            kept.append(request)
    return kept
