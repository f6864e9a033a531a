"""Which spans of a plan restore recurrent state from a snapshot, and which save it."""

from ekiden.cache.snapshots import Snapshots
from ekiden.core.step import Span
from ekiden.scheduler.sequence import Sequence


def carry_state(snapshots: Snapshots, sequences: list[Sequence], spans: list[Span], now: float) -> list[Span]:
    """The sequences have been advanced past their spans.

    No snapshot is let go before all have their pages, so no two saves of a plan share one.
    """
    saving = []
    for row, sequence in enumerate(sequences):
        table = sequence.table
        if table.snapshot:
            spans[row] = spans[row]._replace(restore=table.snapshot)
            snapshots.restored(table, now)
        if sequence.computed in table.marks or (sequence.parks and _is_parting(sequence)):
            table.snapshot, table.state_at = snapshots.make_room(table), sequence.computed
            spans[row] = spans[row]._replace(save=table.snapshot)
            saving.append(sequence)
    for sequence in saving:
        table = sequence.table
        if table.snapshot and sequence.computed in table.marks:
            snapshots.publish(table, sequence.computed, lasting=True)
        table.marks.discard(sequence.computed)
        if not (sequence.parks and _is_parting(sequence)):
            snapshots.let_go(table)
    return spans


def _is_parting(sequence: Sequence) -> bool:
    """Whether this is its last step here, and another worker will go on from it."""
    return sequence.length == sequence.end_length < sequence.request.max_length
