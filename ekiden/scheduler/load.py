"""A worker's load, summed up for routers."""

import math
from collections.abc import Iterable

from ekiden.core.messages import Load
from ekiden.cost.model import StepCosts
from ekiden.scheduler.deadlines import OVERDUE_SHARE, is_short, slack_s
from ekiden.scheduler.sequence import Sequence


def add_demand(
    load: Load, sequences: Iterable[Sequence], costs: StepCosts, step_tokens: int, now: float
) -> Load:
    streams, decoding = [], []
    context, prefill_tokens = load.context, load.prefill_tokens
    prefill_s = urgent_s = turns_s = 0.0
    ranks_s = [0.0] * round(costs.ranks)
    for sequence in sequences:
        if sequence.batch:
            continue
        if not sequence.parks:
            streams.append(sequence)
            context += sequence.length
        if sequence.length - sequence.computed <= 1:
            if sequence.streaming and not sequence.held:
                decoding.append(sequence)
        elif not sequence.held:
            start = max(sequence.computed, sequence.expected_tokens)
            work_s = costs.prefill_s(start, sequence.length - start, step_tokens)
            prefill_tokens += sequence.length - start
            prefill_s += work_s
            ranks_s[sequence.rank] += work_s - (sequence.length - start) * costs.token_s
            target_s = sequence.due_s - sequence.arrived_s
            if sequence.overdue_s is None:
                urgent_s += work_s * is_short(work_s, target_s)
            elif target_s == math.inf:  # a new prompt passes it only while it is far from overdue
                urgent_s += work_s * (sequence.overdue_s - now <= 1.5 * work_s)
            elif sequence.overdue_s < now + target_s / 2:
                turns_s = max(turns_s, min(work_s, OVERDUE_SHARE * target_s))
    # Ranks work side by side, in all but the experts.
    overlap = 1 - (sum(ranks_s) - max(ranks_s)) / prefill_s if prefill_s else 1
    # Streams whose prompts are still to be computed come one by one, while others end.
    soon = min(len(decoding) + 1, len(streams))
    step_s = costs.decode_s(soon, context * soon // max(1, load.streams + len(streams)))
    return Load(
        *load[:4],
        streams=load.streams + len(streams),
        context=context,
        tpot_s=min([load.tpot_s, *[sequence.tpot_s for sequence in streams]]),
        slack_s=slack_s(decoding, step_s, now),
        prefill_tokens=prefill_tokens,
        prefill_s=load.prefill_s + prefill_s * overlap,
        urgent_s=load.urgent_s + urgent_s * overlap + turns_s,
    )
