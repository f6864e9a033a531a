"""Requests that arrive at their recorded times, whatever became of the ones before."""

from collections.abc import Iterator, Sequence
from itertools import count

from ekiden.core.errors import EkidenError
from ekidenctl.load.replay import Arrival, Call, ReplaySettings
from ekidenctl.load.script import TimedRequest

_MAX_REQUESTS = 10_000_000  # of one run, which keeps a record of each


class OpenLoop:
    """A trace that runs out starts again, with new tokens."""

    def __init__(self, requests: Sequence[TimedRequest], settings: ReplaySettings) -> None:
        self._settings = settings
        self._start_s = requests[0].at_s
        span_s = requests[-1].at_s - self._start_s
        if not span_s:
            raise EkidenError(
                "All the trace's requests have the same timestamp, so it has no rate to replay."
            )
        self._lap_s = span_s + span_s / (len(requests) - 1)
        self._requests = [
            (number, request, shape)
            for number, request in enumerate(requests)
            if (shape := settings.fit(request.shape))
        ]
        if not self._requests:
            raise settings.nothing_fits()
        total = len(self._requests) * settings.load * settings.until_s / self._lap_s
        if total > _MAX_REQUESTS:
            raise EkidenError(
                f"For this trace, --load is a multiple of the recorded rate. At {settings.load:g}, the run "
                f"would send {total:.3g} requests, and the limit is {_MAX_REQUESTS:,}."
            )
        self.left_out = len(requests) - len(self._requests)

    def warm_up(self) -> list[Call]:
        return []

    def begin(self) -> Iterator[Arrival]:
        for lap in count():
            namespace = self._settings.namespace(str(lap))
            for number, request, shape in self._requests:
                at_s = (lap * self._lap_s + (request.at_s - self._start_s)) / self._settings.load
                if at_s >= self._settings.until_s:
                    return
                id = f"{lap}:{number}"
                conversation = id if request.conversation is None else f"{lap}.{request.conversation}"
                yield Arrival(at_s, Call(id, conversation, shape, namespace, retries=False))

    def after(self, call: Call, now: float) -> list[Arrival]:
        return []
