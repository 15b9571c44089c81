"""Raw sockets: TCP, TLS and Unix."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit
lazy from ssl import SSLContext

from gevent.socket import MSG_PEEK, socket

from greenpool.balancing.endpoint import Outcome
from greenpool.core.connection import Connection
from greenpool.core.options import check_seconds
from greenpool.core.redact import redact
from greenpool.makers.endpoints import Endpoints, EndpointsOption
from greenpool.wire import tcp
from greenpool.wire.threads import hang_up, move_here
from greenpool.wire.tracking import TrackedSocket


class SocketConnection(Connection[socket]):
    """A socket, which is lent again only after a finished exchange."""

    raw: TrackedSocket
    movable = True

    def __init__(self, sock: TrackedSocket, read_timeout: float, expect_reply: bool) -> None:
        self.raw = sock
        self.local_address = tcp.local_address(sock)
        self.peer = tcp.peer_address(sock)
        self._activity = sock.activity
        self._read_timeout = read_timeout
        self._expect_reply = expect_reply
        self._readable = tcp.readable_probe(sock.fileno())
        # A greeting that ends with a send is the maker's own affair.
        self._activity.unanswered = False
        self._activity.user_timeout = read_timeout
        self._put_settings_back()

    def is_open(self) -> bool:
        """Anything to read on an idle socket is an end, an error or somebody else's reply."""
        return not self._readable()

    def move(self) -> None:
        move_here(self.raw)

    def outcome(self, raw: socket, error: BaseException | None) -> Outcome:
        activity = self._activity
        if not (activity.unfinished or (activity.unanswered and self._expect_reply)):
            return "answered"
        return "failed" if isinstance(error, OSError) or self._has_ended() else "abandoned"

    def reset(self, raw: socket, error: BaseException | None) -> bool:
        activity = self._activity
        if error is not None or activity.unfinished or self.raw.closed:
            return False
        if activity.altered and not self._put_settings_back():
            return False
        return not (activity.unanswered and self._expect_reply)

    def fileno(self) -> int:
        return self.raw.fileno()

    def close(self) -> None:
        hang_up(self.raw)

    def _has_ended(self) -> bool:
        """Say whether the peer has hung up. This looks beneath TLS, and takes nothing."""
        try:
            return bool(self._readable()) and not socket.recv(self.raw, 1, MSG_PEEK)
        except OSError:
            return not self.raw.closed

    def _put_settings_back(self) -> bool:
        self.raw.settimeout(self._read_timeout)
        self._activity.altered = False
        return self.raw.put_options_back()


class TLSSocketConnection(SocketConnection):
    """The same under TLS, where something to read may be only a session ticket."""

    _clean = True

    def is_open(self) -> bool:
        if not self._clean or self.raw.pending():
            return False
        if not self._readable():
            return True
        from greenpool.wire.tls import holds_no_data

        self._clean = holds_no_data(self.raw)  # remembered, since asking uses up the evidence
        return self._clean


class SocketMaker:
    """Makes gevent sockets for ``tcp://host:port``, ``tls://host:port`` and ``unix:///path``.

    ``on_connect(sock)`` runs a greeting or login, within the pool's ``connect_timeout``.
    ``expect_reply=False`` is for protocols in which a send gets no answer. ``endpoints`` says
    where to connect, in place of the host's own addresses.
    """

    def __init__(
        self,
        *,
        ssl_context: SSLContext | None = None,
        read_timeout: float = 60,
        on_connect: Callable[[socket], object] | None = None,
        expect_reply: bool = True,
        endpoints: EndpointsOption = None,
    ) -> None:
        if ssl_context is not None:
            from greenpool.wire.tls import ANY_CONTEXT

            if not isinstance(ssl_context, ANY_CONTEXT):
                raise TypeError(f"ssl_context must be an SSLContext, not {ssl_context!r}")
        if on_connect is not None and not callable(on_connect):
            raise TypeError(f"on_connect must be callable, not {on_connect!r}")
        self._ssl_context = ssl_context
        self._read_timeout = check_seconds("read_timeout", read_timeout)
        self._on_connect = on_connect
        self._endpoints = Endpoints(endpoints)
        self._expect_reply = expect_reply

    def origin(self, uri: str) -> str:
        """Check ``uri``, and return it in its one spelling."""
        scheme, host, port = _parse(uri)
        if scheme != "tls" and self._ssl_context is not None:
            raise ValueError(f"ssl_context was given, but {uri!r} is not a tls:// URI")
        if scheme == "unix":
            return f"unix://{quote(host)}"
        return f"{scheme}://{tcp.join_address(host, port)}"

    def make_connection(self, uri: str) -> SocketConnection:
        """Connect, start TLS and run ``on_connect``. Yields."""
        scheme, host, port = _parse(uri)
        kind = SocketConnection
        if scheme == "unix":
            sock = tcp.connect_unix(host, TrackedSocket)
        else:
            sock = self._endpoints.connect(self.origin(uri), host, port, TrackedSocket)
        try:
            tcp.detect_dead_peer(sock, self._read_timeout)
            sock.settimeout(self._read_timeout)
            if scheme == "tls":
                from greenpool.wire import tls

                context = self._ssl_context or tls.TLSSettings().context()
                sock = tls.handshake(sock, context, host.rstrip("."), tls.TrackedSSLSocket)
                kind = TLSSocketConnection
            if self._on_connect is not None:
                self._on_connect(sock)
                sock.activity.unfinished = 0  # it may have waited in vain for an optional banner
            return kind(sock, self._read_timeout, self._expect_reply)
        except BaseException:
            hang_up(sock)
            raise


class _Address(NamedTuple):
    scheme: str
    host: str  # or a Unix socket's path
    port: int


@lru_cache(maxsize=1024)
def _parse(uri: str) -> _Address:
    shown = repr(redact(uri))
    try:
        parts = urlsplit(uri.strip())
        port = parts.port if parts.scheme != "unix" else 0
    except ValueError:
        raise ValueError(f"{shown} has a malformed host or port") from None
    if parts.scheme not in ("tcp", "tls", "unix"):
        raise ValueError(f"{shown} must begin with tcp://, tls:// or unix://")
    if "@" in parts.netloc:
        raise ValueError(
            f"{shown} had credentials, which a socket cannot use: log in with on_connect"
        )
    if parts.query or parts.fragment:
        raise ValueError(f"{shown} has a query or fragment, which a socket cannot use")
    if parts.scheme == "unix":
        if not (path := unquote(parts.netloc + parts.path)):
            raise ValueError(f"{shown} has no path")
        return _Address("unix", path, 0)
    if not parts.hostname or not port:
        raise ValueError(f"{shown} has no {'port' if parts.hostname else 'host'}")
    if parts.path.strip("/"):
        raise ValueError(f"{shown} has a path, which a socket cannot use")
    return _Address(parts.scheme, parts.hostname, port)
