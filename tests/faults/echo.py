"""An echo server in this process, for any of the protocols."""

import gevent
from gevent import socket
from gevent.event import Event
from gevent.pool import Pool
from gevent.server import StreamServer


class Echo:
    """Answers each word with itself. One that begins with ``held`` waits for ``release``.

    ``greeting()`` is called before each TLS handshake. ``tls`` is a server's gevent context.
    """

    def __init__(self, protocol, tls=None, host="127.0.0.1", port=0):
        self.host, self.port = host, port
        self.scheme = protocol.schemes[tls is not None]
        self.greeting = lambda: None
        self.release = Event()
        self.accepted = 0
        self.words = []
        #: The connections that are past their handshakes, and that the client has not closed.
        self.sockets = set()
        self._protocol = protocol
        self._tls = tls
        self.start()

    @property
    def uri(self):
        return f"{self.scheme}://{self.host}:{self.port}"

    def start(self):
        self._handlers = Pool()
        self._server = StreamServer(
            (self.host, self.port), self._serve, backlog=1024, spawn=self._handlers
        )
        self._server.start()
        self.port = self._server.server_port

    def stop(self):
        self._server.stop(timeout=0)
        self._handlers.kill()

    def hang_up(self):
        """Close every connection, and go on listening."""
        self._handlers.kill()

    def _serve(self, sock, address):
        self.accepted += 1
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            if self._tls is not None:
                self.greeting()
                sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
                sock.do_handshake()
            self.sockets.add(sock)
            self._protocol.serve(sock, self._answer)
        except OSError:
            pass
        finally:
            self.sockets.discard(sock)
            sock.close()

    def _answer(self, word):
        self.words.append(word)
        if word.startswith("held"):
            self.release.wait()
        return word


class Callers:
    """Greenlets that call in a loop for the length of a ``with`` block."""

    def __init__(self, protocol, pool, count, pause=0.005, tolerate=()):
        self.served = 0
        self.errors = 0
        self._running = True
        self._jobs = [
            gevent.spawn(self._loop, protocol, pool, pause, tolerate) for _ in range(count)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._running = False
        gevent.joinall(self._jobs, raise_error=True)

    def _loop(self, protocol, pool, pause, tolerate):
        while self._running:
            try:
                protocol.call(pool, f"call{id(gevent.getcurrent())}")
                self.served += 1
            except tolerate:
                self.errors += 1
            gevent.sleep(pause)
