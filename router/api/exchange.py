"""One generating request over HTTP, from its body to its last byte."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import dataclass, replace
from typing import ParamSpec, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.api.auth import tenant_of
from router.api.choice import Delta
from router.api.dialect import Dialect, Writer
from router.api.errors import ApiError, as_api_error
from router.api.limits import MAX_BODY_BYTES
from router.api.metrics import ApiMetrics
from router.api.query import make_jobs
from router.api.reply import Reply
from router.api.targets import TargetRules
from router.generation import Backend
from router.text.model_text import ModelText

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SMALL_BODY_BYTES = 2048  # tokenised in under a millisecond
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


@dataclass(frozen=True, slots=True)
class Service:
    backend: Backend
    text: ModelText
    model_name: str
    rules: TargetRules
    metrics: ApiMetrics

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"The model `{name}` is not served here. This server has `{self.model_name}`."
            raise ApiError(404, "model_not_found", message, "model")

    def check_ready(self) -> None:
        if (reason := self.backend.unready_reason) is not None:
            raise ApiError(503, "unavailable", reason)


class Exchange(Response):
    """A response that does its work as it is sent, so that it sees the client leave at any stage."""

    def __init__(self, service: Service, dialect: Dialect) -> None:
        super().__init__()
        self._service = service
        self._dialect = dialect
        self._arrival_s = time.monotonic()
        self._outcome = "cancelled"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        metrics = self._service.metrics
        metrics.in_flight.inc()
        try:
            body = await _read_body(Request(scope, receive))
            await _while_connected(self._answer(body, scope, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._dialect.error_response(self._fail(error))(scope, receive, send)
        finally:
            metrics.in_flight.dec()
            metrics.requests.labels(self._dialect.name, self._outcome).inc()

    async def _answer(self, body: bytes, scope: Scope, send: Send) -> None:
        service, tenant = self._service, tenant_of(scope)
        targets = service.rules.targets(tenant, Headers(scope=scope))
        query, writer = await _off_loop_if_large(body, self._dialect.read, body, service.model_name)
        service.check_model(query.model)
        service.check_ready()
        jobs = await _off_loop_if_large(
            body, make_jobs, query, service.text, service.backend.max_context, tenant
        )
        age_s = time.monotonic() - self._arrival_s
        jobs = [replace(job, targets=targets, age_s=age_s, follows=at > 0) for at, job in enumerate(jobs)]
        with closing(Reply(query, jobs, service.metrics)) as reply:
            reply.start(service.backend, service.text)
            first = await reply.next()  # until now, a failure can still set the status
            service.metrics.ttft_s.observe(time.monotonic() - self._arrival_s)
            last_bytes = await (self._stream if query.stream else self._gather)(first, reply, writer, send)
        await send({"type": "http.response.body", "body": last_bytes})

    async def _stream(self, delta: Delta, reply: Reply, writer: Writer, send: Send) -> bytes:
        await _send_headers(_STREAM_HEADERS, reply, send)
        try:
            event = writer.event(delta)
            while not reply.finished:
                if event:
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                event = writer.event(await reply.next())
        except Exception as error:
            return writer.error_event(self._fail(error))
        self._outcome = "ok"
        return event + writer.last_event(reply.usage())

    async def _gather(self, delta: Delta, reply: Reply, writer: Writer, send: Send) -> bytes:
        pieces = defaultdict(list)
        choices = {}
        while True:
            pieces[delta.index].append(delta.text)
            if delta.finish:
                choices[delta.index] = Delta(delta.index, "".join(pieces[delta.index]), delta.finish)
            if reply.finished:
                break
            delta = await reply.next()
        body = writer.whole([choices[index] for index in sorted(choices)], reply.usage())
        await _send_headers(
            {"content-type": "application/json", "content-length": str(len(body))}, reply, send
        )
        self._outcome = "ok"
        return body

    def _fail(self, error: Exception) -> ApiError:
        failure = as_api_error(error)
        self._outcome = failure.code
        return failure


async def _send_headers(headers: dict[str, str], reply: Reply, send: Send) -> None:
    progress = reply.latest_progress()
    workers = {
        "x-ekiden-prefill-worker": progress.prefill_worker,
        "x-ekiden-decode-worker": progress.decode_worker,
    }
    await send({"type": "http.response.start", "status": 200, "headers": Headers(headers | workers).raw})


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise ApiError(413, "request_too_large", f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")


async def _off_loop_if_large(body: bytes, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Large requests must not hold up other streams, and small ones must not queue behind large ones."""
    if len(body) <= _SMALL_BODY_BYTES:
        return work(*args, **kwargs)
    return await asyncio.to_thread(work, *args, **kwargs)


async def _while_connected(work: Coroutine[None, None, None], receive: Receive) -> None:
    """Runs `work`, and cancels it if the client leaves."""
    working = asyncio.create_task(work)
    leaving = asyncio.ensure_future(receive())  # after the body, the only message is the disconnect
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()
