"""How a decode worker fills a step."""

from ekiden.core.settings import RoleName
from ekiden.core.step import Limits, StepShape
from ekiden.scheduler.role import Fill, doublings, share_prefill
from ekiden.scheduler.sequence import Sequence


class DecodeRole:
    """Every stream advances in every step. Prompts share the room that is left."""

    name: RoleName = "decode"

    def shapes(self, limits: Limits) -> list[StepShape]:
        sizes = {*doublings(1, limits.max_sequences), *doublings(1, limits.max_step_tokens)}
        return [StepShape(tokens, min(tokens, limits.max_sequences)) for tokens in sorted(sizes)]

    def fill(self, runnable: list[Sequence], limits: Limits, now: float) -> Fill:
        streams = [(sequence, 1) for sequence in runnable if sequence.gap == 1]
        prompts = [sequence for sequence in runnable if sequence.gap > 1]
        room = limits.max_step_tokens - len(streams)
        return Fill(streams + share_prefill(prompts, room, len(prompts)))
