"""A scripted HTTP/1.1 server, and the replies that tests have it send."""

from http.client import responses

import gevent
from httptools import HttpRequestParser
from urllib3 import HTTPHeaderDict

from tests.recorder import HANG_UP, Recorder

#: A timeout that a test means to run out. Nothing has to succeed within it.
SHORT = 0.15


def reply(body=b"", status=200, headers=()):
    """A whole reply. ``headers`` is a mapping or a list of pairs."""
    return head(status, [*HTTPHeaderDict(headers).items(), ("Content-Length", len(body))]) + body


def head(status=200, headers=()):
    pairs = headers.items() if hasattr(headers, "items") else headers
    fields = "".join(f"{name}: {value}\r\n" for name, value in pairs)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\n{fields}\r\n".encode("latin-1")


def redirect(location, status=302, headers=()):
    return reply(b"moved", status, {"Location": location, **dict(headers)})


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


CHUNKED = head(200, {"Transfer-Encoding": "chunked"})
LAST_CHUNK = b"0\r\n\r\n"


def stall(_request=None):
    gevent.sleep(3600)


def drip(data):
    """Steps that send ``data`` so slowly that only a limit on the whole can end the wait."""
    for byte in data:
        yield bytes([byte])
        gevent.sleep(0.01)


class Received:
    """One request, and the number of the connection that it came on."""

    def __init__(self, connection):
        self.connection = connection
        self.target = ""
        self.headers = HTTPHeaderDict()
        self.complete = False
        self._pieces = []
        self.on_body = self._pieces.append

    @property
    def body(self):
        return b"".join(self._pieces)

    def on_url(self, url):
        self.target += url.decode("latin-1")

    def on_header(self, name, value):
        self.headers.add(name.decode(), value.decode("latin-1"))

    def on_message_complete(self):
        self.complete = True


class Script(Recorder):
    """Parses requests, and gives the queued answers in turn, and then ``b"ok"``.

    An answer is bytes to send, ``HANG_UP``, a function of the request that returns an answer, or
    an iterable of answers.
    """

    #: If set, a request whose ``Case`` header differs is a straggler from an earlier test.
    case = None

    def __init__(self, *answers, tls=None):
        super().__init__(tls=tls)
        self.answer(*answers)

    @property
    def last(self):
        return self.requests[-1]

    def answer(self, *answers):
        self._answers = list(answers)
        self.requests = []

    def _take(self, connection, data):
        request = Received(connection)
        parser = HttpRequestParser(request)
        parser.feed_data(data)
        if not request.complete or request.headers.get("case") != self.case:
            return [HANG_UP]
        request.method = parser.get_method().decode()
        self.requests.append(request)
        return _steps(self._answers.pop(0) if self._answers else reply(b"ok"), request)


def _steps(answer, request):
    if isinstance(answer, bytes) or answer is HANG_UP:
        yield answer
    elif callable(answer):
        yield from _steps(answer(request), request)
    elif answer is not None and not isinstance(answer, bool):  # as from ``Event.wait``
        for step in answer:
            yield from _steps(step, request)
