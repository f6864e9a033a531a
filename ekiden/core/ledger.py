"""The load of many requests, added up as they come and go, so that reading it takes no pass over them."""

import math
from collections import Counter

from ekiden.core.messages import Load


class Ledger:
    """For requests that are not running yet, which therefore limit nobody's slack."""

    def __init__(self) -> None:
        self.total = Load()
        self._loads: dict[str, Load] = {}
        self._tpots_s: Counter[float] = Counter()

    def __len__(self) -> int:
        return len(self._loads)

    def enter(self, request_id: str, load: Load) -> None:
        self._loads[request_id] = load
        self._tpots_s[load.tpot_s] += 1
        self.total = self.total.plus(load)

    def strike(self, request_id: str) -> bool:
        """Whether it was there."""
        if (load := self._loads.pop(request_id, None)) is None:
            return False
        self._tpots_s[load.tpot_s] -= 1
        if not self._tpots_s[load.tpot_s]:
            del self._tpots_s[load.tpot_s]
        if self._loads:
            rest = Load._make(max(0, total - part) for total, part in zip(self.total, load, strict=True))
            self.total = rest._replace(tpot_s=min(self._tpots_s), slack_s=math.inf)
        else:
            self.total = Load()  # with no rounding errors left
        return True
