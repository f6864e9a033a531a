"""Which spans of a plan restore recurrent state from a snapshot, and which save it."""

from ekiden.cache.snapshots import Snapshots
from ekiden.core.step import Midway, Span
from ekiden.scheduler.sequence import Sequence


def carry_state(snapshots: Snapshots, sequences: list[Sequence], spans: list[Span], now: float) -> None:
    """Fill in the spans, which their sequences have been advanced past."""
    marked = []  # none is let go before all have their pages, so no two saves of a plan share one
    for row, sequence in enumerate(sequences):
        table, end = sequence.table, sequence.computed
        if table.snapshot:
            spans[row] = spans[row]._replace(restore=table.snapshot)
            snapshots.restored(table, now)
        if not (table.marks or sequence.parks):
            continue
        passed = {mark for mark in table.marks if mark <= end}
        table.marks -= passed
        parting = sequence.length == sequence.end_length < sequence.request.max_length
        for length in sorted(passed | {end} if parting else passed):
            if not (pages := snapshots.make_room(table)):
                continue
            if length < end:
                spans[row] = spans[row]._replace(midway=Midway(length, pages))
            else:
                spans[row] = spans[row]._replace(save=pages)
            if length in passed:
                marked.append((table, length, pages))
            else:  # for the worker that takes over; it is named once its last token is known
                table.snapshot, table.state_at = pages, end
    for table, length, pages in marked:
        snapshots.keep(table, length, pages, now)
