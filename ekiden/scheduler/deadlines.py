"""In what order prompts go, and how much of a step they may take from streams."""

import math
from collections.abc import Iterable

from ekiden.scheduler.draft import Draft
from ekiden.scheduler.sequence import Sequence

# Both count in a prompt's own work. So short prompts pass long ones, but not for ever.
_STRETCH = 3  # how long a prompt should take, even if its target allows more
_PATIENCE = 4  # how much longer one that cannot meet its target may wait, before it is given turns

_SHORT_SHARE = 0.15  # of the TTFT target: the most work of a prompt that counts as short
_STEP_MARGIN = 0.75  # of a full step: a first token also waits for the others' part of its step
OVERDUE_SHARE = 0.25  # of a worker's time, for prompts that its spare time has failed to serve


def order_prompts(prompts: list[Sequence], draft: Draft) -> list[Sequence]:
    """Those that can meet a target go first, the short ones ahead. Then the others, and batch prompts.

    One of the others that is overdue goes ahead of all, until `end_turn`.
    """
    work_s = {sequence: draft.remaining_s(sequence) for sequence in prompts}
    batch = [sequence for sequence in prompts if sequence.batch]
    ordinary = [sequence for sequence in prompts if not sequence.batch]
    for sequence in ordinary:
        if sequence.overdue_s is None and sequence.due_s == math.inf:
            sequence.overdue_s = sequence.arrived_s + _STRETCH * work_s[sequence]
    now, full_step_s = draft.starts_s, draft.costs.prefill_s(0, draft.step_tokens, draft.step_tokens)
    spare_s = _give_up_on_the_largest(_in_time(ordinary), work_s, now + _STEP_MARGIN * full_step_s)

    def soon_s(sequence: Sequence) -> float:
        return min(deadline_s(sequence), sequence.arrived_s + _STRETCH * work_s[sequence])

    in_time = sorted(_in_time(ordinary), key=soon_s if spare_s > 2 * full_step_s else deadline_s)
    tightest_s = min([sequence.due_s - sequence.arrived_s for sequence in in_time], default=0)
    in_time.sort(key=lambda sequence: not is_short(work_s[sequence], tightest_s))
    others = sorted((sequence for sequence in ordinary if sequence.overdue_s is not None), key=soon_s)
    turn = [sequence for sequence in others if in_time and deadline_s(sequence) <= now][:1]
    return turn + in_time + [sequence for sequence in others if sequence not in turn] + batch


def end_turn(ordered: list[Sequence], draft: Draft) -> None:
    """If an overdue prompt has gone ahead of others in this step, none does so again for a while."""
    if draft.work.tokens and ordered[0].overdue_s is not None and _in_time(ordered):
        next_turn_s = draft.starts_s + draft.costs.step_s(draft.work) / OVERDUE_SHARE
        for sequence in ordered:
            if sequence.overdue_s is not None:
                sequence.overdue_s = max(sequence.overdue_s, next_turn_s)


def is_short(work_s: float, target_s: float) -> bool:
    return work_s <= _SHORT_SHARE * target_s


def deadline_s(prompt: Sequence) -> float:
    return prompt.due_s if prompt.overdue_s is None else prompt.overdue_s


def slack_s(streams: Iterable[Sequence], step_s: float, now: float) -> float:
    """How long every stream can be held up and still meet its target.

    TPOT is a mean, so a stream may fall behind if it catches up before it ends. It is unlikely to end
    before it is as long as a short reply; after that it must keep to its schedule. One that is far
    behind is past helping.
    """
    least_s = math.inf
    for stream in streams:
        slack_s = stream.due_s - now - step_s
        if stream.length < stream.short_length:
            slack_s += (stream.short_length - stream.length) * (stream.tpot_s - step_s)
        if least_s > slack_s > -stream.short_reply * step_s / 4:
            least_s = slack_s
    return max(0.0, least_s)


def _in_time(prompts: list[Sequence]) -> list[Sequence]:
    return [sequence for sequence in prompts if sequence.overdue_s is None and not sequence.batch]


def _give_up_on_the_largest(prompts: list[Sequence], work_s: dict[Sequence, float], now: float) -> float:
    """Moore and Hodgson's rule, which misses the fewest deadlines. Returns the least time to spare."""
    kept: list[Sequence] = []
    clock_s, spare_s = now, math.inf
    for sequence in sorted(prompts, key=deadline_s):
        clock_s += work_s[sequence]
        kept.append(sequence)
        if clock_s > sequence.due_s:
            largest = max(kept, key=work_s.__getitem__)
            largest.overdue_s = max(largest.due_s, now + work_s[largest]) + _PATIENCE * work_s[largest]
            kept.remove(largest)
            clock_s -= work_s[largest]
        spare_s = min(spare_s, sequence.due_s - clock_s)
    return spare_s
