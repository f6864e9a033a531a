"""The gRPC settings that every internal connection uses."""

import grpc

from ekiden.core.errors import EkidenError

_MAX_MESSAGE_BYTES = 256 << 20

_SHARED = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    # gRPC's own threads answer pings, so only a dead, paused or cut-off process misses one.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]


def open_channel(address: str) -> grpc.aio.Channel:
    """A channel with a TCP connection of its own."""
    options = [*_SHARED, ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(address, options)


def open_server(host: str, port: int) -> tuple[grpc.aio.Server, str]:
    """A bound server that has not started, and its address. Port 0 takes any free one."""
    # By default gRPC shares a taken port, and calls would go to either process.
    server = grpc.aio.server(options=[*_SHARED, ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)])
    try:
        port = server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise EkidenError(
            f"cannot listen on {join_address(host, port)}: the port is taken, or the host is not this one"
        ) from None
    return server, join_address(host, port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
