"""A server that takes as long as each request's path says, and answers with that path."""

import time

import gevent
from gevent import socket
from gevent.lock import Semaphore
from gevent.server import StreamServer
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

#: Calls that every contender may have in progress: connections, or streams on HTTP/2.
SLOTS = 10


class Server:
    """It has no limit of its own, so the pool is the bottleneck."""

    def __init__(self, http2, tls=None, handshake_time=0.0):
        self.accepted = 0
        self.paused_until = 0.0
        self._converse = self._http2 if http2 else self._http1
        self._tls, self._handshake_time = tls, handshake_time
        self._listener = StreamServer(("127.0.0.1", 0), self._serve, backlog=1024)
        self._listener.start()
        self.address = self._listener.address

    def _serve(self, sock, _):
        self.accepted += 1
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            if self._tls:
                gevent.sleep(self._handshake_time)
                sock = self._tls.wrap_socket(sock, server_side=True)
            self._converse(sock)
        except OSError:  # callers who give up close their connections
            pass
        finally:
            sock.close()

    def _work(self, path):
        gevent.sleep(float(path[1:]))
        gevent.sleep(max(self.paused_until - time.monotonic(), 0))

    def _http1(self, sock):
        while request := sock.recv(4096):
            path = request.split()[1]
            self._work(path)
            sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(path), path))

    def _http2(self, sock):
        machine, writing = H2Connection(H2Configuration(client_side=False)), Semaphore()
        machine.local_settings = Settings(False, {SettingCodes.MAX_CONCURRENT_STREAMS: SLOTS})
        machine.initiate_connection()

        def flush():
            with writing:
                sock.sendall(machine.data_to_send())

        def answer(stream, path):
            self._work(path)
            try:
                if stream in machine.streams:
                    machine.send_headers(stream, [(":status", "200")])
                    machine.send_data(stream, path, end_stream=True)
                    flush()
            except ProtocolError, OSError:  # the caller gave up
                pass

        flush()
        while data := sock.recv(65536):
            for event in machine.receive_data(data):
                if isinstance(event, RequestReceived):
                    gevent.spawn(answer, event.stream_id, dict(event.headers)[b":path"])
            flush()
