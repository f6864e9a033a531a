import random
from collections import Counter

import pytest

from ekiden.cache.pool import PagePool

SIZE = 24


@pytest.mark.parametrize("seed", range(30))
def test_a_pool_never_reuses_a_held_page_and_its_events_tell_its_contents(seed):
    rng, pool = random.Random(seed), PagePool(SIZE)
    holds = []  # lists of pages
    contents = {}  # what each page was last given
    told = set()  # what a router knows
    for now in range(200):
        action = rng.randrange(5)
        if action == 0 and pool.available:
            pages = pool.allocate(rng.randint(1, min(5, pool.available)))
            assert not set(pages) & {page for hold in holds for page in hold}
            names = [bytes([name]) for name in rng.sample(range(40), len(pages))]
            contents.update(zip(pages, names, strict=True))
            holds.append(pool.publish(pages, names) if rng.random() < 0.8 else pages)
        elif action == 1:
            holds.append(pool.find_run([bytes([name]) for name in rng.sample(range(40), 4)]))
            pool.pin(holds[-1])
        elif action == 2:
            pool.retire(rng.randrange(4))
        elif holds:
            hold = holds.pop(rng.randrange(len(holds)))
            pool.appraise(hold, now)
            pool.unpin(hold)

        changes = pool.take_changes()
        told = told - set(changes.removed) | set(changes.stored)
        assert told == set(pool.contents().stored)
        assert all(contents[pool.find(name)] == name for name in told)
        assert pool.in_use == len(Counter(page for hold in holds for page in hold))


def test_the_page_of_least_worth_goes_first_unless_another_was_retired():
    pool, names = PagePool(4), [b"a", b"b", b"c", b"d"]
    pages = pool.publish(pool.allocate(4), names)
    pool.appraise(pages, [3, 1, 4, 2])
    pool.unpin(pages)
    assert pool.retire(1)[1] == [b"b"]
    pool.appraise([pool.find(b"b"), pool.find(b"d")], 9)
    pool.take_changes()
    evicted = []
    for _ in names:
        pool.allocate(1)
        evicted += pool.take_changes().removed
    assert evicted == [b"b", b"a", b"c", b"d"]
