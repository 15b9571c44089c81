"""Reaching an HTTP origin: TLS and tunnels, over a socket that is connected already."""

from __future__ import annotations

import ssl
from collections.abc import Sequence
from http.client import HTTPResponse
from typing import Any

from gevent.socket import socket
from gevent.ssl import SSLSocket
from urllib3.connection import HTTPConnection
from urllib3.util.ssltransport import SSLTransport

from greenpool.wire.contexts import offering
from greenpool.wire.origins import Origin
from greenpool.wire.tls import TLSSettings, handshake

HTTP1_ONLY = ("http/1.1",)


class CooperativeContext:
    """Stands between urllib3 and a shared ``SSLContext``.

    urllib3 rewrites the settings of the context that it is given, and a standard context makes
    sockets that block the hub. This takes the rewrites, and makes gevent's sockets.
    """

    def __init__(self, context: ssl.SSLContext, protocols: Sequence[str] = HTTP1_ONLY) -> None:
        self._context = context
        self._protocols = protocols
        self.verify_mode = context.verify_mode
        self.check_hostname = context.check_hostname
        self.hostname_checks_common_name = context.hostname_checks_common_name

    def set_alpn_protocols(self, protocols: Sequence[str]) -> None:
        """Ignore urllib3's list."""

    def wrap_socket(self, sock: socket, server_hostname: str | None) -> socket:
        return handshake(sock, self._context, server_hostname, SSLSocket, self._protocols)

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        with offering(self._context, self._protocols):
            return self._context.wrap_bio(*args, **kwargs)


class _TunnelReply(HTTPResponse):
    """Reads no further than the proxy's own reply: an HTTP/2 server may speak first."""

    def __init__(self, sock: Any, method: str) -> None:
        super().__init__(sock, method=method)
        self.fp.close()
        self.fp = sock.makefile("rb", 0)


class _Dialer(HTTPConnection):
    """Starts from a socket that is connected already."""

    response_class = _TunnelReply
    plain: Any

    def _new_conn(self) -> Any:
        return self.plain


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
    dialer = _Dialer(proxy.host.strip("[]"), proxy.port)
    dialer.plain = sock
    login = {"Proxy-Authorization": proxy.credentials} if proxy.credentials else {}
    dialer.set_tunnel(origin.host, origin.port, login, proxy.scheme)
    dialer.connect()
