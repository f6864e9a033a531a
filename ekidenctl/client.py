"""What the commands that call a server over HTTP share."""

from contextlib import suppress

import orjson
from yarl import URL

from ekiden.core.errors import EkidenError


def base_url(text: str) -> URL:
    """People give the server, OpenAI's base URL, or the route itself."""
    with suppress(ValueError):
        url = URL(text.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1"))
        if url.user or url.password:
            raise EkidenError(
                "--url cannot hold a user name or a password. Keys have an option of their own."
            )
        if url.scheme in ("http", "https") and url.host:
            return url
    raise EkidenError(f"--url must look like http://127.0.0.1:8000, but is {text!r}.")


def error_message(body: bytes) -> str:
    """OpenAI's `error.message`, or else the start of the body. It is safe to print."""
    try:
        message = str(orjson.loads(body)["error"]["message"])
    except (ValueError, TypeError, LookupError):
        message = body.decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(message[:400].split())))
