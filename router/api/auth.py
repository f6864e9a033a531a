"""Who may call what. The check wraps the whole app, so a new route is closed unless it is listed here."""

import hashlib
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ekiden.config.access import Access
from router.api.browsers import refuse_other_sites
from router.api.errors import ApiError
from router.api.refusals import error_response
from router.page.document import page_response

PROBES = ("/health", "/ready")
_TENANT = "ekiden.tenant"
_HOW = "as `Authorization: Bearer KEY` or `x-api-key: KEY`"


class Keys:
    """Keys are compared as digests, so the time that takes tells nothing of them."""

    def __init__(self, config: Access) -> None:
        self._admin = _digest(config.admin_key.encode()) if config.admin_key else None
        self._tenants = {
            _digest(key.encode()): name for name, keys in config.api_keys.items() for key in keys
        }
        self._any_host = config.allow_no_keys

    def admit(self, path: str, headers: Headers) -> str:
        """The caller's tenant, or an empty name if the route needs no tenant's key."""
        for_operators = path in ("/", "/metrics") or path.startswith("/admin/")
        if for_operators and (self._admin or self._tenants):
            if self._admin is None:
                raise ApiError(
                    401, "invalid_api_key", "This route is closed until the config has an `admin_key`."
                )
            if self._admin not in _given_digests(headers):
                raise ApiError(401, "invalid_api_key", f"This route needs the config's `admin_key`, {_HOW}.")
        elif self._tenants:
            for digest in _given_digests(headers):
                if digest in self._tenants:
                    return self._tenants[digest]
            raise ApiError(401, "invalid_api_key", f"Send one of this server's API keys, {_HOW}.")
        else:
            refuse_other_sites(headers, any_host=self._any_host)
        return ""


class RequireKey:
    def __init__(self, app: ASGIApp, current_keys: Callable[[], Keys]) -> None:
        self._app = app
        self._current_keys = current_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in PROBES:
            try:
                scope[_TENANT] = self._current_keys().admit(scope["path"], Headers(scope=scope))
            except ApiError as error:
                # A browser cannot send a key until it has the page, which holds no data and asks for one.
                asks_for_key = scope["path"] == "/" and error.status == 401
                app = (
                    page_response(error.status, error.headers)
                    if asks_for_key
                    else error_response(error, scope)
                )
        await app(scope, receive, send)


def tenant_of(scope: Scope) -> str:
    """Empty when no keys are set."""
    return str(scope[_TENANT])


def _given_digests(headers: Headers) -> list[bytes]:
    """A client may fill both headers from its environment, and only one with a key of ours."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    keys = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [_digest(key.encode("latin-1").strip()) for key in keys if key]  # the header's own bytes


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
