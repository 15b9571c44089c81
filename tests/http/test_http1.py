"""HTTP/1.1 servers that hang up, answer early, or say too much."""

import gzip
import io
import itertools
import struct
import tracemalloc

import gevent
import pytest
import urllib3
from gevent import socket
from gevent.event import Event

from greenpool.http import LimitExceeded, RequestTimeout, TransferError
from tests.http.support import CHUNKED, HANG_UP, LAST_CHUNK, SHORT, chunk, head, reply, stall
from tests.servers.content import file_content
from tests.support import ScriptedServer, eventually

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = b"Content-Length: 5\r\n\r\nhello"
HELLO_IN_CHUNKS = chunk(b"he") + chunk(b"llo") + LAST_CHUNK


@pytest.fixture(params=["plain", "tls"])
def tls(request, certs):
    return certs.server_context() if request.param == "tls" else None


@pytest.fixture
def raw(cleanup, new_client, tls):
    """Makes a client for a server that runs ``handler(sock)`` on each connection."""

    def raw(handler):
        server = cleanup.enter_context(ScriptedServer(handler, tls))
        return new_client(f"{'https' if tls else 'http'}://127.0.0.1:{server.port}")

    return raw


@pytest.mark.parametrize(
    ("method", "body"), [("GET", None), ("DELETE", None), ("PUT", bytes), ("PUT", io.BytesIO)]
)
def test_an_idempotent_call_is_resent_once_on_a_new_connection(
    new_client, serve, tls, method, body
):
    server = serve(reply(), HANG_UP, tls=tls)
    client = new_client(server.url, min_idle=2)
    client.pool.warm(server.url)
    client.get("/")
    assert client.request(method, "/", data=body and body(b"x")).text == "ok"
    _, lost, resent = server.requests
    assert resent.connection > 2
    assert resent.body == lost.body == (b"x" if body else b"")


def test_a_reset_does_not_pass_for_the_end_of_a_body(raw):
    def answer_half(sock):
        sock.recv(4096)
        sock.sendall(OK + b"\r\nhalf")
        heard.wait()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    heard = Event()
    response = raw(answer_half).get("/", stream=True)
    heard.set()
    with pytest.raises(TransferError):
        list(response)


def test_a_reset_counts_as_a_hang_up(raw):
    def answer_once(sock):
        sock.recv(4096)
        sock.sendall(reply(b"ok"))
        sock.recv(4096)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    client = raw(answer_once)
    assert [client.get("/").text for _ in range(2)] == ["ok", "ok"]
    assert client.pool.stats().created == 2


@pytest.mark.parametrize(
    ("method", "body", "answer"),
    [
        ("POST", None, HANG_UP),
        ("PATCH", None, HANG_UP),
        ("PUT", iter, HANG_UP),
        ("GET", None, [b"HTTP/1.1 2", HANG_UP]),
        ("GET", None, [head(100), HANG_UP]),
    ],
)
def test_nothing_else_is_ever_sent_twice(direct, server, method, body, answer):
    server.answer(reply(), answer)
    direct.get("/")
    with pytest.raises(TransferError) as caught:
        direct.request(method, "/", data=body and body([b"x"]))
    assert (caught.value.phase, caught.value.sent, len(server.requests)) == ("headers", True, 2)


@pytest.mark.parametrize("warm", [0, 1])
def test_a_hang_up_on_a_new_connection_is_final(direct, server, warm):
    server.answer(*[reply()] * warm, HANG_UP, HANG_UP)
    for _ in range(warm):
        direct.get("/")
    with pytest.raises(TransferError, match="without replying"):
        direct.get("/")
    assert server.accepted == 1 + warm


def test_a_post_skips_a_connection_that_was_closed_while_idle(new_client, serve, tls):
    server = serve([reply(), HANG_UP], tls=tls)
    client = new_client(server.url)
    client.get("/")
    eventually(lambda: not server.open)
    assert client.post("/").text == "ok"


@pytest.mark.parametrize(
    ("method", "answer", "status", "body", "reused"),
    [
        ("HEAD", head(200, {"Content-Length": 5}), 200, b"", True),
        ("HEAD", CHUNKED, 200, b"", True),
        ("HEAD", OK + HELLO, 200, b"", False),
        ("GET", head(100) + head(103, {"Link": "</a>"}) + OK + HELLO, 200, b"hello", True),
        ("GET", head(199) + OK + HELLO, 200, b"hello", True),
        ("GET", head(101, {"Connection": "upgrade", "Upgrade": "x"}), 101, b"", False),
        ("GET", OK + b"Connection: Upgrade\r\nUpgrade: h2\r\n" + HELLO, 200, b"hello", True),
        ("GET", head(204), 204, b"", True),
        ("GET", head(204, {"Content-Length": 5}), 204, b"", False),
        ("GET", head(304, {"Content-Length": 5, "Content-Encoding": "gzip"}), 304, b"", True),
        ("GET", CHUNKED + b"5;note=1\r\nhello\r\n" + LAST_CHUNK, 200, b"hello", True),
        ("GET", CHUNKED + b"1\r\na\r\n0\r\nContent-Length: 1\r\n\r\n", 200, b"a", False),
        ("GET", [OK + b"\r\nhello", HANG_UP], 200, b"hello", False),
        ("GET", OK + b"Connection: close\r\n" + HELLO, 200, b"hello", False),
        ("GET", b"HTTP/1.0 200 OK\r\n" + HELLO, 200, b"hello", False),
        ("GET", b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\n" + HELLO, 200, b"hello", True),
        ("GET", OK + HELLO + reply(b"unasked"), 200, b"hello", False),
        ("GET", CHUNKED + HELLO_IN_CHUNKS + reply(b"unasked"), 200, b"hello", False),
        ("GET", b"HTTP/1.1 200 OK\nContent-Length: 5\n\nhello", 200, b"hello", False),
        (
            "GET",
            head(200, {"Content-Length": 1, "Transfer-Encoding": "chunked"}) + HELLO_IN_CHUNKS,
            200,
            b"hello",
            False,
        ),
    ],
)
def test_a_connection_is_reused_only_after_a_clean_reply(
    direct, server, method, answer, status, body, reused
):
    server.answer(answer)
    response = direct.request(method, "/")
    assert (response.status_code, response.content) == (status, body)
    assert direct.post("/").text == "ok"
    assert server.accepted == (1 if reused else 2)


def test_a_reply_that_comes_while_idle_goes_to_nobody(new_client, serve, tls):
    idle, sent = Event(), Event()
    server = serve(
        [reply(), lambda _: idle.wait(), reply(b"unasked"), lambda _: sent.set()], tls=tls
    )
    client = new_client(server.url)
    client.get("/")
    idle.set()
    sent.wait()
    assert client.get("/").text == "ok"


def test_asking_to_close_retires_the_connection(direct, server):
    direct.get("/", headers={"Connection": "close"})
    direct.get("/")
    assert server.accepted == 2


@pytest.mark.parametrize("stream", [False, True])
def test_trailers_are_kept_apart_from_headers(direct, server, stream):
    server.answer(CHUNKED + chunk(b"hello") + b"0\r\nX-Sum: 1\r\nSet-Cookie: a=1\r\n\r\n")
    response = direct.get("/", stream=stream)
    assert (response.content, response.trailers["x-sum"]) == (b"hello", "1")
    assert list(response.headers) == ["Transfer-Encoding"]
    assert not direct.cookies


@pytest.mark.parametrize("then", [stall, lambda sock: None], ids=["stalls", "hangs up"])
def test_an_early_refusal_ends_the_upload(raw, then):
    def refuse(sock):
        sock.recv(4096)
        sock.sendall(reply(b"too large", 413))
        then(sock)

    client = raw(refuse)
    response = client.post("/", itertools.repeat(bytes(1 << 16)))
    assert (response.status_code, response.text) == (413, "too large")
    assert client.pool.stats().idle == 0


def test_a_server_that_echoes_as_it_reads_causes_no_deadlock(raw):
    body = file_content("10m") * 2

    def echo(sock):
        data = sock.recv(4096).partition(b"\r\n\r\n")[2]
        sock.sendall(head(200, {"Content-Length": len(body)}) + data)
        while data := sock.recv(1 << 16):
            sock.sendall(data)

    assert raw(echo).post("/", body).content == body


def test_a_server_that_only_talks_during_an_upload_meets_a_limit(raw, monkeypatch):
    def talk(sock):
        sock.recv(4096)
        sock.sendall(OK + b"\r\n")
        while True:
            sock.sendall(bytes(1 << 16))

    monkeypatch.setattr("greenpool.wire.http1.EARLY_LIMIT", 1 << 20)
    with pytest.raises(LimitExceeded, match="before reading the request"):
        raw(talk).post("/", itertools.repeat(bytes(1 << 16)))


SLOPPY = {
    "bare LF": b"HTTP/1.1 200 OK\nX-A: 1\nContent-Length: 5\n\nhello",
    "mixed line ends": OK + b"X-A: 1\nContent-Length: 5\r\n\nhello",
    "bare LF, then CRLF in the body": b"HTTP/1.1 200 OK\nContent-Length: 6\n\na\r\n\r\nb",
    "folded": OK + b"X-A: 1\r\n  2\r\n\t3\r\n" + HELLO,
    "no reason": b"HTTP/1.1 200\r\n" + HELLO,
    "empty reason": b"HTTP/1.1 200 \r\n" + HELLO,
    "spaced status": b"HTTP/1.1  404  Not  Found \r\n" + HELLO,
    "non-ASCII reason": b"HTTP/1.1 200 Tr\xe8s bien\r\n" + HELLO,
    "status 999": b"HTTP/1.1 999 Denied\r\n" + HELLO,
    "length repeated": OK + b"Content-Length: 5\r\n" + HELLO,
    "length listed": OK + b"Content-Length: 5, 5\r\n\r\nhello",
    "length padded": OK + b"content-length:\t005 \r\n\r\nhello",
    "non-ASCII value": OK + b"X-A: caf\xc3\xa9 \xff\r\n" + HELLO,
    "control in a value": OK + b"X-A: a\x01\x7fb\r\n" + HELLO,
    "empty and unspaced values": OK + b"X-A:\r\nX-B:1\r\nX-C: \r\n" + HELLO,
    "CRLF after the body": OK + HELLO + b"\r\n",
    "CRLF after the chunks": CHUNKED + HELLO_IN_CHUNKS + b"\r\n",
    "spaced chunk size": CHUNKED + b"005 \r\nhello\r\n" + LAST_CHUNK,
    "no blank line after the chunks": CHUNKED + chunk(b"hello") + b"0\r\n",
    "length in a trailer": CHUNKED + chunk(b"hello") + b"0\r\nContent-Length: 5\r\n\r\n",
    "capital Chunked": OK + b"Transfer-Encoding: Chunked\r\n\r\n" + HELLO_IN_CHUNKS,
    "chunked repeated": OK + b"Transfer-Encoding: chunked\r\n" * 2 + b"\r\n" + HELLO_IN_CHUNKS,
    "chunked in HTTP/1.0": CHUNKED.replace(b"1.1", b"1.0") + HELLO_IN_CHUNKS,
    "chunked and a length": CHUNKED[:-2] + b"Content-Length: 2\r\n\r\n" + HELLO_IN_CHUNKS,
    "identity": OK + b"Transfer-Encoding: identity\r\n" + HELLO,
    "unknown encoding": OK + b"Content-Encoding: utf-8\r\n" + HELLO,
    "empty gzip": reply(headers={"Content-Encoding": "gzip"}),
    "padded gzip": reply(
        gzip.compress(b"hello", mtime=0) + b"\0\0", 200, {"Content-Encoding": "gzip"}
    ),
}


@pytest.mark.parametrize("name", SLOPPY)
def test_a_sloppy_reply_reads_as_it_does_in_urllib3(direct, server, name):
    def others(headers):
        """Framing that is repeated or overruled is shown once, as it was understood."""
        framing = ("content-length", "transfer-encoding")
        return [(key, value) for key, value in headers.items() if key.lower() not in framing]

    server.answer(*[[SLOPPY[name], HANG_UP]] * 2)
    with urllib3.PoolManager(retries=False, timeout=30) as manager:
        stock = gevent.get_hub().threadpool.apply(manager.request, ("GET", server.url))
    ours = direct.get("/")
    assert (ours.status_code, ours.reason, ours.content) == (stock.status, stock.reason, stock.data)
    assert others(ours.headers) == others(stock.headers)


def test_a_fold_or_a_space_before_a_colon_loses_no_header(direct, server):
    server.answer(OK + b"X-A : 1\r\n 2\r\nno colon\r\n" + HELLO)
    response = direct.get("/")
    assert (response.headers["x-a"], response.text) == ("1 2", "hello")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (OK + b"Content-Length: 4\r\n" + HELLO, "unusable Content-Length"),
        (OK + b"Content-Length: -5\r\n\r\n", "unusable Content-Length"),
        (OK + b"Content-Length: " + b"9" * 30 + b"\r\n\r\n", "malformed head"),
        (OK + b"Content-Length: " + b"0" * 5000 + b"5\r\n\r\n", "unusable Content-Length"),
        (OK + b"Transfer-Encoding: gzip, chunked\r\n\r\n", "unsupported Transfer-Encoding"),
        (CHUNKED + b"zz\r\n", "malformed chunked body"),
        (CHUNKED + b"2\r\nhello\r\n", "malformed chunked body"),
        (CHUNKED.replace(b"1.1", b"1.0") + b"2\n\na\r\n" + LAST_CHUNK, "malformed chunked body"),
        (b"SSH-2.0-OpenSSH\r\n", "not an HTTP reply"),
        (b"HTTP/2 200\r\n\r\n", "not an HTTP/1 status line"),
        (b"HTTP/1.1 099 Low\r\n\r\n", "no such status"),
        (reply(b"not gzip", headers={"Content-Encoding": "gzip"}), "not valid gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_reply_fails_without_waiting_for_more(direct, server, answer, message):
    server.answer(answer)
    with pytest.raises(TransferError, match=message):
        direct.get("/")
    assert direct.get("/").text == "ok"


@pytest.mark.parametrize(
    ("start", "endless"),
    [
        (OK, b"X-A: 1\r\n"),
        (OK + b"X-A: ", b"x"),
        (b"", head(100)),
        (b"", b"\r\n"),
        (CHUNKED + b"0\r\n", b"X-A: 1\r\n"),
        (CHUNKED + b"5;note=", b"x"),
    ],
    ids=["headers", "one header", "interim replies", "blank lines", "trailers", "extension"],
)
def test_endless_headers_meet_the_limit(direct, server, start, endless):
    server.answer([start, itertools.repeat(endless * 2000)])
    with pytest.raises(LimitExceeded, match="max_header_size, 262144"):
        direct.get("/")


def test_the_header_limit_can_be_raised(new_client, server):
    server.answer(reply(headers=[("X-A", "x" * 1000)] * 500))
    response = new_client(server.url, max_header_size=1 << 20).get("/")
    assert len(response.headers.getlist("x-a")) == 500


def test_a_length_over_the_limit_is_refused_unread(direct, server):
    server.answer(head(200, {"Content-Length": 1 << 40}))
    with pytest.raises(LimitExceeded, match="max_body_size"):
        direct.get("/")


def bomb(megabytes):
    return gzip.compress(bytes(1 << 20)) * megabytes


def test_a_compression_bomb_takes_little_memory(new_client, server):
    server.answer(*[reply(bomb(64), headers={"Content-Encoding": "gzip"})] * 2)
    client = new_client(server.url, max_body_size=2 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(LimitExceeded, match="max_body_size"):
            client.get("/")
        assert sum(map(len, client.get("/", stream=True))) == 64 << 20
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stream", [False, True])
def test_a_bomb_that_decodes_to_nothing_keeps_to_the_timeout(direct, server, stream):
    padded = gzip.compress(gzip.compress(b"")) + bomb(100)  # an empty body, and then junk
    body = gzip.compress(padded) + gzip.compress(bomb(100)) * 1000
    server.answer(reply(body, headers={"Content-Encoding": "gzip, gzip, gzip"}))
    with pytest.raises(RequestTimeout):
        direct.get("/", timeout=SHORT, stream=stream).content  # noqa: B018
