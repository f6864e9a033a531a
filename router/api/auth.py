"""API keys. The check wraps the whole app, so a new route is closed unless it is listed here."""

import hashlib
import hmac
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from router.api.errors import ApiError
from router.api.openai.errors import error_response

_PROBES = ("/health", "/ready")
_ADMIN = "/admin/workers/"  # the routes that change the cluster
_TENANT = "ekiden.tenant"


class RequireKey:
    def __init__(self, app: ASGIApp, api_keys: Mapping[str, str], admin_key: str | None) -> None:
        self._app = app
        self._admin = _digest(admin_key.encode()) if admin_key else None
        self._digests = {tenant: _digest(key.encode()) for tenant, key in api_keys.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _PROBES:
            try:
                if scope["path"].startswith(_ADMIN):
                    self._check_admin(Headers(scope=scope))
                elif self._digests:
                    scope[_TENANT] = self._identify(Headers(scope=scope))
            except ApiError as error:
                app = error_response(error)
        await app(scope, receive, send)

    def _check_admin(self, headers: Headers) -> None:
        given = _given_digest(headers)
        if not (self._admin and hmac.compare_digest(self._admin, given)):
            raise ApiError(401, "invalid_api_key", "This route needs the config's `admin_key`.")

    def _identify(self, headers: Headers) -> str:
        given = _given_digest(headers)
        tenants = [tenant for tenant, digest in self._digests.items() if hmac.compare_digest(digest, given)]
        if not tenants:
            raise ApiError(401, "invalid_api_key", "The API key is not known.")
        return tenants[0]


def tenant_of(scope: Scope) -> str:
    """Empty when no keys are set."""
    return str(scope.get(_TENANT, ""))


def _given_digest(headers: Headers) -> bytes:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise ApiError(401, "invalid_api_key", "Send an API key, as `Authorization: Bearer KEY`.")
    return _digest(key.encode("latin-1").strip())  # the bytes that were sent


def _digest(key: bytes) -> bytes:
    """Digests are equally long, so the time to compare them hides the key's length too."""
    return hashlib.sha256(key).digest()
