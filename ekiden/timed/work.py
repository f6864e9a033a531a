"""The size of a plan as a device meets it, whatever the scheduler believed."""

from collections.abc import Sequence

from ekiden.core.step import StepPlan, StepShape
from ekiden.cost.model import Work, attention_pairs


def work_of(plan: StepPlan, shapes: Sequence[StepShape]) -> Work:
    """For one of the plan's steps. `shapes` are in order."""
    streams = tokens = context = 0
    pairs = 0.0
    for span in plan.spans:
        context += span.start + span.length
        if span.length == 1:
            streams += 1
        else:
            tokens += span.length
            pairs += attention_pairs(span.start, span.length)
    if tokens:
        holding = [s for s in shapes if s.tokens >= streams + tokens and s.sequences >= len(plan.spans)]
        tokens = next((s for s in holding if s.tokens > s.sequences), holding[-1]).tokens - streams
    return Work(streams, tokens, context, pairs)
