"""Reaching an HTTP origin: urllib3 does the tunnel and the TLS, on gevent's sockets."""

from __future__ import annotations

import ssl
from collections.abc import Sequence
from http.client import HTTPResponse
from typing import Any

import gevent.ssl
from gevent.socket import socket
from urllib3.connection import HTTPConnection, HTTPSConnection, ProxyConfig
from urllib3.util import parse_url

from greenpool.wire import tcp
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
        return handshake(
            sock, self._context, server_hostname, gevent.ssl.SSLSocket, self._protocols
        )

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

    def tunnel_to(self, origin: Origin, proxy: Origin) -> None:
        login = {"Proxy-Authorization": proxy.credentials} if proxy.credentials else {}
        self.set_tunnel(origin.host, origin.port, login, proxy.scheme)


class _TLSDialer(_Dialer, HTTPSConnection):
    pass


def dial(
    origin: Origin,
    tls: TLSSettings,
    proxy: Origin | None,
    proxy_tls: TLSSettings,
    read_timeout: float,
    protocols: Sequence[str] = HTTP1_ONLY,
) -> Any:
    """Return a socket to ``origin``, or for plain HTTP to its proxy. Yields, with no time limit."""
    peer = proxy or origin
    sock = tcp.connect(peer.host.strip("[]"), peer.port, socket)
    dialer = None
    try:
        tcp.detect_dead_peer(sock, read_timeout)
        if origin.scheme == peer.scheme == "http":
            return sock
        if origin.scheme == "http":
            context: Any = CooperativeContext(proxy_tls.context())
        else:
            context = CooperativeContext(tls.context(), protocols)
        dialer = _TLSDialer(peer.host.strip("[]"), peer.port, ssl_context=context)
        dialer.plain = sock
        if proxy is not None and origin.scheme == "https":
            outer: Any = (
                CooperativeContext(proxy_tls.context()) if proxy.scheme == "https" else None
            )
            dialer.proxy = parse_url(proxy.key)
            dialer.proxy_config = ProxyConfig(outer, False, None, None)
            dialer.tunnel_to(origin, proxy)
        dialer.connect()
        return dialer.sock
    except BaseException:
        sock.close()
        if dialer is not None:
            dialer.close()
        raise


def tunnel(sock: Any, origin: Origin, proxy: Origin) -> None:
    """Turn a socket to ``proxy`` into a clear-text tunnel to ``origin``. Yields."""
    dialer = _Dialer(proxy.host.strip("[]"), proxy.port)
    dialer.plain = sock
    dialer.tunnel_to(origin, proxy)
    dialer.connect()
