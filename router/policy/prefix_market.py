"""What it takes each worker to get a request's prefix."""

from router.policy.fleet import Fleet
from router.policy.flight import Flight
from router.policy.route import Supply
from router.policy.worker import Worker

_SHARING = 2  # pulls share a busy link rather than queue for it, so later ones lengthen the wait too


class PrefixMarket:
    def __init__(self, fleet: Fleet, flight: Flight, now: float) -> None:
        self.now = now
        self._page_size = flight.page_size
        hashes = flight.hashes(len(flight.tokens) - 1)
        self.matches = {w: w.index.match(hashes) for w in fleet.workers.values() if w.state != "incompatible"}
        # A worker takes a snapshot where a prompt parts from one that it is computing, but only for its own.
        recurrent = flight.identity.layout.state is not None
        self._lendable = {w: match.held if recurrent else match.expected for w, match in self.matches.items()}
        most = max(self._lendable.values(), default=0)
        lenders = sorted(
            (worker for worker, pages in self._lendable.items() if pages == most),
            key=lambda worker: (worker.state == "draining", self._ready_s(worker)),
        )
        self._best_lender = lenders[0] if lenders else None
        self._group_lenders = {worker.hello.group: worker for worker in reversed(lenders)}

    def own(self, worker: Worker) -> Supply:
        """From its own tiers and ranks."""
        found = self.matches[worker]
        load_s = worker.hello.costs.links.host.pull_s((found.held - found.on_device) * self._page_size)
        return Supply(worker, found, found.expected * self._page_size, load_s)

    def borrowed(self, worker: Worker, lender: Worker | None = None) -> Supply:
        """With the rest from `lender`, or else from the worker that has most and can send it soonest."""
        own = self.own(worker)
        lender = lender or self._group_lenders.get(worker.hello.group) or self._best_lender
        tokens = self._lendable[lender] * self._page_size if lender else 0
        if lender is None or tokens <= own.tokens:
            return own
        link_s = worker.link_from(lender).pull_s(tokens - own.tokens)
        wait_s = max(self._ready_s(lender), worker.receiving_until_s - self.now, 0)
        return Supply(worker, own.found, tokens, own.time_s + _SHARING * wait_s + link_s, lender, link_s)

    def _ready_s(self, lender: Worker) -> float:
        computing = self._lendable[lender] > self.matches[lender].held
        # A read waits for the running step, and pages that are still to be computed for the whole queue.
        busy_s = lender.load.prefill_s if computing else lender.running_step_s / 2
        return max(busy_s, lender.sending_until_s - self.now)
