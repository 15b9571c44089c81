"""HTTP/2 connections, each shared by many borrowers."""

from __future__ import annotations

import _socket
from contextlib import suppress
from typing import TYPE_CHECKING, TypedDict

from gevent import get_hub

from greenpool.core.connection import Connection
from greenpool.core.hubs import has_ended, post, weakly
from greenpool.makers.http1 import Urllib3Maker
from greenpool.makers.http_base import HTTPLoan, Proxy
from greenpool.wire import tcp
from greenpool.wire.dial import tunnel
from greenpool.wire.http2.exchange import Http2, RequestHeads
from greenpool.wire.http2.session import Session
from greenpool.wire.origins import Origin, origin_of
from greenpool.wire.tls import Cert, Verify

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Settings(TypedDict, total=False):
    verify: Verify
    cert: Cert | None
    proxy: Proxy
    read_timeout: float
    max_header_size: int | float


class Http2Stream(HTTPLoan):
    """One loan: ``request()`` and ``getresponse()`` on a stream of its own."""

    def __init__(
        self, connection: Http2Connection, exchange: Http2, origin: Origin, timeout: float
    ) -> None:
        self._connection = connection  # if the pool abandons it, it lasts as long as its loans
        self.exchange = exchange
        self.timeout = timeout
        self._host_field = origin.host_field

    def close(self) -> None:
        """Reset the stream. The connection, and everybody else's streams, go on."""
        self.exchange.abort()


class Http2Connection(Connection[HTTPLoan]):
    multiplexed = True
    reports_death = True

    def __init__(self, session: Session, origin: Origin) -> None:
        self._session = session
        self._origin = origin
        self._requests = RequestHeads(origin.scheme)
        self._read_timeout = session.channel.timeout
        self.local_address = tcp.local_address(session.channel.sock)
        self.max_borrowers = session.capacity
        session.on_change = weakly(self._follow_session)

    def is_open(self) -> bool:
        return self._session.is_open()

    def lend(self) -> HTTPLoan:
        exchange = Http2(self._session, self._requests, self._read_timeout)
        return Http2Stream(self, exchange, self._origin, self._read_timeout)

    def reset(self, raw: HTTPLoan, error: BaseException | None) -> bool:
        """Whatever went wrong went wrong on one stream."""
        raw.exchange.abort()
        return True

    def ping(self) -> bool:
        return self._session.ping()

    def close(self) -> None:
        session = self._session
        if session.hub is get_hub():
            session.close()
            return
        # Its watchers belong to another thread's loop, but the server must see the end now.
        with suppress(OSError):
            session.channel.sock.shutdown(_socket.SHUT_RDWR)
        self._close_from_anywhere()

    def __del__(self) -> None:
        # The loop holds the session, so the collector alone would never close its socket.
        if not self._session.ended:
            self._close_from_anywhere()

    def _close_from_anywhere(self) -> None:
        session = self._session
        if has_ended(session.hub):
            session.bury()
        else:
            post(session.hub, session.close)

    def _follow_session(self) -> None:
        self.max_borrowers = self._session.capacity
        self.changed()


class Http2Maker(Urllib3Maker):
    """Makes HTTP/2 connections, with ``Urllib3Maker``'s settings.

    For ``https://`` it offers HTTP/2 and accepts HTTP/1.1. For ``http://`` it assumes HTTP/2,
    unless ``prior_knowledge`` is false.
    """

    multiplexed = True

    def __init__(self, *, prior_knowledge: bool = True, **settings: Unpack[_Settings]) -> None:
        super().__init__(**settings)
        self._prior_knowledge = prior_knowledge

    def make_connection(self, uri: str) -> Connection[HTTPLoan]:
        origin = origin_of(uri)
        if origin.scheme == "http" and not self._prior_knowledge:
            return super().make_connection(uri)
        proxy = self._proxy_for(origin)
        channel, agreed = self._dial(origin, proxy, ("h2", "http/1.1"))
        if origin.scheme == "https" and agreed != "h2":
            return self._over(channel, origin, proxy)
        try:
            if proxy is not None and origin.scheme == "http":
                tunnel(channel.sock, origin, proxy)
            return Http2Connection(Session(channel, self._max_header_size), origin)
        except BaseException:
            channel.close()
            raise
