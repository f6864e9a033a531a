"""Every internal connection is opened here, so each has the same settings and carries the cluster secret."""

import hmac
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import grpc

from ekiden.config.access import Access, is_loopback
from ekiden.core.errors import EkidenError
from ekiden.rpc.credentials import TLS_NAME, Credentials

_MAX_MESSAGE_BYTES = 256 << 20
_HEADER = "ekiden-token"
_WRONG_SECRET = "the two sides have different values of `cluster_secret`"
_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")

_SHARED = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    # gRPC's own threads answer pings, so only a dead, paused or cut-off process misses one.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLIENT = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, how long a connection may take to open
]

_credentials: Credentials | None = None


def secure(config: Access) -> None:
    """Call once, before anything opens. A process that does not gets the defaults, never an open door."""
    global _credentials
    _credentials = Credentials.of(config)


def open_channel(address: str) -> grpc.aio.Channel:
    """A channel with a TCP connection of its own."""
    credentials = _credentials or Credentials.of(Access())
    options: list[tuple[str, object]] = [*_SHARED, *_CLIENT]
    if tls := credentials.tls:
        options.append(("grpc.ssl_target_name_override", TLS_NAME))
        channel = grpc.aio.secure_channel(
            address, grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert), options
        )
    else:
        channel = grpc.aio.insecure_channel(address, options)
    return cast(grpc.aio.Channel, _ChannelWithToken(channel, credentials.token))


def open_server(host: str, port: int) -> tuple[grpc.aio.Server, str]:
    """A bound server that has not started, and its address. Port 0 takes any free one."""
    credentials = _credentials or Credentials.of(Access())
    if not (credentials.beyond_loopback or is_loopback(host)):
        raise EkidenError(
            f"A worker that listens on {host} lets other machines in, so it needs a `cluster_secret` "
            "that its routers and peers share. `openssl rand -hex 32` makes one."
        )
    # By default gRPC shares a taken port, and calls would go to either process.
    options = [*_SHARED, ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)]
    server = grpc.aio.server(interceptors=[_RequireToken(credentials.token)], options=options)
    address = join_address(host, port)
    try:
        if tls := credentials.tls:
            mutual = grpc.ssl_server_credentials([(tls.key, tls.cert)], tls.ca, require_client_auth=True)
            port = server.add_secure_port(address, mutual)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise PortError(
            f"cannot listen on {address}: the port is taken, or the host is not this one"
        ) from None
    return server, join_address(host, port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def refusal(error: grpc.aio.AioRpcError) -> str | None:
    """Why a first call failed, if the cause lies in the credentials, so that waiting will not mend it."""
    details = (error.details() or "").lower()
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return _WRONG_SECRET
    if "handshake failed" in details:
        return "the TLS handshake failed: both sides need `tls`, with certificates from one authority"
    return None


class PortError(EkidenError):
    """Another port may do."""


class _ChannelWithToken:
    """gRPC's client interceptors would do this too, but they pass each message through a task of theirs."""

    def __init__(self, channel: grpc.aio.Channel, token: str) -> None:
        self._channel = channel
        self._metadata = ((_HEADER, token),)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._channel, name)
        if name not in _CALL_KINDS:
            return member
        return lambda *args, **kwargs: partial(member(*args, **kwargs), metadata=self._metadata)

    async def __aenter__(self) -> "_ChannelWithToken":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()


class _RequireToken(grpc.aio.ServerInterceptor):
    """It stands before the whole server, so a new service is closed from the start."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(_HEADER, "")
        if hmac.compare_digest(str(given).encode(), self._token):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, _WRONG_SECRET)
