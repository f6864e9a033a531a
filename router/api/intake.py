"""From a request's bytes to its jobs. Long work leaves the loop, and short work does not queue behind it."""

import asyncio
from typing import TypeAlias

from starlette.requests import Request

from router.api.dialect import Dialect, Writer
from router.api.errors import ApiError
from router.api.limits import MAX_BODY_BYTES
from router.api.query import Query, make_jobs
from router.api.service import Service
from router.generation import Job
from router.text.model_text import Prompt

_SMALL_BODY_BYTES = 2048  # tokenised in under a millisecond

Prepared: TypeAlias = tuple[Query, Writer, list[tuple[Job, Prompt]]]


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise ApiError(413, "request_too_large", f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")


async def prepare(body: bytes, dialect: Dialect, service: Service, tenant: str) -> Prepared:
    service.check_ready()
    max_context = service.backend.max_context

    def read() -> tuple[Query, Writer]:
        query, writer = dialect.read(body, service.config.name)
        service.check_model(query.model)
        return query, writer

    def tokenise(query: Query, writer: Writer) -> Prepared:
        return query, writer, make_jobs(query, service.text, max_context, tenant)

    if len(body) > _SMALL_BODY_BYTES:
        return await asyncio.to_thread(lambda: tokenise(*read()))
    query, writer = read()
    if query.has_schemas:  # a short one may make a large grammar
        return await asyncio.to_thread(tokenise, query, writer)
    return tokenise(query, writer)
