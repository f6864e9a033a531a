"""Which spans of a plan restore recurrent state from a snapshot, and which save it."""

from ekiden.cache.snapshots import Snapshots
from ekiden.core.step import Midway, Span
from ekiden.scheduler.sequence import Sequence


def carry_state(snapshots: Snapshots, sequences: list[Sequence], spans: list[Span], now: float) -> None:
    """Fill in the spans, which their sequences have been advanced past."""
    marking = []
    for sequence, span in zip(sequences, spans, strict=True):
        table = sequence.table
        if table.snapshot:
            span.restore = table.snapshot
            snapshots.restored(table, now)
        # The worker that takes over cannot do without this one, so it gets its pages before any mark does.
        parting = sequence.length == sequence.end_length < sequence.request.max_length
        if parting and (pages := snapshots.make_room(table)):
            span.save = pages
            table.snapshot, table.state_at = pages, sequence.computed  # named once its last token is known
        if table.marks:
            marking.append((table, sequence.computed, span))

    marked = []  # none is let go before all have their pages, so no two saves of a plan share one
    for table, end, span in marking:
        passed = {mark for mark in table.marks if mark <= end}
        table.marks -= passed
        for length in sorted(passed):
            if length == end and table.snapshot:
                table.pool.pin(table.snapshot)  # once for the hand-off, and once for the mark
                marked.append((table, length, table.snapshot))
            elif pages := snapshots.make_room(table):
                if length < end:
                    span.midway = Midway(length, pages)
                else:
                    span.save = pages
                marked.append((table, length, pages))
    for table, length, pages in marked:
        snapshots.keep(table, length, pages, now)
