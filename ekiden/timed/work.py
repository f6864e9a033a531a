"""The size of a plan as a device meets it, whatever the scheduler believed."""

from collections.abc import Sequence

from ekiden.core.step import Limits, StepPlan, StepShape, smallest_shape
from ekiden.cost.model import Work, joint_work


def work_of(plan: StepPlan, shapes: Sequence[StepShape], limits: Limits) -> Work:
    """For one of the plan's steps. `shapes` are in order."""
    ranks = [Work()] * limits.ranks
    for span in plan.spans:
        rank = span.slot // limits.rank_sequences
        if span.length == 1 + span.guesses:
            ranks[rank] = ranks[rank].with_streams(span.length, span.start + span.length)
        else:
            ranks[rank] = ranks[rank].with_chunk(span.start, span.length)
    return joint_work(ranks, smallest_shape(shapes, limits, plan.spans).tokens)
