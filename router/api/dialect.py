"""What an API format supplies. Everything between reading and writing is shared.

body ── Dialect.read ──> Query ──> jobs ──> Reply ──> deltas ── Writer ──> events, or one object
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from router.api.choice import Delta
from router.api.errors import ApiError
from router.api.query import Query
from router.api.reply import Usage

COMMENT = b": keep-alive\n\n"  # which every reader of server-sent events skips


class Writer(Protocol):
    """Writes one reply: either `whole`, or as server-sent events."""

    keep_alive: ClassVar[bytes]

    def whole(self, choices: Sequence[Delta], usage: Usage) -> bytes:
        """Each of `choices` holds all its pieces."""

    def first_event(self, usage: Usage) -> bytes:
        """Goes out with the first token's event."""

    def event(self, delta: Delta) -> bytes:
        """Empty if there is nothing to say. Runs for every token, so it must be cheap."""

    def last_event(self, usage: Usage) -> bytes: ...

    def error_event(self, error: ApiError) -> bytes:
        """Must make the API's own client raise. It may come in place of the first event."""


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str  # the `api` label of the metrics
    read: Callable[[bytes, str], tuple[Query, Writer]]  # from the body and the served model's name
    id_headers: tuple[str, ...] = ("x-request-id",)
    params: Mapping[str | None, str] = field(default_factory=dict)  # its names for a `PromptError`'s `param`


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)
