"""An HTTP server that records what it is sent, byte for byte, and answers as it is told."""

import re

from tests.support import ScriptedServer

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
#: In a script: end the connection here.
HANG_UP = object()


def reply(body, *fields, status=b"200 OK"):
    head = [b"HTTP/1.1 " + status, *fields, b"Content-Length: %d" % len(body)]
    return b"\r\n".join([*head, b"", body])


def echo(request):
    return reply(request.split()[1])


class Recorder(ScriptedServer):
    """``answer(request)`` gives bytes, or steps: bytes to send, a call to wait on, or ``HANG_UP``.

    ``requests`` holds each request with its connection's number, from 1.
    """

    def __init__(self, answer=lambda request: OK, tls=None):
        super().__init__(self._converse, tls)
        self.requests = []
        self.most_open = 0
        self._answer = answer if callable(answer) else lambda request: answer
        self._numbered = 0

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://{self.host}:{self.port}"

    @property
    def connections(self):
        return [number for number, _ in self.requests]

    def _take(self, connection, request):
        self.requests.append((connection, request))
        return self._answer(request)

    def _converse(self, sock):
        self._numbered = number = self._numbered + 1
        self.most_open = max(self.most_open, self.open)
        with sock.makefile("rb") as stream:
            while request := _read_request(stream):
                steps = self._take(number, request)
                for step in [steps] if isinstance(steps, bytes) else steps:
                    if step is HANG_UP:
                        return
                    step() if callable(step) else sock.sendall(step)


def _read_request(stream):
    request = b""
    while not request.endswith(b"\r\n\r\n"):
        if not (line := stream.readline()):
            return b""
        request += line
    if length := re.search(rb"\ncontent-length: (\d+)", request.lower()):
        return request + stream.read(int(length[1]))
    if b"\ntransfer-encoding: chunked" in request.lower():
        while size := int((line := stream.readline()) or b"0", 16):
            request += line + stream.read(size + 2)
        request += line + stream.readline()
    return request
