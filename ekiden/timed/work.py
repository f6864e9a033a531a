"""The size of a plan as a device meets it, whatever the scheduler believed."""

from collections.abc import Sequence

from ekiden.core.step import Limits, StepPlan, StepShape, smallest_shape
from ekiden.cost.model import Work, attention_pairs


def work_of(plan: StepPlan, shapes: Sequence[StepShape], limits: Limits) -> Work:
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
        tokens = smallest_shape(shapes, limits, plan.spans).tokens - streams
    return Work(streams, tokens, context, pairs)
