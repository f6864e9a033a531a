"""One run of `ekiden bench`, from the first contact to the report."""

import asyncio
import sys
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from ekiden.console import allow_many_connections, run_until_signalled, settle_garbage_collector
from ekiden.core.errors import EkidenError
from ekidenctl.bench.driver import Driver
from ekidenctl.bench.endpoint import Endpoint, Refusal
from ekidenctl.bench.stream import StreamError
from ekidenctl.load.recorder import Recorder, Window
from ekidenctl.load.render import print_report
from ekidenctl.load.replay import Call, Replay, ReplaySettings
from ekidenctl.load.report import summarise
from ekidenctl.load.script import Shape
from ekidenctl.load.workload import Workload
from router.generation import Targets

_PROBE_TIMEOUT_S = 120
_INTERRUPTED = 130


class Bench:
    def __init__(
        self,
        endpoint: Endpoint,
        workload: Workload,
        settings: ReplaySettings,
        window: Window,
        time_scale: float,
    ) -> None:
        self._endpoint = endpoint
        self._workload = workload
        self._settings = settings
        self._time_scale = time_scale
        self._recorder = Recorder(window)
        self._driver: Driver | None = None
        self._left_out = 0
        self._interrupted = True

    def run(self, targets: Targets, chips: int, *, as_json: bool) -> None:
        allow_many_connections()
        run_until_signalled(self._drive())
        if self._driver is None or self._driver.stopped_s <= self._recorder.window.ramp_s:
            _note("Stopped before the ramp was over, so nothing was measured.")
            sys.exit(_INTERRUPTED)
        load, now = self._settings.load, self._driver.stopped_s
        report = summarise(self._recorder, targets, now, load=load, chips=chips, left_out=self._left_out)
        warnings = [f"{count:,} request(s) {what}" for what, count in self._driver.warnings.most_common()]
        if self._interrupted:
            warnings.append("The run was stopped early. Requests in flight count as unfinished.")
        if not report.requests:
            warnings.append("No request arrived within the window. Raise --duration or --load.")
        for warning in warnings:
            _note(warning)
        scaled = f", with time scaled by {self._time_scale:g}" if self._time_scale != 1 else ""
        print_report(
            report,
            f"{self._workload.name}, measured at {self._endpoint.url}{scaled}",
            as_json=as_json,
            workload=self._workload.name,
            model=self._endpoint.model,
            time_scale=self._time_scale,
            interrupted=self._interrupted,
            warnings=warnings,
        )
        if self._interrupted:
            sys.exit(_INTERRUPTED)
        if report.failed and not report.finished:
            raise EkidenError("Requests failed, and none finished.")

    async def _drive(self) -> None:
        async with self._endpoint:
            replay = await self._prepare()
            self._driver = driver = Driver(self._endpoint, replay, self._recorder, self._time_scale)
            settle_garbage_collector()
            columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
            console = Console(stderr=True)
            with Progress(
                *columns,
                console=console,
                transient=True,
                refresh_per_second=2,
                disable=not console.is_terminal,
            ) as bar:
                task = bar.add_task("Warming the agents' histories", total=len(replay.warm_up()))
                await driver.warm_up(lambda: bar.advance(task))
                bar.reset(task, total=self._recorder.window.end_s)
                await driver.run(lambda now: bar.update(task, completed=now, description=self._phase(now)))
            self._interrupted = False

    async def _prepare(self) -> Replay:
        server_context = await self._endpoint.find_model()
        settings = replace(self._settings, max_context=self._settings.max_context or server_context)
        replay = self._workload.replay(settings)
        await self._probe()
        self._left_out = replay.left_out
        if replay.left_out:
            context = f" for a context of {settings.max_context:,} tokens" if settings.max_context else ""
            _note(f"{replay.left_out:,} of the workload's requests are too long{context}, and are left out.")
        return replay

    async def _probe(self) -> None:
        """One small request, so that a server that cannot serve is found out now, not after the run."""
        call = Call("probe", "probe", Shape(4, 1), self._settings.namespace("probe"), retries=False)
        problem = f"{self._endpoint.url} cannot serve a first request"
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                result = await self._endpoint.complete(call, lambda _: None)
        except StreamError as error:
            raise EkidenError(f"{problem}: {error}") from None
        except TimeoutError:
            raise EkidenError(f"{problem} within {_PROBE_TIMEOUT_S} s.") from None
        if isinstance(result, Refusal) and result.status == 503:
            raise EkidenError(f"{problem}: {result.message}")

    def _phase(self, now: float) -> str:
        recorder = self._recorder
        if now < recorder.window.ramp_s:
            return "Ramping up"
        phase = "Measuring" if now < recorder.window.end_s else "Draining"
        return f"{phase}: {len(recorder.measured):,} requests, {recorder.open:,} in flight"


def _note(text: str) -> None:
    print(f"ekiden: {text}", file=sys.stderr)
