"""gevent's private names."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _sockets() -> Iterator[Entry]:
    from gevent import hub, socket

    yield hub, "_get_hub"
    yield socket.socket, "hub _sock _read_event _write_event _wait _real_close"
    yield hub.Hub, "cancel_wait cancel_waits_close_and_then"


def _tls() -> Iterator[Entry]:
    from gevent import socket, ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with socket.socket() as plain, context.wrap_socket(plain, server_hostname="a") as secured:
        yield secured, "_sslobj _context"


SOCKETS = PrivateNames("gevent", _sockets)
#: A list of its own, because importing ``ssl`` before a program patches it draws a warning.
TLS = PrivateNames("gevent", _tls)
