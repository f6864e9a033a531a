"""Chooses the workers for a request, by what they have cached and how busy they are."""

from collections.abc import Sequence
from typing import NamedTuple

from ekiden.core.messages import Source
from router.policy.fleet import Fleet, Worker

# Costs are in tokens of prefill. Pulling a token's KV is at least twenty times cheaper than computing it.
_PULL_COST = 0.05
_STREAM_COST = 256


class Route(NamedTuple):
    prefill: Worker
    decode: Worker  # the same worker, if there is no hand-off
    source: Source | None  # where `prefill` can get more of the prefix than it has
    new_tokens: int  # what is left for it to compute


def place(fleet: Fleet, hashes: Sequence[bytes], tokens: int, page_size: int) -> Route | None:
    """`hashes` are those of the pages that could be reused."""
    decoders = fleet.ready("decode") or fleet.ready()
    if not decoders:
        return None
    matches = fleet.index.match(hashes)
    lenders = [worker for worker in fleet.workers.values() if worker.state != "incompatible"]
    # Of pages still to come, a prefill worker is the one that computes them.
    lender = max(lenders, key=lambda w: (*matches[w.address][::-1], w.role == "prefill"))
    known = matches[lender.address].expected * page_size

    def pull_cost(worker: Worker, length: int) -> float:
        match = matches[worker.address]
        hosted = (match.held - match.on_device) * page_size
        return _PULL_COST * (length - match.expected * page_size + hosted / 2)

    def prefill_cost(worker: Worker) -> float:
        return worker.prefill_tokens + pull_cost(worker, known)

    if prefillers := fleet.ready("prefill"):
        prefill = min(prefillers, key=lambda worker: (prefill_cost(worker), worker.sequences))
        decode = min(decoders, key=lambda worker: worker.sequences * _STREAM_COST + pull_cost(worker, tokens))
    else:
        prefill = decode = min(decoders, key=lambda w: w.sequences * _STREAM_COST + prefill_cost(w))
    lacks = matches[prefill.address].expected * page_size < known
    return Route(prefill, decode, Source(lender.id, lender.address, known) if lacks else None, tokens - known)
