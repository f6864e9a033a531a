"""The router's listening socket."""

import errno
import socket

from ekiden.core.errors import EkidenError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise EkidenError(
                f"port {port} is taken. Choose another with --port or the `port` key."
            ) from None
        raise EkidenError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
