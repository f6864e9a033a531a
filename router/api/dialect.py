"""What an API format supplies. Everything between reading and writing is shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from starlette.responses import Response

from router.api.choice import Delta
from router.api.errors import ApiError
from router.api.query import Query
from router.api.reply import Usage


class Writer(Protocol):
    """Writes one reply: either `whole`, or as server-sent events."""

    def whole(self, choices: Sequence[Delta], usage: Usage) -> bytes:
        """Each of `choices` holds all its text."""

    def event(self, delta: Delta) -> bytes:
        """Empty if there is nothing to say. Runs for every token, so it must be cheap."""

    def last_event(self, usage: Usage) -> bytes: ...

    def error_event(self, error: ApiError) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str  # the `api` label of the metrics
    read: Callable[[bytes, str], tuple[Query, Writer]]  # from the body and the served model's name
    error_response: Callable[[ApiError], Response]
