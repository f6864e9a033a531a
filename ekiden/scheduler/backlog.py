"""The sequences that wait for a slot or for pages. There may be thousands, so no event goes through them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice

from ekiden.core.ledger import Ledger
from ekiden.core.messages import Load
from ekiden.scheduler.sequence import Sequence


class Backlog:
    def __init__(self) -> None:
        self._ordinary: OrderedDict[str, Sequence] = OrderedDict()
        self._batch: OrderedDict[str, Sequence] = OrderedDict()
        self._unpriced: dict[str, Sequence] = {}  # most are admitted before anyone asks for their load
        self._ledger = Ledger()

    def __len__(self) -> int:
        return len(self._ordinary) + len(self._batch)

    @property
    def is_all_batch(self) -> bool:
        return not self._ordinary

    def get(self, request_id: str) -> Sequence | None:
        return self._ordinary.get(request_id) or self._batch.get(request_id)

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        line = self._batch if sequence.batch else self._ordinary
        line[sequence.id] = self._unpriced[sequence.id] = sequence
        line.move_to_end(sequence.id, last=not first)

    def discard(self, request_id: str) -> None:
        for sequences in (self._ordinary, self._batch, self._unpriced):
            sequences.pop(request_id, None)
        self._ledger.strike(request_id)

    def in_turn(self) -> Iterator[Sequence]:
        """Batch requests come last. The caller may discard the one that it has just been given."""
        for line in (self._ordinary, self._batch):
            passed = 0
            while some := list(islice(line.values(), passed, 2 * passed + 1)):
                for sequence in some:
                    yield sequence
                    passed += sequence.id in line

    def demand(self, price: Callable[[Sequence], Load]) -> Load:
        """Each sequence is priced once for each wait."""
        while self._unpriced:
            request_id, sequence = self._unpriced.popitem()
            self._ledger.enter(request_id, price(sequence))
        return self._ledger.total
