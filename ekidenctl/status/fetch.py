"""Asks a router for `/admin/status`."""

from contextlib import suppress
from typing import Any

import aiohttp
import orjson

from ekiden.core.errors import EkidenError
from ekidenctl.client import base_url, error_message

_TIMEOUT_S = 10


async def fetch_status(url: str, admin_key: str | None) -> dict[str, Any]:
    base, key = base_url(url), (admin_key or "").strip()
    if not key.isprintable():
        raise EkidenError("The admin key must be printable, with no line break.")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S)) as session,
            session.get(base / "admin/status", headers=headers, allow_redirects=False) as response,
        ):
            code, body = response.status, await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        # A response error's own text would list the request's headers.
        reason = error if isinstance(error, aiohttp.ClientConnectorError) else "no HTTP reply"
        raise EkidenError(f"Cannot reach {base} ({reason}). Is a router running there?") from None
    if code in (401, 403):
        advice = "Give the admin key in EKIDEN_ADMIN_KEY, or a config that has it with --config."
        raise EkidenError(f"{base} answered {code}: {error_message(body)}\n{advice}")
    with suppress(ValueError):
        if isinstance(status := orjson.loads(body), dict) and "last_minute" in status:
            return status
    raise EkidenError(f"{base} answered {code}, but not as an Ekiden router does. Check --url.")
