"""One generating request over HTTP, from its body to its last byte."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import replace
from typing import ParamSpec, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.api.auth import tenant_of
from router.api.choice import Delta
from router.api.dialect import Dialect, Writer
from router.api.errors import ApiError, ShuttingDownError, as_api_error
from router.api.limits import MAX_BODY_BYTES
from router.api.query import make_jobs
from router.api.record import Record
from router.api.reply import Reply
from router.api.service import Service

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SMALL_BODY_BYTES = 2048  # tokenised in under a millisecond
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


class Exchange(Response):
    """A response that does its work as it is sent, so that it sees the client leave at any stage."""

    def __init__(self, service: Service, dialect: Dialect) -> None:
        super().__init__()
        self._service = service
        self._dialect = dialect
        self._arrival_s = time.monotonic()
        self._reply: Reply | None = None
        self._streaming: Writer | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._record = Record(f"req_{secrets.token_hex(12)}", self._dialect.name, tenant_of(scope))
        try:
            await self._run(Request(scope, receive), send)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error)
            self._record.outcome = failure.code
            if self._streaming:
                await send({"type": "http.response.body", "body": self._streaming.error_event(failure)})
            else:
                response = self._dialect.error_response(failure)
                response.headers["x-request-id"] = self._record.id
                await response(scope, receive, send)
        finally:
            self._service.account_for(self._record_so_far())

    async def _run(self, request: Request, send: Send) -> None:
        service, record, too_late = self._service, self._record, self._service.stopping
        record.class_name, record.targets = service.rules.choose(record.tenant, request.headers)
        async with service.open_request():
            body = await _read_body(request)  # first, or a client that is still sending would see a reset
            if too_late:
                raise ShuttingDownError
            await _while_connected(self._answer(body, send), request.receive)

    async def _answer(self, body: bytes, send: Send) -> None:
        service, record = self._service, self._record
        query, writer = await _off_loop_if_large(body, self._dialect.read, body, service.config.name)
        service.check_model(query.model)
        service.check_ready()
        jobs = await _off_loop_if_large(
            body, make_jobs, query, service.text, service.backend.max_context, record.tenant
        )
        record.read_s = age_s = time.monotonic() - self._arrival_s
        jobs = [
            replace(job, targets=record.targets, age_s=age_s, follows=at > 0) for at, job in enumerate(jobs)
        ]
        self._reply = reply = Reply(query, jobs)
        with closing(reply):
            reply.start(service.backend, service.text)
            first = await reply.next()  # until now, a failure can still set the status
            record.ttft_s = time.monotonic() - self._arrival_s
            last_bytes = await (self._stream if query.stream else self._gather)(first, reply, writer, send)
        record.outcome = "ok"
        await send({"type": "http.response.body", "body": last_bytes})

    async def _stream(self, delta: Delta, reply: Reply, writer: Writer, send: Send) -> bytes:
        await self._send_headers(_STREAM_HEADERS, send)
        self._streaming = writer
        event = writer.event(delta)
        while not reply.finished:
            if event:
                await send({"type": "http.response.body", "body": event, "more_body": True})
            event = writer.event(await reply.next())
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
        await self._send_headers({"content-type": "application/json", "content-length": str(len(body))}, send)
        return body

    async def _send_headers(self, headers: dict[str, str], send: Send) -> None:
        record = self._record_so_far()
        headers = headers | {
            "x-request-id": record.id,
            "x-ekiden-prefill-worker": record.prefill_worker or "",
            "x-ekiden-decode-worker": record.decode_worker or "",
        }
        await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})

    def _record_so_far(self) -> Record:
        record, reply = self._record, self._reply
        record.total_s = time.monotonic() - self._arrival_s
        if reply and (leader := reply.leader()):
            record.usage, record.tpot_s, record.journey = reply.usage(), reply.tpot_s(), leader.journey
            if progress := leader.latest:
                record.prefill_worker, record.decode_worker = progress.prefill_worker, progress.decode_worker
        return record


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
