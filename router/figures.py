"""What a router's status and a load test's report compute alike. With nothing to count, each is None."""

from collections.abc import Mapping


def share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def percentile_ms(counts: Mapping[float, int], percent: int, digits: int) -> float | None:
    """The least value that this many percent do not exceed. `counts` has how often each came, by seconds."""
    rank = sum(counts.values()) * percent / 100
    for value_s in sorted(counts):
        rank -= counts[value_s]
        if rank <= 0:
            return round(value_s * 1000, digits)
    return None
