"""A worker's load, summed up for routers."""

import math
from collections.abc import Iterable

from ekiden.core.messages import Load
from ekiden.cost.model import StepCosts
from ekiden.scheduler.deadlines import slack_s
from ekiden.scheduler.sequence import Sequence


def add_demand(
    load: Load, sequences: Iterable[Sequence], costs: StepCosts, step_tokens: int, now: float
) -> Load:
    streams, decoding = [], []
    context, prefill_tokens = load.context, load.prefill_tokens
    prefill_s = urgent_s = 0.0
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
            # One that cannot meet its target lets a new prompt pass, if its last deadline is far enough off.
            target_s = sequence.due_s - sequence.arrived_s
            if sequence.overdue_s is None:
                can_wait = work_s > target_s
            else:
                can_wait = sequence.overdue_s - now > 1.5 * work_s + (target_s if target_s < math.inf else 0)
            urgent_s += 0 if can_wait else work_s
    # Ranks work side by side, in all but the experts.
    overlap = 1 - (sum(ranks_s) - max(ranks_s)) / prefill_s if prefill_s else 1
    return Load(
        *load[:4],
        streams=load.streams + len(streams),
        context=context,
        tpot_s=min([load.tpot_s, *[sequence.tpot_s for sequence in streams]]),
        slack_s=slack_s(decoding, costs.decode_s(load.streams + len(streams), context), now),
        prefill_tokens=prefill_tokens,
        prefill_s=load.prefill_s + prefill_s * overlap,
        urgent_s=load.urgent_s + urgent_s * overlap,
    )
