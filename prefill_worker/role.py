"""How a prefill worker fills a step."""

from ekiden.core.settings import RoleName
from ekiden.core.step import Limits, StepShape
from ekiden.scheduler.deadlines import end_turn, order_prompts
from ekiden.scheduler.draft import Draft
from ekiden.scheduler.role import prompt_shapes
from ekiden.scheduler.sequence import Sequence

_PROMPTS_PER_STEP = 16  # each costs a row of logits, and a few already fill a step


class PrefillRole:
    """Nobody is reading a stream here, so every step is as large as the limits allow."""

    name: RoleName = "prefill"

    def shapes(self, limits: Limits) -> list[StepShape]:
        return prompt_shapes(limits, min(_PROMPTS_PER_STEP, limits.rank_sequences), smallest=64)

    def fill(self, draft: Draft, runnable: list[Sequence]) -> None:
        prompts = order_prompts(runnable, draft)
        draft.add_prompts(prompts)
        end_turn(prompts, draft)
