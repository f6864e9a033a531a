"""In what order prompts go, and how much of a step they may take from streams."""

import math
from collections.abc import Iterable

from ekiden.scheduler.draft import Draft
from ekiden.scheduler.sequence import Sequence

# Both count in a prompt's own work. So short prompts pass long ones, but not for ever.
_STRETCH = 3  # how long a prompt should take, even if its target allows more
_PATIENCE = 4  # how much longer one may take that cannot meet its target


def order_prompts(prompts: list[Sequence], draft: Draft) -> list[Sequence]:
    """Smallest first while every deadline is safe, and otherwise by deadline. Batch prompts come last."""
    work_s = {sequence: draft.remaining_s(sequence) for sequence in prompts}
    batch = [sequence for sequence in prompts if sequence.batch]
    others = [sequence for sequence in prompts if not sequence.batch]
    for sequence in others:
        if sequence.overdue_s is None and sequence.due_s == math.inf:
            sequence.overdue_s = sequence.arrived_s + _STRETCH * work_s[sequence]
    spare_s = _give_up_on_the_largest(others, work_s, draft.starts_s)

    def soon_s(sequence: Sequence) -> float:
        return min(deadline_s(sequence), sequence.arrived_s + _STRETCH * work_s[sequence])

    full_step_s = draft.costs.prefill_s(0, draft.step_tokens, draft.step_tokens)
    return sorted(others, key=soon_s if spare_s > 2 * full_step_s else deadline_s) + batch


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


def _give_up_on_the_largest(prompts: list[Sequence], work_s: dict[Sequence, float], now: float) -> float:
    """Moore and Hodgson's rule, which misses the fewest deadlines. Returns the least time to spare.

    A prompt is given up on once: its new deadline stands, whatever that costs the others.
    """
    in_time: list[Sequence] = []
    clock_s, spare_s = now, math.inf
    for sequence in sorted(prompts, key=deadline_s):
        clock_s += work_s[sequence]
        if sequence.overdue_s is None:
            in_time.append(sequence)
            if clock_s > sequence.due_s:
                largest = max(in_time, key=work_s.__getitem__)
                largest.overdue_s = max(largest.due_s, now + work_s[largest]) + _PATIENCE * work_s[largest]
                in_time.remove(largest)
                clock_s -= work_s[largest]
            spare_s = min(spare_s, sequence.due_s - clock_s)
    return spare_s
