"""HTTP/1.1 replicas in this process, on 127.0.0.x and one port, which can be made sick."""

from contextlib import suppress

import gevent
from gevent import socket
from gevent.event import Event
from gevent.pool import Group

from tests.servers.process import ServerMissing, free_port

#: The faults that strike a new connection. A replica drops its old ones as one of them begins.
CONNECT_FAULTS = ("refuse", "tls-hang", "tls-reset")
FAULTS = (*CONNECT_FAULTS, "hang", "close", "503", "slow")


class Replica:
    """Answers each request with its own host, after ``delay()`` seconds."""

    def __init__(self, host, port, tls, delay):
        self.host, self.port, self.address = host, port, f"{host}:{port}"
        self.fault = None
        self.accepted = 0
        #: The request lines that it has read.
        self.requests = []
        self._tls, self.delay = tls, delay
        self._acceptor, self._handlers = Group(), Group()

    @property
    def open(self):
        return len(self._handlers)

    def sicken(self, fault):
        self.fault = fault
        if fault == "refuse":
            self._acceptor.kill()
        if fault in CONNECT_FAULTS:
            self._handlers.kill()

    def heal(self):
        self.fault = None
        if not self._acceptor:
            listener = socket.socket()
            try:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind((self.host, self.port))
            except OSError as error:
                listener.close()
                raise ServerMissing(f"cannot listen on {self.address}: {error}") from None
            listener.listen(1024)
            self._acceptor.spawn(self._accept, listener).rawlink(lambda _: listener.close())

    def _accept(self, listener):
        with listener:
            while True:
                sock, _ = listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.accepted += 1
                self._handlers.spawn(self._serve, sock).rawlink(lambda _, sock=sock: sock.close())

    def _serve(self, sock):
        if self.fault == "tls-hang":
            Event().wait()
        if self.fault == "tls-reset":
            return
        with suppress(OSError):
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_side=True)
            with sock, sock.makefile("rb") as lines:
                while (request := lines.readline()) and self._answer(request, lines, sock):
                    pass

    def _answer(self, request, lines, sock):
        while lines.readline().strip():
            pass
        self.requests.append(request.decode().strip())
        if self.fault == "hang":
            lines.read()  # until the client gives up
            return False
        if self.fault == "close":
            return False
        status = int(self.fault) if self.fault in ("500", "503") else 200
        if status == 200:
            gevent.sleep(self.delay() * (10 if self.fault == "slow" else 1))
        head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(self.host)}\r\n\r\n"
        sock.sendall((head + self.host).encode())
        return True


class Replicas(list):
    """A context manager. ``tls`` is a server's context. Requests must have no body."""

    def __init__(self, count, tls=None, delay=lambda: 0):
        self.port = free_port()
        hosts = (f"127.0.0.{11 + number}" for number in range(count))
        super().__init__(Replica(host, self.port, tls, delay) for host in hosts)

    def __enter__(self):
        for replica in self:
            replica.heal()
        return self

    def __exit__(self, *exc_info):
        for replica in self:
            replica.sicken("refuse")
