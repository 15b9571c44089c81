"""Reaching an HTTP origin: TLS and tunnels, over a socket that is connected already."""

import math
import ssl
from collections.abc import Sequence
from typing import Any

from gevent.socket import socket
from gevent.ssl import SSLSocket
from urllib3.util.ssltransport import SSLTransport

from greenpool.wire.channel import Channel
from greenpool.wire.contexts import offering
from greenpool.wire.error_queue import isolate
from greenpool.wire.errors import NoReply
from greenpool.wire.http1_reply import HeadReader
from greenpool.wire.messages import MAX_HEADER_SIZE, field_line
from greenpool.wire.origins import Origin
from greenpool.wire.tls import TLSSettings, handshake
from greenpool.wire.waiting import Turn

HTTP1_ONLY = ("http/1.1",)


class CooperativeContext:
    """Stands between urllib3 and a shared ``SSLContext``, which urllib3 would rewrite."""

    def __init__(self, context: ssl.SSLContext, protocols: Sequence[str] = HTTP1_ONLY) -> None:
        self._context = context
        self._protocols = protocols
        self.verify_mode = context.verify_mode
        self.check_hostname = context.check_hostname
        self.hostname_checks_common_name = context.hostname_checks_common_name

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        with offering(self._context, self._protocols):
            inner = self._context.wrap_bio(*args, **kwargs)
        isolate(inner)
        return inner


def secure(
    sock: socket,
    origin: Origin,
    tls: TLSSettings,
    proxy: Origin | None,
    proxy_tls: TLSSettings,
    protocols: Sequence[str],
) -> Any:
    """Add what the way to ``origin`` needs: TLS, a tunnel, both or neither. Yields, with no limit.

    ``sock`` leads to the proxy if there is one. It is closed if this fails.
    """
    try:
        if proxy is not None and proxy.scheme == "https":
            sock = handshake(sock, proxy_tls.context(), _tls_name(proxy), SSLSocket, HTTP1_ONLY)
        if origin.scheme == "http":
            return sock
        if proxy is not None:
            tunnel(sock, origin, proxy)
            if proxy.scheme == "https":
                inner: Any = CooperativeContext(tls.context(), protocols)
                return SSLTransport(sock, inner, _tls_name(origin))
        return handshake(sock, tls.context(), _tls_name(origin), SSLSocket, protocols)
    except BaseException:
        sock.close()
        raise


def _tls_name(origin: Origin) -> str:
    """Certificates hold no brackets, no IPv6 zone and no final dot."""
    return origin.host.strip("[]").partition("%")[0].rstrip(".")


def tunnel(sock: Any, origin: Origin, proxy: Origin) -> None:
    """Turn a socket to ``proxy`` into a tunnel to ``origin``. Yields."""
    authority = f"{origin.host}:{origin.port}"
    login = field_line("Proxy-Authorization", proxy.credentials) if proxy.credentials else ""
    sock.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{login}\r\n".encode())
    channel, heads, turn = Channel(sock, math.inf), HeadReader(MAX_HEADER_SIZE), Turn()
    reply = None
    while reply is None:
        turn.share()
        # One byte at a time, because what follows is the origin's: HTTP/2 may speak first.
        if not (byte := sock.recv(1)):
            raise NoReply("the proxy closed the connection without opening a tunnel")
        reply = heads.feed(byte, "CONNECT", channel)
    if not 200 <= reply.status < 300:
        raise OSError(f"Tunnel connection failed: {reply.status} {reply.reason}")
