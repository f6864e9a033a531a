"""The pairs of worker counts that a config allows."""

from bisect import bisect_left
from collections.abc import Callable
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
    written, decodes = Split.of(config), range(config.decode.fewest, config.decode.most + 1)

    def decode_beside(prefill: int) -> float:
        if config.autoscale.roles_only:
            return sum(written) - prefill
        if config.kv_transfer == "ici":  # whole groups, of the shape that `workers` gives
            return prefill * written.decode / written.prefill
        return decodes[bisect_left(decodes[:-1], True, key=lambda decode: suffices(Split(prefill, decode)))]

    pairs = ((count, decode_beside(count)) for count in range(config.prefill.fewest, config.prefill.most + 1))
    return [
        Split(prefill, int(decode)) for prefill, decode in pairs if decode % 1 == 0 and int(decode) in decodes
    ]
