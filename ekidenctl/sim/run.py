"""One simulated run: a workload at one load, against one cluster under one policy."""

import gc
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Self

from ekiden.config.schema import Config, Slo
from ekiden.core.errors import EkidenError
from ekiden.core.request import Sampling
from ekidenctl.load.recorder import Record, Recorder, Window
from ekidenctl.load.replay import Arrival, Call, ReplaySettings
from ekidenctl.load.report import Report, summarise
from ekidenctl.load.swing import Swing, SwungAgents, SwungRate
from ekidenctl.load.workload import Workload
from ekidenctl.options import DEFAULT_TPOT_MS
from ekidenctl.sim.baselines import RULES, BaselinePolicy
from ekidenctl.sim.cluster import SimCluster
from ekidenctl.sim.worker import STOP_TOKEN
from router.generation import Job, JobError, Progress, Targets
from router.policy.fleet import Fleet
from router.policy.placement import SloPolicy
from router.policy.route import Policy

OWN_POLICY = "ekiden"
_WARM_UP_REPLY_TOKENS = 256  # so that histories spread over the decode workers as running traffic would
_WARM_UP_CALLS_PER_WORKER = 4


@dataclass(frozen=True)
class Scenario:
    config: Config
    workload: Workload
    targets: Targets  # what attainment is measured against; the router knows only the config's
    window: Window
    policy: str = OWN_POLICY
    local_tokens: int = 2048  # for the baselines, unless `remote_prefill` is `always`
    seed: int = 0
    scale: float = 1.0
    swing: tuple[float, ...] = ()  # shares of the load, at evenly spaced times of the window

    @classmethod
    def aimed(
        cls, config: Config, workload: Workload, window: Window, ttft_ms: float | None, tpot_ms: float | None
    ) -> Self:
        """With the targets given, or else the config's, or else the workload's. The router gets the same."""
        slo = Slo(
            ttft_ms=ttft_ms or config.slo.ttft_ms or workload.ttft_s * 1000,
            tpot_ms=tpot_ms or config.slo.tpot_ms or DEFAULT_TPOT_MS,
        )
        return cls(config.model_copy(update={"slo": slo}), workload, Targets.of(slo), window)

    def with_fixed_chips(self) -> Self:
        """For a search: capacity is that of a given fleet. Workers that can change role still do."""
        return replace(self, config=self.config.with_fixed_total())

    def make_policy(self, fleet: Fleet) -> Policy:
        always_remote = self.config.remote_prefill == "always"
        if self.policy == OWN_POLICY:
            return SloPolicy(fleet, always_remote=always_remote)
        if self.policy not in RULES:
            raise EkidenError(f"There is no policy {self.policy!r}. Use {', '.join([OWN_POLICY, *RULES])}.")
        return BaselinePolicy(fleet, RULES[self.policy], 0 if always_remote else self.local_tokens)


class Run:
    def __init__(self, scenario: Scenario, load: float) -> None:
        self.cluster = cluster = SimCluster(scenario.config, scenario.make_policy, scenario.seed)
        self._scenario, self._load, self._clock = scenario, load, cluster.clock
        settings = ReplaySettings(
            load,
            scenario.window.deadline_s,
            cluster.vocab_size,
            cluster.max_context,
            scenario.seed,
            scenario.scale,
        )
        self._replay = scenario.workload.replay(settings)
        if scenario.swing:
            swing, closed = Swing(scenario.swing, scenario.window), scenario.workload.closed_loop
            self._replay = (
                SwungAgents(self._replay, swing, load) if closed else SwungRate(self._replay, swing)
            )
        self.chips_by_second: list[float] = []  # of the window
        self.recorder = Recorder(scenario.window)
        own = scenario.policy == OWN_POLICY
        self._targets = Targets.of(scenario.config.slo) if own else Targets()
        self._origin_s = 0.0

    def finish(self, progress: Callable[[float], object] = lambda _: None) -> Report:
        """`progress` hears the share of the window that has passed."""
        gc.collect()  # the last run's cluster
        gc.disable()  # a run makes almost no cycles, and full collections would walk every cached page
        try:
            return self._finish(progress)
        finally:
            gc.enable()

    def _finish(self, progress: Callable[[float], object]) -> Report:
        self._warm_up()
        self._origin_s = self._clock.now
        if self._scenario.policy == OWN_POLICY:
            self.cluster.start_balancing()
        self._schedule(self._replay.begin())
        while not self.recorder.done(self.now):
            if self._scenario.window.holds(self.now):
                self.chips_by_second.append(math.ceil(self.cluster.chips))
            self._clock.run_until(self._clock.now + 1)
            progress(min(1, self.now / self._scenario.window.end_s))
        chips, left_out = round(fmean(self.chips_by_second or [self.cluster.chips]), 2), self._replay.left_out
        return summarise(
            self.recorder, self._scenario.targets, self.now, load=self._load, chips=chips, left_out=left_out
        )

    @property
    def now(self) -> float:
        return self._clock.now - self._origin_s

    def _warm_up(self) -> None:
        calls, running = self._replay.warm_up()[::-1], 0

        def send() -> None:
            nonlocal running
            if calls:
                running += 1
                self.cluster.submit(self._job(calls.pop(), _WARM_UP_REPLY_TOKENS, Targets()), hear)

        def hear(news: Progress | JobError, _: float) -> None:
            nonlocal running
            if isinstance(news, JobError) or news.finish:
                running -= 1
                self._clock.at(self._clock.now, send)

        for _ in range(
            min(self._scenario.config.max_queue, _WARM_UP_CALLS_PER_WORKER * len(self.cluster.workers))
        ):
            send()
        while running:
            self._clock.run_until(self._clock.now + 1)

    def _schedule(self, arrivals: Iterable[Arrival]) -> None:
        for at_s, call in arrivals:
            self._clock.at(self._origin_s + at_s, self._arrive, call)

    def _arrive(self, call: Call) -> None:
        self._send(call, self.recorder.arrived(call, self.now))

    def _send(self, call: Call, record: Record) -> None:
        # A retry is a new request to the router, though the client's clock has kept running.
        self.cluster.submit(
            self._job(call, call.output_tokens, self._targets), partial(self._hear, call, record)
        )

    def _job(self, call: Call, output_tokens: int, targets: Targets) -> Job:
        room = self.cluster.max_context - call.prompt_tokens
        true_end = Sampling(seed=call.prompt_tokens + min(room, output_tokens))
        return Job(call.prompt(), room, true_end, frozenset({STOP_TOKEN}), "", targets)

    def _hear(self, call: Call, record: Record, news: Progress | JobError, apart_s: float) -> None:
        now = self.now
        if isinstance(news, Progress):
            self.recorder.tokens(record, now, len(news.tokens), apart_s)
            if not news.finish:
                return
            self.recorder.finished(record, now, news.cached_tokens)
        elif news.kind != "overloaded":
            self.recorder.failed(record)
        else:
            self.recorder.refused(record)
            if call.retries:
                self._clock.at(self._clock.now + news.retry_after_s, self._send, call, record)
                return
        self._schedule(self._replay.after(call, now))
