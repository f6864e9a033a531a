"""Loopback keeps other machines out, but not the web sites that are open in the user's own browser."""

import re

from starlette.datastructures import Headers

from router.api.errors import ApiError

# Addresses, and names that nobody can register. Any other name's owner can point it at 127.0.0.1.
_UNOWNED_HOST = re.compile(r"(\[[^\]]*\]|[\d.]+|[\w-]*|[\w.-]+\.(localhost|internal))(:\d+)?")


def refuse_other_sites(headers: Headers, *, any_host: bool) -> None:
    """For requests that need no key. Another site cannot make a browser send one."""
    host = headers.get("host", "").lower()
    if not (any_host or _UNOWNED_HOST.fullmatch(host)):
        message = (
            "With no keys, this server answers only to `localhost` and IP addresses. "
            "To reach it by another name, set `api_keys`, or `allow_no_keys: true`."
        )
        raise ApiError(403, "forbidden_host", message)
    # Desktop apps and browser extensions send origins too, with schemes of their own.
    scheme, _, site = headers.get("origin", "").lower().partition("://")
    if scheme in ("http", "https", "null") and site != host:
        raise ApiError(
            403, "forbidden_origin", "With no keys, this server takes no requests from other sites."
        )
