"""Which sequences hold pages, and which wait for them."""

from collections import OrderedDict

from ekiden.cache.manager import CacheManager, Reservation
from ekiden.scheduler.pulls import Pulls
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.worth import worth_s


class Roster:
    """Sequences are admitted oldest first and preempted newest first, so the oldest always finishes.

    Batch requests count as the newest.
    """

    def __init__(self, cache: CacheManager, pulls: Pulls, slots: int) -> None:
        self._cache = cache
        self._pulls = pulls
        self._free_slots = list(reversed(range(slots)))
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self.admitted: dict[str, Sequence] = {}

    def get(self, request_id: str) -> Sequence | None:
        return self.admitted.get(request_id) or self.waiting.get(request_id)

    def admit(self, now: float) -> None:
        """A sequence gets room for all its known tokens at once, so prompts cannot deadlock half done."""
        if not (self._free_slots or all(map(_is_batch, self.waiting.values()))):
            self._preempt_batch(now)
        if not (self._free_slots and self.waiting):
            return
        for sequence in sorted(self.waiting.values(), key=_is_batch):
            if sequence.unread:
                continue  # preempted, and still to learn its last token
            sequence.table.worth = worth_s(sequence, now, returned=True)  # of what it finds in the host tier
            # A spare page for each running sequence keeps the newcomer from being preempted at once.
            reservation = self._cache.reserve(
                sequence.table, len(sequence.tokens), sequence.reusable, spare_pages=len(self.admitted)
            )
            if reservation is Reservation.NO_ROOM and not sequence.batch:
                self._preempt_batch(now)  # the next call finds the room
            if reservation is Reservation.MADE:
                self._seat(sequence, now)
            if reservation is Reservation.NO_ROOM or not self._free_slots:
                return

    def make_room(self, sequence: Sequence, length: int, now: float) -> None:
        """Grow a sequence's table, preempting until it fits or the sequence is itself preempted."""
        while sequence.slot >= 0 and not self._cache.grow(sequence.table, length):
            self.requeue(max(reversed(self.admitted.values()), key=_is_batch), now)

    def requeue(self, sequence: Sequence, now: float) -> None:
        """Take a sequence's pages away. It will find in the cache, or recompute, what they held."""
        self.remove(sequence, now)
        if not (sequence.held or sequence.parks):
            # Otherwise its source would hold pages for it, and two pools could deadlock.
            self._pulls.say_ready(sequence)
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)

    def remove(self, sequence: Sequence, now: float) -> None:
        self._pulls.abandon(sequence)
        self.waiting.pop(sequence.id, None)
        if self.admitted.pop(sequence.id, None):
            returned = 2 * sequence.cached_tokens > len(sequence.request.tokens)
            sequence.table.worth = worth_s(sequence, now, returned=returned)
            self._cache.release(sequence.table)
            self._free_slots.append(sequence.slot)
            sequence.slot = -1
            sequence.computed = 0

    def _preempt_batch(self, now: float) -> None:
        if victim := next(filter(_is_batch, reversed(self.admitted.values())), None):
            self.requeue(victim, now)

    def _seat(self, sequence: Sequence, now: float) -> None:
        self.admitted[sequence.id] = self.waiting.pop(sequence.id)
        sequence.slot = self._free_slots.pop()
        sequence.computed = sequence.table.published * self._cache.layout.page_size
        sequence.admissions += 1
        if sequence.admissions == 1:
            sequence.cached_tokens = sequence.computed
        self._pulls.begin(sequence, now)


def _is_batch(sequence: Sequence) -> bool:
    return sequence.batch
