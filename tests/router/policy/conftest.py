import random

import pytest

from tests.support.toy_cluster import ToyCluster


@pytest.fixture(params=range(3))
def toy(request):
    """Makes a cluster whose events come in a seeded order, and checks that it ends with nothing held."""
    clusters = []

    def make(**options):
        clusters.append(ToyCluster(random.Random(request.param), **options))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.run()
        cluster.check_at_rest()
