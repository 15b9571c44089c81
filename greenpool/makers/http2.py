"""HTTP/2 connections, each shared by many borrowers."""

import os
from functools import partial
from typing import TypedDict, Unpack

from greenpool.core.connection import Connection
from greenpool.hubs import post, weakly
from greenpool.makers.endpoints import EndpointsOption
from greenpool.makers.http1 import Urllib3Maker
from greenpool.makers.http_base import HTTPLoan, Proxy
from greenpool.wire import tcp
from greenpool.wire.dial import tunnel
from greenpool.wire.http2.exchange import Http2, RequestHeads
from greenpool.wire.http2.session import Session
from greenpool.wire.messages import Outcome
from greenpool.wire.origins import Origin, origin_of
from greenpool.wire.threads import is_current, shut_down
from greenpool.wire.tls import Cert, Verify

#: How many origins that have asked for HTTP/1.1 are remembered.
_MAX_FALLBACKS = 4096


class _Settings(TypedDict, total=False):
    verify: Verify
    cert: Cert | None
    proxy: Proxy
    endpoints: EndpointsOption
    unix_socket: str | os.PathLike[str] | None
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
        self.peer = connection.peer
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
        self.peer = tcp.peer_address(session.channel.sock)
        self.max_borrowers = session.capacity
        session.on_change = weakly(self._follow_session)

    def is_open(self) -> bool:
        return self._session.is_open()

    def lend(self) -> HTTPLoan:
        exchange = Http2(self._session, self._requests, self._read_timeout)
        return Http2Stream(self, exchange, self._origin, self._read_timeout)

    def outcome(self, raw: HTTPLoan, error: BaseException | None) -> Outcome:
        return raw.exchange.outcome()

    def reset(self, raw: HTTPLoan, error: BaseException | None) -> bool:
        """Whatever went wrong went wrong on one stream."""
        raw.exchange.abort()
        return True

    def ping(self) -> bool:
        return self._session.ping()

    def close(self) -> None:
        session = self._session
        if is_current(session.hub):
            session.close()
            return
        # Its watchers belong to another thread's loop, but the server must see the end now.
        shut_down(session.channel.sock)
        self._close_from_anywhere()

    def __del__(self) -> None:
        # The loop holds the session, so the collector alone would never close its socket.
        if not self._session.ended:
            self._close_from_anywhere()

    def _close_from_anywhere(self) -> None:
        session = self._session
        if not post(session.hub, session.close):
            session.close_without_hub()

    def _follow_session(self) -> None:
        self.max_borrowers = self._session.capacity
        self.changed()


class Http2Maker(Urllib3Maker):
    """Makes HTTP/2 connections, with ``Urllib3Maker``'s settings.

    For ``https://`` it offers HTTP/2 and accepts HTTP/1.1. For ``http://`` it assumes HTTP/2,
    unless ``prior_knowledge`` is false. An origin that asks for HTTP/1.1 gets that from then on.
    """

    multiplexed = True

    def __init__(self, *, prior_knowledge: bool = True, **settings: Unpack[_Settings]) -> None:
        super().__init__(**settings)
        self._prior_knowledge = prior_knowledge
        self._http1_origins: set[str] = set()

    def make_connection(self, uri: str) -> Connection[HTTPLoan]:
        origin = origin_of(uri)
        if origin.key in self._http1_origins or (
            origin.scheme == "http" and not self._prior_knowledge
        ):
            return super().make_connection(uri)
        proxy = self._proxy_for(origin)
        channel, agreed = self._dial(origin, proxy, ("h2", "http/1.1"))
        if origin.scheme == "https" and agreed != "h2":
            return self._over(channel, origin, proxy)
        try:
            if proxy is not None and origin.scheme == "http":
                tunnel(channel.sock, origin, proxy)
            fall_back = partial(_remember, self._http1_origins, origin.key)
            return Http2Connection(Session(channel, self._max_header_size, fall_back), origin)
        except BaseException as error:
            channel.close()
            if not (isinstance(error, ConnectionError) and origin.key in self._http1_origins):
                raise
        return super().make_connection(uri)


def _remember(origins: set[str], key: str) -> None:
    if len(origins) >= _MAX_FALLBACKS:
        origins.clear()  # each will ask again
    origins.add(key)
