"""An OpenAI-style server, as the load generator calls it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import aiohttp
import orjson

from ekiden.core.errors import EkidenError
from ekiden.core.request import Tokens
from ekidenctl.bench.stream import EventReader, StreamError, Usage
from ekidenctl.client import base_url, error_message
from ekidenctl.load.replay import Call

_CONNECT_TIMEOUT_S = 10
_KEEP_ALIVE_S = 2  # under uvicorn's 5, or a request can meet a connection that the server is closing
_DEFAULT_RETRY_AFTER_S = 1.0
_MIN_RETRY_AFTER_S = 0.05
_MAX_ERROR_BYTES = 1 << 16
_REFUSALS = (429, 503)
_KEY_ADVICE = "Give a key that it accepts with --api-key."
_LENGTH_ADVICE = "Leave out long requests with --max-context, or shrink all with --scale."
_URL_ADVICE = "Check --url and --model."
_FORMAT_ADVICE = "If the prompts' token ids are the cause, set --vocab-size, or --prompt-format text."
# These say that the run is set up wrongly, so that no figure from it would mean anything.
_FATAL = {
    **dict.fromkeys((301, 302, 307, 308, 404, 405), _URL_ADVICE),
    **dict.fromkeys((400, 422), _FORMAT_ADVICE),
    **dict.fromkeys((401, 403), _KEY_ADVICE),
    413: _LENGTH_ADVICE,
}


@dataclass(frozen=True, slots=True)
class Refusal:
    status: int
    message: str
    retry_after_s: float


class Endpoint:
    def __init__(
        self, url: str, api_key: str | None, model: str | None, encode: Callable[[Tokens], bytes]
    ) -> None:
        base = base_url(url)
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise EkidenError("--api-key must be printable ASCII, with no line break.")
        self.url = str(base)
        self.model = model
        self._models_url, self._completions_url = base / "v1/models", base / "v1/completions"
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._encode = encode

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
            headers=self._headers | {"accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def find_model(self) -> int | None:
        """Settles `model`, and returns its context length if the server says. Some routers list no models."""
        timeout = aiohttp.ClientTimeout(total=_CONNECT_TIMEOUT_S)
        try:
            async with self._session.get(
                self._models_url, timeout=timeout, allow_redirects=False
            ) as response:
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or f"no answer in {_CONNECT_TIMEOUT_S} s"
            raise EkidenError(f"Cannot reach {self.url} ({reason}). Is the server running there?") from None
        if status in (401, 403):
            raise self._rejection(status, error_message(body))
        contexts = {}
        with suppress(ValueError, TypeError, LookupError):
            contexts = {str(card["id"]): card.get("max_model_len") for card in orjson.loads(body)["data"]}
        self.model = self.model or next(iter(contexts), None)
        if self.model is None:
            raise EkidenError(
                f"{self._models_url} lists no model (status {status}). Check --url, or give --model."
            )
        context = contexts.get(self.model)
        return context if isinstance(context, int) else None

    async def complete(self, call: Call, on_chunks: Callable[[int], None]) -> Usage | Refusal | None:
        """One attempt. None is a finished reply with no usage. Raises `StreamError` if this request fails."""
        headers = {"content-type": "application/json", "x-session-id": call.conversation}
        try:
            async with self._session.post(
                self._completions_url, data=self._body(call), headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    return await self._refusal(response)
                reader = EventReader()
                async for data in response.content.iter_any():
                    if chunks := reader.feed(data):
                        on_chunks(chunks)
        except (aiohttp.ClientError, OSError) as error:
            raise StreamError(str(error) or type(error).__name__) from None
        if not reader.finished:
            raise StreamError("the stream ended with no finish_reason")
        return reader.usage

    def _body(self, call: Call) -> bytes:
        fields = {
            "model": self.model,
            "prompt": orjson.Fragment(self._encode(call.prompt())),
            "max_tokens": call.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return orjson.dumps(fields)

    async def _refusal(self, response: aiohttp.ClientResponse) -> Refusal:
        status, message = response.status, error_message(await response.content.read(_MAX_ERROR_BYTES))
        if status in _FATAL:
            raise self._rejection(status, message)
        if status not in _REFUSALS:
            raise StreamError(f"status {status}: {message}")
        return Refusal(status, message, _retry_after_s(response.headers.get("retry-after", "")))

    def _rejection(self, status: int, message: str) -> EkidenError:
        advice = _LENGTH_ADVICE if status == 400 and "context" in message.lower() else _FATAL[status]
        return EkidenError(f"{self.url} answered {status}: {message}\n{advice}")


def _retry_after_s(header: str) -> float:
    with suppress(ValueError):
        if math.isfinite(seconds := float(header)):
            return max(_MIN_RETRY_AFTER_S, seconds)
    return _DEFAULT_RETRY_AFTER_S
