"""Wherever a tenant's prompt is cached, another tenant's copy of it is computed afresh."""

import random

import pytest

from tests.support.toy_cluster import ToyCluster

PROMPT = list(range(41))


def hits(cluster, tenant, prompt=PROMPT):
    key = cluster.submit(prompt, 2, tenant=tenant)
    cluster.run()
    return {tier: tokens for tier, tokens in cluster.journeys[key].cached_tokens.items() if tokens}


@pytest.mark.parametrize("tier", ["device", "host", "peer"])
def test_tenants_share_no_cache_in_any_tier(tier):
    def cluster_that_holds_it():
        cluster = ToyCluster(random.Random(0), prefill=0, pages=16, host_pages=64)
        hits(cluster, "alice")
        if tier == "host":
            for other in ("push", "it out"):
                hits(cluster, other, [50] * 60)
        if tier == "peer":
            cluster.add("prefill")
            cluster.run()
        return cluster

    assert hits(cluster_that_holds_it(), "alice") == {tier: 40}
    for stranger in ("bob", "Alice", "alice ", ""):
        assert hits(cluster_that_holds_it(), stranger) == {}
