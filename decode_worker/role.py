"""How a decode worker fills a step."""

import math

from ekiden.core.settings import RoleName
from ekiden.core.step import Limits, StepShape
from ekiden.scheduler.deadlines import OVERDUE_SHARE, deadline_s, end_turn, order_prompts, slack_s
from ekiden.scheduler.draft import Draft
from ekiden.scheduler.role import growing, prompt_shapes
from ekiden.scheduler.sequence import Sequence

_LONGEST_GAP_TPOTS = 10  # slack adds up over a long reply, but a reader notices one long pause
_OVERHEAD_SHARE = 0.25  # the most that a chunk may spend on touching experts
_BATCH_SHARE = 0.8  # of the tightest target, up to which batch streams may lengthen a step


class DecodeRole:
    """Every stream advances in every step. Prompts get the time that the streams can spare."""

    name: RoleName = "decode"

    def shapes(self, limits: Limits) -> list[StepShape]:
        batches = [StepShape(streams, streams) for streams in growing(1, limits.rank_sequences, 2)]
        return batches + prompt_shapes(limits, limits.rank_sequences, smallest=32) + _verifying_shapes(limits)

    def fill(self, draft: Draft, runnable: list[Sequence]) -> None:
        streams = [s for s in runnable if s.length - s.computed == 1 and not s.batch]
        draft.add_streams(streams)
        if len(streams) == len(runnable):
            return
        tpot_s = min((sequence.tpot_s for sequence in streams), default=math.inf)
        for sequence in runnable:
            if sequence.batch and sequence.gap == 1:
                context = draft.work.context + sequence.length
                if draft.costs.decode_s(draft.work.streams + 1, context) <= _BATCH_SHARE * tpot_s:
                    draft.add_streams([sequence])
        if prompts := order_prompts([sequence for sequence in runnable if sequence.gap > 1], draft):
            _add_prompts(draft, prompts, streams, _LONGEST_GAP_TPOTS * tpot_s)
            end_turn(prompts, draft)


def _verifying_shapes(limits: Limits) -> list[StepShape]:
    """Four tokens a stream. On a CPU, where steps are small, guesses pay only for a few streams."""
    if not limits.max_guesses:
        return []
    most = min(
        limits.rank_sequences, limits.max_step_tokens // 4, 4 if limits.max_step_tokens <= 512 else 128
    )
    return [StepShape(max(4 * streams, 16), streams, True) for streams in growing(4, max(1, most), 2)]


def _add_prompts(draft: Draft, prompts: list[Sequence], streams: list[Sequence], longest_s: float) -> None:
    costs, now, first = draft.costs, draft.starts_s, prompts[0]
    step_s = costs.step_s(draft.work)
    limit_s = min(step_s + slack_s(streams, step_s, now) / (2 if first.batch else 1), longest_s)
    # Slack builds up, so a few efficient chunks serve a prompt sooner than many small ones.
    overhead_s = costs.chunk_overhead_s(draft.work.streams) if streams else 0
    efficient = int(min(overhead_s / _OVERHEAD_SHARE, longest_s / 5) / costs.token_s)
    draft.add_prompts(prompts, limit_s, efficient)

    if draft.work.tokens:
        return
    if now < first.due_s < now + 2 * longest_s < math.inf and draft.remaining_s(first) < longest_s:
        draft.add_prompts([first], longest_s)  # the prompt would surely miss, and the streams only might
    elif now > deadline_s(first):
        draft.add_prompts([first], max(longest_s, draft.smallest_chunk_s(first)))
        first.overdue_s = now + costs.step_s(draft.work) / OVERDUE_SHARE
