"""How a prefill worker fills a step."""

from ekiden.core.settings import RoleName
from ekiden.core.step import Limits, StepShape
from ekiden.scheduler.role import Fill, doublings, share_prefill
from ekiden.scheduler.sequence import Sequence

_SMALLEST_STEP_TOKENS = 16
_PROMPTS_PER_STEP = 8  # each costs a row of logits, and a few already fill a step


class PrefillRole:
    """Nobody is reading a stream here, so every step is as large as the limits allow."""

    name: RoleName = "prefill"

    def shapes(self, limits: Limits) -> list[StepShape]:
        sizes = doublings(_SMALLEST_STEP_TOKENS, limits.max_step_tokens)
        return [StepShape(tokens, min(tokens, _rows(limits))) for tokens in sizes]

    def fill(self, runnable: list[Sequence], limits: Limits, now: float) -> Fill:
        return Fill(share_prefill(runnable, limits.max_step_tokens, _rows(limits)))


def _rows(limits: Limits) -> int:
    return min(_PROMPTS_PER_STEP, limits.max_sequences)
