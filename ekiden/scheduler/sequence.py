"""A request's state inside one worker."""

from ekiden.cache.table import PageTable
from ekiden.core.messages import Source, Start


class Sequence:
    """There is no prefill or decode phase, only a gap between what is computed and what is known.

        0 ─────────── computed ─────────── len(tokens) ─────────── length
          KV in pages, or on its way there                 sampled on the device, not yet read

    A step closes some of the gap, and samples one more token if it closes all of it.
    """

    __slots__ = (
        "admissions",
        "arrived_s",
        "cached_tokens",
        "computed",
        "end_length",
        "held",
        "id",
        "parks",
        "pulling",
        "request",
        "slot",
        "sources",
        "started",
        "table",
        "tokens",
        "unread",
    )

    def __init__(self, start: Start, page_size: int, now: float) -> None:
        request = start.request
        self.id = request.id
        self.request = request
        self.arrived_s = now
        self.tokens = request.tokens[:]
        self.table = PageTable(self.tokens, request.hash_seed, request.page_hashes, page_size)
        self.computed = 0
        self.unread = 0
        self.slot = -1  # while it waits for admission
        self.admissions = 0
        self.cached_tokens = 0
        self.started = False
        self.sources: list[Source] = [start.source] if start.source else []
        self.pulling = False
        self.held = start.held
        self.parks = start.hand_off
        self.end_length = len(self.tokens) + 1 if start.hand_off else request.max_length

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def gap(self) -> int:
        return len(self.tokens) + self.unread - self.computed

    @property
    def reusable(self) -> int:
        """How many tokens' KV may come from elsewhere. A step needs one token left, to sample after."""
        return len(self.tokens) - (not self.held)
