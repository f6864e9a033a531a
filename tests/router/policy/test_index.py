import random
from itertools import takewhile

import pytest

from ekiden.core.messages import CacheChanges
from router.policy.index import Match, PrefixIndex

CHAIN = [bytes([page]) for page in range(8)]


@pytest.mark.parametrize("seed", range(20))
def test_the_index_agrees_with_plain_sets(seed):
    rng, index, device, host = random.Random(seed), PrefixIndex(), set(), set()
    for _ in range(100):
        changes = []
        for tier in (device, host):
            wanted = {page for page in CHAIN if rng.random() < 0.6}
            changes.append(CacheChanges(list(wanted - tier), list(tier - wanted)))
            tier.clear()
            tier.update(wanted)
        index.update(changes[:1], changes[1])
        shared = rng.randrange(len(CHAIN) + 1)
        for name, pages in enumerate([shared, 0, *rng.choices(range(shared + 1), k=4)]):
            index.stop_expecting(str(name))
            index.expect(str(name), CHAIN[:pages] + [rng.choice([b"", b"other"])] * rng.randrange(3))

        held = run_in(device | host)
        assert index.match(CHAIN) == Match(run_in(device), held, max(held, shared))
        assert len(index) == len(device) + len(host)


def run_in(pages):
    return len(list(takewhile(pages.__contains__, CHAIN)))
