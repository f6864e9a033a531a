"""A request's state inside one worker."""

from ekiden.cache.table import PageTable
from ekiden.core.messages import Source, Start
from ekiden.core.request import Pace


class Sequence:
    """There is no prefill or decode phase, only a gap between what is computed and what is known.

        0 ─────────── computed ─────────── len(tokens) ─────────── length
          KV in pages, or on its way there                 sampled on the device, not yet read

    A step closes some of the gap, and samples one more token if it closes all of it.
    """

    def __init__(self, start: Start, page_size: int, now: float) -> None:
        request = start.request
        self.id = request.id
        self.request = request
        self.tokens = request.tokens[:]
        self.table = PageTable(self.tokens, request.hash_seed, request.page_hashes, page_size)
        self.length = len(self.tokens)
        self.computed = 0
        self.slot = -1  # while it waits for admission
        self.admissions = 0
        self.cached_tokens = 0
        self.expected_tokens = start.expected_tokens
        self.sources: list[Source] = [start.source] if start.source else []
        self.pulling = False
        self.held = start.held
        self.handed = False
        self.parks = start.hand_off
        self.owes_ready = start.held or start.hand_off
        self.end_length = self.length + 1 if start.hand_off else request.max_length
        self.set_pace(request.pace, now)

    def set_pace(self, pace: Pace, now: float) -> None:
        self.arrived_s = now
        self.due_s = now + pace.due_s  # for the token after `length`
        self.tpot_s = pace.tpot_s
        self.streaming = pace.generated > 0
        self.short_reply = pace.short_reply
        self.short_length = self.length - pace.generated + pace.short_reply
        self.batch = self.table.dawdles = pace.batch
        self.overdue_s: float | None = None  # once its gap cannot be closed by `due_s`: when it must be

    @property
    def unread(self) -> int:
        return self.length - len(self.tokens)

    @property
    def gap(self) -> int:
        return self.length - self.computed

    @property
    def reusable(self) -> int:
        """How many tokens' KV may come from elsewhere. A step needs one token left, to sample after."""
        return len(self.tokens) - (not self.held)
