"""One sequence's view of the cache."""

from array import array
from collections.abc import Iterable

from ekiden.cache.pool import PagePool
from ekiden.core.hashing import extend_chain
from ekiden.core.request import Tokens

_FAR_LONGER = 4


class PageTable:
    pool: PagePool  # its rank's, from its admission on

    def __init__(self, tokens: Tokens, seed: bytes, hashes: Iterable[bytes], page_size: int) -> None:
        self._tokens = tokens  # the sequence's own array, which grows
        self._seed = seed
        self._hashes = list(hashes)[: len(tokens) // page_size]  # of full pages only
        self._page_size = page_size
        self.pages = array("i")  # plans share it, so it is replaced and never changed
        self.published = 0  # the first this many pages have their names
        self.worth = 0.0  # what its pages are appraised at; the least is evicted first
        self.promised: set[bytes] = set()
        self.dawdles = False  # whether it may take so long over its promises that others should not wait
        self.computing = False  # whether the promised pages come from this worker's steps, or from a pull

        # For recurrent state. All but `snapshot` count tokens.
        self.state_at = 0  # where the state is from that the sequence's first step will start with
        self.snapshot: list[int] = []  # pages to be restored, or for the worker that takes over
        self.marks: set[int] = set()  # where it is to take snapshots
        self.on_the_way: set[int] = set()  # those of the marks that nothing is known to want
        self.turn = 0  # where the conversation's next turn should resume
        self.settled = 0  # and where the one should that follows its tool calls

    @property
    def whole_length(self) -> int:
        return len(self._tokens) - len(self._tokens) % self._page_size

    def should_wait_for(self, other: "PageTable") -> bool:
        """A far longer prompt may be put off for minutes, and its start with it."""
        far_longer = other.computing and len(other._tokens) > _FAR_LONGER * len(self._tokens)
        return other.dawdles <= self.dawdles and not far_longer

    def boundary(self, length: int) -> bytes:
        """The name of the page that ends the first `length` tokens."""
        return self.hashes((length - 1) // self._page_size, length)[0]

    def hashes(self, first_page: int, length: int) -> list[bytes]:
        """The names of the pages from `first_page` that hold the first `length` tokens."""
        full, rest = divmod(length, self._page_size)
        extend_chain(self._hashes, self._seed, self._tokens, length - rest, self._page_size)
        if not rest:
            return self._hashes[first_page:full]
        chain = self._hashes[:full]
        extend_chain(chain, self._seed, self._tokens, length, self._page_size)
        return chain[first_page:]
