"""One generating request over HTTP, from its body to its last byte."""

import asyncio
import time
from collections.abc import Coroutine, Mapping
from contextlib import closing
from dataclasses import replace

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from router.api.auth import tenant_of
from router.api.choice import Delta
from router.api.dialect import Dialect, Writer, new_id
from router.api.errors import ShuttingDownError, as_api_error
from router.api.intake import prepare, read_body
from router.api.record import Record
from router.api.refusals import error_response
from router.api.reply import Reply
from router.api.service import Service
from router.api.stream import HEADERS, SERVER_SEND, EventStream


class Exchange(Response):
    """A response that does its work as it is sent, so that it sees the client leave at any stage."""

    def __init__(self, service: Service, dialect: Dialect) -> None:
        super().__init__()
        self._service = service
        self._dialect = dialect
        self._arrival_s = time.monotonic()
        self._reply: Reply | None = None
        self._stream: EventStream | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._record = Record(new_id("req_"), self._dialect.name, tenant_of(scope))
        try:
            await self._run(Request(scope, receive), send)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error)
            error.__traceback__ = error.__cause__ = error.__context__ = None  # their frames hold the body
            failure.param = self._dialect.params.get(failure.param, failure.param)
            self._record.outcome = failure.code
            if self._stream and self._stream.begun:
                await send({"type": "http.response.body", "body": self._stream.writer.error_event(failure)})
            else:
                response = error_response(failure, scope)
                response.headers.update(self._id_headers())
                await response(scope, receive, send)
        finally:
            self._service.account_for(self._record_so_far())
            self._stream = None  # it refers back to this, and the cycle would keep the prompt in memory

    async def _run(self, request: Request, send: Send) -> None:
        service, record, too_late = self._service, self._record, self._service.stopping
        record.class_name, record.targets = service.rules.choose(record.tenant, request.headers)
        async with service.open_request():
            body = await read_body(request)  # first, or a client that is still sending would see a reset
            if too_late:
                raise ShuttingDownError
            await _while_connected(self._answer(body, request.scope, send), request.receive)

    async def _answer(self, body: bytes, scope: Scope, send: Send) -> None:
        service, record = self._service, self._record
        query, writer, jobs = await prepare(body, self._dialect, service, record.tenant)
        record.read_s = age_s = time.monotonic() - self._arrival_s
        jobs = [(replace(job, targets=record.targets, age_s=age_s), prompt) for job, prompt in jobs]
        self._reply = reply = Reply(query, jobs)
        with closing(reply):
            reply.start(service.backend, service.text)
            if query.stream:
                self._stream = EventStream(
                    reply, writer, lambda: send(self._head(HEADERS)), scope[SERVER_SEND]
                )
                last_bytes = await self._stream.run(self._note_first_token)
            else:
                last_bytes = await self._gather(reply, writer, is_bulky=query.top_logprobs is not None)
                length = str(len(last_bytes))
                await send(self._head({"content-type": "application/json", "content-length": length}))
        record.outcome = "ok"
        await send({"type": "http.response.body", "body": last_bytes})

    async def _gather(self, reply: Reply, writer: Writer, *, is_bulky: bool) -> bytes:
        choices: dict[int, Delta] = {}
        while not reply.finished:
            delta = await reply.next()
            if not choices:
                self._note_first_token()
            if delta.index in choices:
                choices[delta.index].extend(delta)
            else:
                choices[delta.index] = delta
        whole = [choices[index] for index in sorted(choices)], reply.usage()
        return await asyncio.to_thread(writer.whole, *whole) if is_bulky else writer.whole(*whole)

    def _note_first_token(self) -> None:
        self._record.ttft_s = time.monotonic() - self._arrival_s

    def _id_headers(self) -> dict[str, str]:
        return dict.fromkeys(self._dialect.id_headers, self._record.id)

    def _head(self, headers: Mapping[str, str]) -> Message:
        headers = self._id_headers() | dict(headers)
        if self._reply and (leader := self._reply.leader()) and (progress := leader.latest):
            headers["x-ekiden-prefill-worker"] = progress.prefill_worker
            headers["x-ekiden-decode-worker"] = progress.decode_worker
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        return {"type": "http.response.start", "status": 200, "headers": raw}

    def _record_so_far(self) -> Record:
        record, reply = self._record, self._reply
        record.total_s = time.monotonic() - self._arrival_s
        if reply and (leader := reply.leader()):
            record.usage, record.tpot_s, record.journey = reply.usage(), reply.tpot_s(), leader.journey
            if progress := leader.latest:
                record.prefill_worker, record.decode_worker = progress.prefill_worker, progress.decode_worker
        return record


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
