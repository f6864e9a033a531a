"""The pairs of worker counts that a config allows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from ekiden.config.schema import Config


class Split(NamedTuple):
    prefill: int
    decode: int

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.prefill.workers, config.decode.workers)

    def devices(self, config: Config) -> int:
        return self.prefill * config.prefill.devices + self.decode * config.decode.devices


def allowed_splits(config: Config, suffices: Callable[[Split], bool]) -> list[Split]:
    """One for each count of prefill workers, with the fewest decode workers that suffice, or the most."""
    prefills = range(config.prefill.fewest, config.prefill.most + 1)
    written, decodes = Split.of(config), range(config.decode.fewest, config.decode.most + 1)
    if config.autoscale.roles_only:
        splits = [Split(count, sum(written) - count) for count in prefills]
    elif config.kv_transfer == "ici":  # whole groups, of the shape that `workers` gives
        whole = (count for count in prefills if count * written.decode % written.prefill == 0)
        splits = [Split(count, count * written.decode // written.prefill) for count in whole]
    else:
        splits = list(_frontier(prefills, decodes, suffices))
    return [split for split in splits if split.decode in decodes]


def _frontier(prefills: range, decodes: range, suffices: Callable[[Split], bool]) -> Iterator[Split]:
    """One more prefill worker changes the decode workers little, so each search starts from the last."""
    decode = decodes[0]
    for prefill in prefills:
        while decode < decodes[-1] and not suffices(Split(prefill, decode)):
            decode += 1
        while decode > decodes[0] and suffices(Split(prefill, decode - 1)):
            decode -= 1
        yield Split(prefill, decode)
