"""What the soak command runs on: a named mock, a real server, or the user's own maker."""

import random
import re
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from greenpool import makers
from greenpool.core.connection import ConnectionMaker
from greenpool.core.redact import redact
from greenpool.testing.mocks import MockConnection, MockMaker

MOCKS = {
    "keepalive": "never fails",
    "closing": "has a 5% chance of being found closed at each check",
    "late": "finishes one connect in three after the connect timeout",
    "flaky": "refuses one connect in three",
}

#: In a request, this stands for a word that no other request has, and that the reply must hold.
PLACEHOLDER = "{id}"
_ID = re.compile(rb"soak\d{12}")
_LONGEST_REPLY = 1 << 20
_serials = count()


class _ForgetfulMaker(MockMaker):
    """Keeps no list of its connections, which would grow for as long as the soak ran."""

    def make_connection(self, uri: str) -> MockConnection:
        self.connections.clear()
        return super().make_connection(uri)


def mock_maker(name: str, connect_timeout: float, multiplexed: bool, seed: int) -> MockMaker:
    maker = _ForgetfulMaker(multiplexed=multiplexed, seed=seed)
    if name == "closing":
        maker.close_rate = 0.05
    elif name == "late":
        maker.connect_time = partial(random.Random(seed).choice, (0, 0, connect_timeout * 1.2))
    elif name == "flaky":
        maker.fail_rate = 1 / 3
    return maker


def real_target(
    uri: str, ca: str | None, send: str | None, multiplexed: bool
) -> tuple[ConnectionMaker[Any], Callable[[Any], None] | None]:
    """Return the maker for ``uri``, and the function that uses each loan."""
    parts = urlsplit(uri)
    if ca is not None and parts.scheme not in ("tls", "https"):
        raise ValueError("--ca needs a tls:// or https:// URI")
    if parts.scheme in ("http", "https"):
        if send is not None:
            raise ValueError(f"--send is for sockets: put {PLACEHOLDER} in the URL instead")
        kind = makers.Http2Maker if multiplexed else makers.Urllib3Maker
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return kind(verify=ca or True), partial(get, path)
    if parts.scheme not in ("tcp", "tls", "unix"):
        raise ValueError(
            f"{redact(uri)!r} is neither a mock ({', '.join(MOCKS)})"
            " nor a tcp://, tls://, unix://, http:// or https:// URI"
        )
    context = None
    if ca is not None:
        from greenpool.wire.tls import TLSSettings

        context = TLSSettings(ca).context()
    maker = makers.SocketMaker(ssl_context=context)
    if send is None:
        return maker, None
    return maker, partial(exchange, send.replace(r"\r", "\r").replace(r"\n", "\n"))


def _new_id() -> str:
    return f"soak{next(_serials):012}"


def _check(word: str, reply: bytes) -> None:
    if set(_ID.findall(reply)) != {word.encode()}:
        raise AssertionError(f"expected {word} in {reply[:80]!r}")


def get(path: str, connection: Any) -> None:
    """Make one HTTP request, and check its reply. Yields."""
    word = _new_id()
    connection.request("GET", path.replace(PLACEHOLDER, word))
    response = connection.getresponse()
    body = response.read() or response.data
    if response.status >= 400:
        raise OSError(f"the server answered with status {response.status}")
    if PLACEHOLDER in path:
        _check(word, body)


def exchange(request: str, sock: Any) -> None:
    """Send one request on a socket, and check its reply. Yields."""
    word = _new_id()
    checked = PLACEHOLDER in request
    sock.sendall(request.replace(PLACEHOLDER, word).encode())
    reply = b""
    while not reply or (checked and not _ID.search(reply) and len(reply) < _LONGEST_REPLY):
        if not (data := sock.recv(65536)):
            raise ConnectionError("the server closed the connection")
        reply += data
    if checked:
        _check(word, reply)
