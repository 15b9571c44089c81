"""Random replies, sent down every HTTP/1.1 path, to callers who each have a tag.

Nobody may see another's bytes, no reply that was cut may pass for whole, and no request may go
down a connection that has stopped speaking HTTP. Every path gets the same replies.
"""

import http.client
import random
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import gevent
import pytest
import requests
import urllib3
from botocore.awsrequest import AWSHTTPConnectionPool, AWSHTTPSConnectionPool

import greenpool
from greenpool.http import Client, RequestError
from greenpool.makers import Urllib3Maker
from tests.recorder import OK, Recorder
from tests.support import ScriptedServer

CALLERS, CALLS = 4, 40
UPLOAD = [b"u" * 500] * 3
FAILURES = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError, RequestError)


@dataclass
class Script:
    """What the server does for one call, and what the caller does with the response."""

    tag: str
    status: int
    body: bytes
    pieces: list
    #: The server answers before it has read the request's body.
    early: bool
    hangs_up: bool
    #: ``"whole"``, ``"cut"``, or ``"either"`` if the cut took nothing that a client needs.
    verdict: str
    abandoned: bool


def write_script(tag):
    rng = random.Random(tag)
    body = (tag.encode() + b";") * rng.choice([0, 1, 7, 900, 9000])
    interim = [b"100 Continue", b"102 Processing", b"103 Early Hints\r\nLink: </a>"]
    start = b"".join(b"HTTP/1.1 %b\r\n\r\n" % rng.choice(interim) for _ in range(rng.randrange(3)))
    kind = rng.choice(["counted"] * 3 + ["chunked"] * 3 + ["sloppy", "close", "empty", "upgrade"])
    status = {"empty": 204, "upgrade": 101}.get(kind) or rng.choice([200, 200, 401, 500])
    framing, rest, optional = b"Content-Length: %d\r\n" % len(body), body, 0
    if kind == "chunked":
        parts = [body[at : at + 5000] for at in range(0, len(body), 5000)]
        ending = rng.choice([b"\r\n", b"X-Trailer: 1\r\n\r\n"])
        rest = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*parts, b""])[:-2] + ending
        framing, optional = b"Transfer-Encoding: chunked\r\n", len(ending)
    elif kind == "close":
        framing = b""
    elif kind in ("empty", "upgrade"):
        body = rest = b""
        framing = b"Connection: Upgrade\r\nUpgrade: other\r\n" * (kind == "upgrade")
    head = b"HTTP/1.1 %d X\r\nX-Tag: %b\r\n%b\r\n" % (status, tag.encode(), framing)
    data = start + (head.replace(b"\r\n", b"\n") if kind == "sloppy" else head) + rest
    verdict, surplus = "whole", b""
    if rng.random() < 0.3:
        # Nothing marks a cut in a body that ends with the connection.
        head_end = len(data) - len(rest)
        size = head_end if kind == "close" or rng.random() < 0.4 else len(data)
        at = rng.choice([rng.randrange(size), size - rng.randrange(1, 6)])
        data, verdict = data[:at], "either" if at >= len(data) - optional else "cut"
    elif kind in ("counted", "chunked", "empty") and rng.random() < 0.15:
        surplus = b"HTTP/1.1 200 OK\r\nX-Tag: nobody\r\nContent-Length: 0\r\n\r\n"
    splits = sorted(rng.randrange(len(data) or 1) for _ in range(rng.randrange(3)))
    pieces = [data[a:b] for a, b in pairwise([0, *splits, len(data)])]
    pieces[-1] += surplus  # any later, and no client could tell it from the next reply
    hangs_up = verdict != "whole" or kind == "close"
    return Script(
        tag, status, body, pieces, rng.random() < 0.3, hangs_up, verdict, rng.random() < 0.15
    )


class Server(ScriptedServer):
    def __init__(self, tls):
        super().__init__(self._converse, tls)
        self.sent_after_an_upgrade = []

    def _converse(self, sock):
        with sock.makefile("rb") as file:
            while line := file.readline():
                script = write_script(line.split()[1].decode().strip("/"))
                fields = http.client.parse_headers(file)
                if not script.early:
                    sock.sendall(b"HTTP/1.1 100 Continue\r\n\r\n" * ("Expect" in fields))
                    self._read_body(file, fields)
                for piece in filter(None, script.pieces):
                    gevent.idle()
                    sock.sendall(piece)
                if script.hangs_up and script.early and "Expect" in fields:
                    # The body may never come, and closing with some of it unread is a reset.
                    socket.socket.shutdown(sock, socket.SHUT_WR)
                    while socket.socket.recv(sock, 65536):
                        pass
                    return
                if script.early:
                    self._read_body(file, fields)
                if script.hangs_up:
                    return
                if script.status == 101:
                    self.sent_after_an_upgrade += filter(None, [file.read1()])
                    return

    def _read_body(self, file, fields):
        if "Transfer-Encoding" not in fields:
            file.read(int(fields.get("Content-Length", 0)))
            return
        while (size := int(file.readline() or b"0", 16)) + len(file.read(size + 2)) > 2:
            pass


def slowly(pieces):
    for piece in pieces:
        yield piece
        gevent.idle()


def through_pool(make=urllib3.connection_from_url, body=lambda: None, headers=None):
    def path(url, tls, cleanup):
        cleanup.enter_context(greenpool.patch_urllib3())
        pool = make(url, maxsize=2, block=True, retries=False, timeout=20, **tls)

        def call(script):
            raw = pool.urlopen("POST", f"/{script.tag}", body(), headers, preload_content=False)
            try:
                return raw.status, raw.headers, None if script.abandoned else raw.read()
            finally:
                raw.release_conn()

        return call

    return path


def botocores_pool(url, **options):
    address = urllib3.util.parse_url(url)
    kind = AWSHTTPSConnectionPool if address.scheme == "https" else AWSHTTPConnectionPool
    return kind(address.host, address.port, **options)


def like_requests(send):
    def call(script):
        with send(script) as response:
            body = None if script.abandoned else response.content
            return response.status_code, response.headers, body

    return call


def through_bare_calls(url, tls, cleanup):
    cleanup.enter_context(greenpool.patch_urllib3())
    options = {"verify": tls.get("ca_certs", True), "timeout": 20}
    return like_requests(lambda s: requests.get(f"{url}/{s.tag}", stream=s.abandoned, **options))


def through_client(url, tls, cleanup):
    client = cleanup.enter_context(Client(url, verify=tls.get("ca_certs", True), max_size=2))
    return like_requests(lambda s: client.post(f"/{s.tag}", slowly(UPLOAD), stream=s.abandoned))


def through_maker(url, tls, cleanup):
    pool = greenpool.URIPool(url, Urllib3Maker(verify=tls.get("ca_certs", True)), max_size=2)
    cleanup.enter_context(pool)

    def call(script):
        with pool.connection() as connection:
            connection.request("POST", f"/{script.tag}", slowly(UPLOAD), preload_content=False)
            raw = connection.getresponse()
            return raw.status, raw.headers, None if script.abandoned else raw.read()

    return call


PATHS = {
    "patch": through_pool(body=lambda: b"".join(UPLOAD)),
    "patch, iterator": through_pool(body=lambda: slowly(UPLOAD)),
    "patch, Upgrade": through_pool(headers={"Upgrade": "other"}),
    "patch, hooked": through_pool(body=lambda: slowly(UPLOAD)),
    "botocore": through_pool(botocores_pool),
    "botocore, Expect": through_pool(
        botocores_pool, lambda: UPLOAD[0], {"Expect": b"100-continue"}
    ),
    "bare calls": through_bare_calls,
    "bare calls, hooked": through_bare_calls,
    "Client": through_client,
    "maker": through_maker,
}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("path", PATHS)
def test_each_caller_gets_its_own_whole_reply_or_an_error(path, scheme, certs, request):
    def work(caller):
        for number in range(CALLS):
            script = write_script(f"{scheme}-{caller}-{number}")
            try:
                status, headers, body = call(script)
            except FAILURES as error:
                assert script.verdict != "whole", f"{script.tag}: {error!r}"
                continue
            assert (status, headers.get("X-Tag")) == (script.status, script.tag)
            if body is not None:
                assert script.verdict != "cut" and body == script.body, script.tag

    if "hooked" in path:
        request.getfixturevalue("hooked")
    secure = scheme == "https"
    with Server(certs.server_context() if secure else None) as server, ExitStack() as cleanup:
        tls = {"ca_certs": certs.ca} if secure else {}
        call = PATHS[path](f"{scheme}://{server.host}:{server.port}", tls, cleanup)
        callers = [gevent.spawn(work, caller) for caller in range(CALLERS)]
        cleanup.callback(gevent.killall, callers)
        gevent.joinall(callers, raise_error=True)
    assert server.sent_after_an_upgrade == []
    assert server.accepted < 0.8 * CALLERS * CALLS, "hardly any connection was used again"


def test_a_flood_of_sloppy_interim_replies_is_skipped(patch, either_path):
    flood = (b"HTTP/1.1 103 Early Hints\n" + b"a:\n" * 200 + b"\n") * 200
    with Recorder(flood + OK) as server:
        assert requests.get(server.url, timeout=20).text == "ok"
