"""Which sequences hold pages, and on which rank; and which wait for them."""

from ekiden.cache.manager import CacheManager, Reservation
from ekiden.core.step import Limits
from ekiden.scheduler.backlog import Backlog
from ekiden.scheduler.pulls import Pulls
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.worth import worth_s

# A step lasts as long as its busiest rank takes. Both weights are in tokens of a stream's context.
_GAP_WEIGHT = 8  # for a token that is still to be computed
_COPY_WEIGHT = 0.5  # for one that must be pulled, though another rank has it


class Roster:
    """Sequences are admitted oldest first and preempted newest first, so the oldest always finishes.

    Batch requests count as the newest.
    """

    def __init__(self, cache: CacheManager, pulls: Pulls, limits: Limits) -> None:
        self._cache = cache
        self._pulls = pulls
        slots = limits.rank_sequences
        self._free_slots = [
            list(range(first, first + slots))[::-1] for first in range(0, limits.max_sequences, slots)
        ]
        self.waiting = Backlog()
        self.admitted: dict[str, Sequence] = {}

    def get(self, request_id: str) -> Sequence | None:
        return self.admitted.get(request_id) or self.waiting.get(request_id)

    def admit(self, now: float) -> None:
        """A sequence gets room for all its known tokens at once, so prompts cannot deadlock half done."""
        while True:
            for sequence in self._pulls.stranded[:]:
                sequence.admissions -= 1  # it has reused nothing yet
                sequence.strandings += 1
                self.requeue(sequence, now)
            if self.waiting:
                self._admit_waiting(now)
            if not self._pulls.stranded:
                return

    def make_room(self, sequence: Sequence, length: int, now: float) -> None:
        """Grow a sequence's table, preempting until it fits or the sequence is itself preempted."""
        while sequence.slot >= 0 and not self._cache.grow(sequence.table, length):
            self.requeue(max(reversed(self._on(sequence.rank)), key=_is_batch), now)

    def requeue(self, sequence: Sequence, now: float) -> None:
        """Take a sequence's pages away. It will find in the cache, or recompute, what they held."""
        self.remove(sequence, now)
        if not (sequence.held or sequence.parks):
            # Otherwise its source would hold pages for it, and two pools could deadlock.
            self._pulls.say_ready(sequence)
        self.waiting.add(sequence, first=True)

    def remove(self, sequence: Sequence, now: float) -> None:
        self._pulls.abandon(sequence)
        self.waiting.discard(sequence.id)
        if self.admitted.pop(sequence.id, None):
            returned = 2 * sequence.cached_tokens > len(sequence.request.tokens)
            sequence.table.worth = worth_s(sequence, now, returned=returned)
            self._cache.release(sequence.table)
            self._free_slots[sequence.rank].append(sequence.slot)
            sequence.slot = -1
            sequence.computed = 0

    def _admit_waiting(self, now: float) -> None:
        if not (any(self._free_slots) or self.waiting.is_all_batch):
            self._preempt_batch(list(self.admitted.values()), now)
        for sequence in self.waiting.in_turn():
            # A batch request that took a slot which another is waiting to use would lose it again at once.
            if not any(self._free_slots) or (sequence.batch and not self.waiting.is_all_batch):
                return
            # One that was preempted may be still to learn its last token.
            if not sequence.unread and self._try_to_seat(sequence, now) is Reservation.NO_ROOM:
                if not sequence.batch:
                    self._preempt_batch(self._on(sequence.rank), now)  # the next call finds the room
                return

    def _try_to_seat(self, sequence: Sequence, now: float) -> Reservation:
        cache, table = self._cache, sequence.table
        table.worth = worth_s(sequence, now, returned=True)  # of what it finds in the host tier
        cached = self._limit_to_state(sequence) if cache.layout.state else 0
        if cached is None:
            return Reservation.PROMISED
        sequence.rank = self._choose_rank(sequence)
        table.pool = cache.tiers.ranks[sequence.rank]
        spare_pages = self._spare_pages(sequence, sequence.rank)
        reservation = cache.reserve(table, len(sequence.tokens), sequence.reusable, spare_pages)
        if reservation is Reservation.MADE:
            if cache.layout.state:
                cache.snapshots.mark(table, sequence.reusable, cached, sequence.request)
            self._seat(sequence, now)
        return reservation

    def _limit_to_state(self, sequence: Sequence) -> int | None:
        """With recurrent layers, pages are of use only up to a snapshot, whether here or at a source.

        Gives how many tokens' pages are here, or None if a better snapshot is worth waiting for.
        """
        cache, page_size = self._cache, self._cache.layout.page_size
        sequence.state_limit = None
        if sequence.held:  # its state comes with the baton
            return 0
        hashes = sequence.table.hashes(0, cache.layout.whole_pages(sequence.reusable))
        cached = cache.tiers.count(hashes)
        # Stranded once, it has lost its sources. Twice, and this worker's own snapshot has failed it too.
        own = cache.snapshots.resumable(hashes[:cached]) if sequence.strandings < 2 else 0
        limit = max([own * page_size, *(source.tokens for source in sequence.sources)])
        if cache.ask_for_snapshot(sequence.table, hashes, limit // page_size):
            return None
        sequence.state_limit = limit
        return cached * page_size

    def _choose_rank(self, sequence: Sequence) -> int:
        pools, layout = self._cache.tiers.ranks, self._cache.layout
        if len(pools) == 1:
            return 0
        hashes = sequence.table.hashes(0, layout.whole_pages(sequence.reusable))
        pages = layout.pages_for(len(sequence.tokens))

        def cost(rank: int) -> tuple[bool, float, int]:
            busy = sum(s.length * (not s.parks) + _GAP_WEIGHT * s.gap * (not s.held) for s in self._on(rank))
            hits = pools[rank].find_run(hashes)
            return (
                pools[rank].available_beside(hits) < pages - len(hits) + self._spare_pages(sequence, rank),
                busy - _COPY_WEIGHT * len(hits) * layout.page_size,
                -pools[rank].expendable,
            )

        return min((rank for rank, slots in enumerate(self._free_slots) if slots), key=cost)

    def _spare_pages(self, sequence: Sequence, rank: int) -> int:
        """What must be left once a sequence has its pages. An empty rank always has it.

        A page for each running sequence keeps the newcomer from being preempted at once. And a hand-off
        that finds no room for its snapshot, at either end, has its whole prompt computed again.
        """
        cache, others = self._cache, self._on(rank)
        handing = sum(other.parks or other.held for other in others)
        most = cache.tiers.ranks[rank].size - cache.layout.pages_for(len(sequence.tokens))
        return min(len(others) + (2 + handing) * cache.snapshots.pages, most)

    def _on(self, rank: int) -> list[Sequence]:
        return [sequence for sequence in self.admitted.values() if sequence.rank == rank]

    def _preempt_batch(self, among: list[Sequence], now: float) -> None:
        if victim := next(filter(_is_batch, reversed(among)), None):
            self.requeue(victim, now)

    def _seat(self, sequence: Sequence, now: float) -> None:
        self.waiting.discard(sequence.id)
        self.admitted[sequence.id] = sequence
        sequence.slot = self._free_slots[sequence.rank].pop()
        sequence.computed = sequence.table.published * self._cache.layout.page_size
        sequence.counted = False
        sequence.admissions += 1
        if sequence.admissions == 1:
            sequence.cached_tokens = sequence.computed
        self._pulls.begin(sequence, now)


def _is_batch(sequence: Sequence) -> bool:
    return sequence.batch
