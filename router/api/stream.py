"""A reply's server-sent events, and signs of life between them."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Send

from router.api.dialect import Writer
from router.api.reply import Reply

KEEP_ALIVE_S = 10.0  # a silence lasts under twice this; proxies allow 30 s or more

HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


SERVER_SEND = "ekiden.send"
"""In the scope, the server's own `send`. FastAPI's three wrappers only watch for a response's start."""


class EventStream:
    """The status is left open until there is something to send, so that a refusal can still set it."""

    def __init__(
        self, reply: Reply, writer: Writer, begin: Callable[[], Awaitable[None]], send: Send
    ) -> None:
        self._reply = reply
        self.writer = writer
        self._send_head = begin
        self._send = send
        self._silent = True
        self.begun = False

    async def run(self, on_first_token: Callable[[], None]) -> bytes:
        """Sends all but the last bytes, which it returns."""
        reply, writer, send = self._reply, self.writer, self._send
        keeper = asyncio.create_task(self._keep_alive())
        try:
            delta = await reply.next()
            on_first_token()
            await self._begin()
            event = writer.first_event(reply.usage()) + writer.event(delta)
            while not reply.finished:
                if event:
                    self._silent = False
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                event = writer.event(await reply.next())
            return event + writer.last_event(reply.usage())
        finally:
            keeper.cancel()

    async def _begin(self) -> None:
        if not self.begun:
            self.begun = True
            await self._send_head()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._silent and (self.begun or self._reply.admitted):
                await self._begin()
                await self._send(
                    {"type": "http.response.body", "body": self.writer.keep_alive, "more_body": True}
                )
            self._silent = True
