import pytest

from ekiden.cache.leases import Leases
from ekiden.cache.manager import CacheManager
from ekiden.cache.tiers import stock
from tests.support.checksum_runner import checksum_info

OLDER, LENT = [b"a", b"b"], [b"c", b"d"]


def pull(pages):
    def end(leases):
        leases.locate("lease", 0, pages, now=2)
        leases.release("lease")

    return end


@pytest.mark.parametrize(
    ("end", "evicted"),
    [
        pytest.param(pull(2), LENT, id="pulled"),
        pytest.param(lambda leases: leases.release("lease", handed_over=True), LENT, id="handed over"),
        pytest.param(pull(1), OLDER, id="cancelled midway"),
        pytest.param(lambda leases: leases.release("lease"), OLDER, id="cancelled at once"),
        pytest.param(lambda leases: leases.expire(99), OLDER, id="expired"),
    ],
)
def test_lent_pages_are_the_first_to_go_only_if_a_peer_has_them(end, evicted):
    cache = CacheManager(checksum_info(pages=4))
    [pool], leases = cache.tiers.ranks, Leases(cache, timeout_s=30)
    for worth, names in enumerate([OLDER, LENT]):
        stock(pool, pool.allocate(2), names, worth)
    leases.open("lease", LENT, now=2)
    end(leases)
    assert (len(leases), pool.in_use) == (0, 0)
    pool.allocate(2)
    assert sorted(pool.take_changes().removed) == evicted
