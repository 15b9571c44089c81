"""A TCP relay that can be told to behave like a bad network."""

import math
import struct
import time
from collections.abc import Callable

import gevent
from gevent import socket
from gevent.event import Event
from gevent.pool import Group
from gevent.queue import Queue

from greenpool.hubs import for_timer

_CHUNK_SIZE = 64 * 1024
_CHUNKS_IN_FLIGHT = 64  # Per direction, so that a slow reader still holds up the sender.
_LINGER_NOT_AT_ALL = struct.pack("ii", 1, 0)  # Makes close() send RST.
_READABLE = 1


class FaultProxy:
    """Relays connections from ``host`` and ``port``, on loopback, to an upstream server.

    It listens from construction until ``close``, and runs on the hub of the thread that made it,
    so its clients must be cooperative or live elsewhere. Faults add up until ``heal``. A
    connection exists from the moment that the client's ``connect`` returns. Only ``reset`` and
    ``close`` yield.
    """

    host = "127.0.0.1"

    def __init__(self, upstream_host: str, upstream_port: int) -> None:
        self.port = 0
        self.accepted = 0
        """Connections accepted so far."""
        self._upstream = (upstream_host, upstream_port)
        self._links: set[_Link] = set()
        self._delay = 0.0
        self._silent = False
        self._refusing = False
        self._closed = False
        self._bind()
        self._listen()

    @property
    def open(self) -> int:
        """Connections held now, silent ones included."""
        return len(self._links)

    def delay(self, seconds: float) -> None:
        """Hold data for ``seconds`` in each direction, so a round trip takes twice that longer."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"the delay must be finite and not negative, not {seconds!r}")
        self._catch_up()
        self._delay = seconds

    def silence(self) -> None:
        """Swallow all data on current connections, and on those made before ``heal``, for good.

        Such a connection is forgotten once its client closes it or shuts down its sending side.
        """
        self._catch_up()
        self._silent = True
        for link in self._links:
            link.silence()

    def reset(self) -> None:
        """Send RST to both ends of every current connection. Yields until that is done."""
        self._catch_up()
        self._reset_links()

    def refuse(self) -> None:
        """Refuse new connections. Current ones go on working, and the port stays reserved."""
        self._catch_up()
        if not self._refusing:
            self._refusing = True
            self._release_port()
            self._bind()

    def heal(self) -> None:
        """End every fault. Connections that went silent stay silent."""
        self._catch_up()
        self._delay = 0.0
        self._silent = False
        if self._refusing:
            self._listen()
            self._refusing = False

    def close(self) -> None:
        """Free the port and reset every connection. Yields until that is done."""
        if not self._closed:
            self._closed = True
            self._release_port()
        self._reset_links()

    def __enter__(self) -> FaultProxy:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<FaultProxy {self.host}:{self.port} to {self._upstream}, {self.open} open>"

    def _bind(self) -> None:
        self._listener = socket.socket()
        self._listener.setblocking(False)
        # Reuse lets us bind beside our own connections; left on, it would let others bind too.
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind((self.host, self.port))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        self.port = self._listener.getsockname()[1]
        self._watcher = gevent.get_hub().loop.io(self._listener.fileno(), _READABLE)

    def _listen(self) -> None:
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.listen(socket.SOMAXCONN)
        self._watcher.start(self._catch_up)

    def _release_port(self) -> None:
        self._watcher.stop()
        self._watcher.close()
        self._listener.close()

    def _catch_up(self) -> None:
        """Accept what the kernel has queued, so that it meets the faults it connected under."""
        if self._closed:
            raise RuntimeError("the FaultProxy is closed")
        while not self._refusing:
            try:
                client, _ = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            self.accepted += 1
            link = _Link(client, self._upstream, lambda: self._delay, self._links.discard)
            self._links.add(link)
            if self._silent:
                link.silence()

    def _reset_links(self) -> None:
        gevent.joinall([link.reset() for link in self._links])


class _Link:
    """One client's connection, and the upstream connection made for it."""

    def __init__(
        self,
        client: socket.socket,
        upstream: tuple[str, int],
        delay: Callable[[], float],
        forget: Callable[[_Link], None],
    ) -> None:
        client.settimeout(None)
        self._client = client
        self._sockets = [client]
        self._delay = delay
        self._silent = False
        self._broken = False  # Whether to end with RST.
        self._directions = 2  # Those still carrying data.
        self._ended = Event()
        self._tasks = Group()
        self._tasks.spawn(self._connect, upstream)
        self._closer = gevent.spawn(self._close_once_ended, forget)

    def silence(self) -> None:
        if self._silent or self._ended.is_set():
            return
        # A task that is already due may run before its kill lands, so tasks check the flag too.
        self._silent = True
        self._tasks.kill(block=False)
        self._tasks.spawn(self._swallow)

    def reset(self) -> gevent.Greenlet:  # type: ignore[type-arg]  # generic only in stubs
        """Begin a reset, and return the greenlet that completes it."""
        self._broken = True
        self._ended.set()
        return self._closer

    def _close_once_ended(self, forget: Callable[[_Link], None]) -> None:
        try:
            self._ended.wait()
            self._tasks.kill()
        finally:
            for sock in self._sockets:
                if self._broken:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_NOT_AT_ALL)
                sock.close()
            forget(self)

    def _connect(self, address: tuple[str, int]) -> None:
        try:
            upstream = socket.create_connection(address, timeout=None)
        except OSError:
            if not self._silent:
                self.reset()
            return
        self._sockets.append(upstream)
        if self._silent:
            return
        for source, sink in (self._client, upstream), (upstream, self._client):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_flight: Queue[tuple[float, bytes | None]] = Queue(_CHUNKS_IN_FLIGHT)
            self._tasks.spawn(self._read, source, in_flight)
            self._tasks.spawn(self._write, sink, in_flight)

    def _read(self, source: socket.socket, in_flight: Queue[tuple[float, bytes | None]]) -> None:
        while True:
            data = _receive(source)
            in_flight.put((time.monotonic() + self._delay(), data))
            if not data:
                return

    def _write(self, sink: socket.socket, in_flight: Queue[tuple[float, bytes | None]]) -> None:
        while True:
            due, data = in_flight.get()
            while (wait := due - time.monotonic()) > 0:
                gevent.sleep(for_timer(wait))
            if self._silent:
                return
            if data is None:
                self.reset()
                return
            try:
                if not data:
                    sink.shutdown(socket.SHUT_WR)
                    break
                sink.sendall(data)
            except OSError:
                # The other direction first delivers what the sink said before it went.
                self._broken = True
                break
        self._directions -= 1
        if not self._directions:
            self._ended.set()

    def _swallow(self) -> None:
        while _receive(self._client):
            pass
        self._ended.set()


def _receive(sock: socket.socket) -> bytes | None:
    """The next chunk: empty at the end of the stream, and None if the connection broke."""
    try:
        return sock.recv(_CHUNK_SIZE)
    except OSError:
        return None
