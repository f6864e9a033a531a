"""A back-of-the-envelope capacity, from the cost model and a sample of a workload. Searches start from it."""

import heapq
from dataclasses import dataclass
from itertools import count
from statistics import fmean
from typing import Self

from ekiden.config.paper import PaperWorker
from ekidenctl.load.replay import Call, ReplaySettings
from ekidenctl.load.workload import Workload

_SAMPLE_S = 300
_SAMPLE_AGENTS = 64
_NOMINAL_TTFT_S = 0.5


@dataclass(frozen=True)
class Traffic:
    calls: list[Call]
    requests_per_s: float  # at a load of 1

    @classmethod
    def sample(
        cls, workload: Workload, paper: PaperWorker, tpot_s: float, scale: float, load: float | None = None
    ) -> Self:
        load = load or (_SAMPLE_AGENTS if workload.closed_loop else 1)
        vocab_size, max_context = paper.info.identity.vocab_size, paper.info.limits.max_context
        replay = workload.replay(ReplaySettings(load, _SAMPLE_S, vocab_size, max_context, scale=scale))
        order = count()
        calls: list[Call] = []
        due = [(at_s, next(order), call) for at_s, call in replay.begin()]
        while due and (not calls or due[0][0] < _SAMPLE_S):
            at_s, _, call = heapq.heappop(due)
            calls.append(call)
            for arrival in replay.after(call, at_s + _NOMINAL_TTFT_S + call.output_tokens * tpot_s):
                heapq.heappush(due, (arrival.at_s, next(order), arrival.call))
        return cls(calls, len(calls) / _SAMPLE_S / load)

    def prefill_s(self, worker: PaperWorker) -> float:
        """A worker's time for the average request, with a perfect cache, and prompts on half its ranks."""
        costs, step_tokens = worker.costs.step, worker.info.limits.max_step_tokens
        prefill_s = costs._replace(ranks=min(costs.ranks, 2)).prefill_s
        step_tokens *= max(1, worker.info.limits.ranks // 2)
        return fmean(
            prefill_s(c.reusable_tokens, c.prompt_tokens - c.reusable_tokens, step_tokens) for c in self.calls
        )

    def decode_s(self, worker: PaperWorker, tpot_s: float) -> float:
        """Likewise, with as many streams as the target and the memory allow."""
        info, costs = worker.info, worker.guessing_costs
        length = round(fmean(call.prompt_tokens + call.output_tokens / 2 for call in self.calls))
        most = min(info.limits.max_sequences, info.pages * info.identity.layout.page_size // length)
        streams = max((n for n in range(1, most + 1) if costs.decode_s(n, n * length) <= tpot_s), default=0)
        if not streams:
            return float("inf")
        return (
            fmean(call.output_tokens for call in self.calls)
            * costs.decode_s(streams, streams * length)
            / streams
        )

    def ceiling(
        self, prefill: tuple[int, PaperWorker], decode: tuple[int, PaperWorker], tpot_s: float
    ) -> float:
        """The load that would keep the busier pool always busy. Each pool is a count and a kind of worker."""
        decode_s = self.decode_s(decode[1], tpot_s)
        if prefill[0]:
            requests_per_s = min(prefill[0] / self.prefill_s(prefill[1]), decode[0] / decode_s)
        else:
            requests_per_s = decode[0] / (decode_s + 1.5 * self.prefill_s(decode[1]))
        return requests_per_s / self.requests_per_s
