"""When an HTTP/1.1 connection may be used again, and uploads that a server interrupts."""

import math
import os
import socket
import ssl
import struct
import threading
import time

import gevent.event
import pytest
from urllib3.exceptions import ProtocolError

from greenpool import URIPool
from greenpool.makers import Urllib3Maker
from greenpool.wire import http1
from greenpool.wire.errors import Unprocessed
from tests.recorder import HANG_UP, OK, Recorder, echo, reply
from tests.support import ScriptedServer, eventually

LARGE = bytes(12_000_000)


@pytest.fixture
def pool_to(cleanup, certs):
    def pool_to(server, scheme="http", **settings):
        cleanup.enter_context(server)
        maker = Urllib3Maker(**{"verify": certs.ca, "read_timeout": 20, **settings})
        return cleanup.enter_context(URIPool(f"{scheme}://{server.host}:{server.port}", maker))

    return pool_to


def ask(pool, method="GET", path="/", body=None):
    with pool.connection() as raw:
        raw.request(method, path, body)
        response = raw.getresponse()
        return response.status, response.data


def read_head(stream):
    return b"".join(iter(lambda: stream.readline().strip(), b""))


def test_interim_replies_are_skipped_and_an_upgrade_ends_the_connection(pool_to):
    def answer(request):
        if b"/upgrade" in request:
            return b"HTTP/1.1 101 Switching\r\nUpgrade: x\r\nConnection: upgrade\r\n\r\n"
        return [b"HTTP/1.1 103 Early Hints\r\n\r\n", lambda: gevent.sleep(0.01), echo(request)]

    pool = pool_to(server := Recorder(answer))
    replies = [ask(pool, path=path) for path in ("/a", "/upgrade", "/b")]
    assert replies == [(200, b"/a"), (101, b""), (200, b"/b")]
    assert server.connections == [1, 1, 2]


@pytest.mark.parametrize(("status", "connections"), [(408, [1, 2]), (421, [1, 2]), (404, [1, 1])])
def test_408_and_421_retire_the_connection(pool_to, status, connections):
    pool = pool_to(server := Recorder(reply(b"", status=b"%d No" % status)))
    ask(pool), ask(pool)
    assert server.connections == connections


@pytest.mark.parametrize("word", ["close", "CLOSE", "TE, cLoSe"])
def test_a_request_that_asks_to_close_retires_the_connection(pool_to, word):
    pool = pool_to(server := Recorder(OK))
    with pool.connection() as raw:
        raw.request("GET", "/", headers={"Connection": word})
        raw.getresponse()
    ask(pool)
    assert server.connections == [1, 2]


@pytest.mark.parametrize(
    ("hint", "kept_for", "gone_at"),
    [(b"timeout=50, max=9", 40, 49.1), (b"max=9, Timeout=1", 0, 0.6), (b"max=9", 1e6, None)],
)
def test_a_connection_is_not_used_close_to_the_servers_idle_limit(
    pool_to, monkeypatch, hint, kept_for, gone_at
):
    now = [time.monotonic()]
    monkeypatch.setattr(http1, "monotonic", lambda: now[0])
    pool = pool_to(server := Recorder(reply(b"", b"Keep-Alive: " + hint)))
    for pause in (0, kept_for, kept_for, gone_at or 0):
        now[0] += pause
        ask(pool)
    assert server.connections == [1, 1, 1, 2 if gone_at else 1]


def end_cleanly(sock):
    pass


def end_with_an_alert(sock):
    sock.unwrap()


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def end_in_a_record(sock):
    os.write(sock.fileno(), b"\x17\x03\x03\x01\x00half")


@pytest.mark.parametrize("ending", [end_cleanly, end_with_an_alert, reset, end_in_a_record])
@pytest.mark.parametrize("pause", [0, 0.02])
def test_a_tls_body_that_ends_with_its_connection_is_whole_only_after_a_clean_end(
    pool_to, certs, ending, pause
):
    def serve(sock):
        sock.recv(65536)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\nall")
        sock.sendall(b" of it")
        gevent.sleep(pause)
        ending(sock)
        gevent.sleep(pause)

    pool = pool_to(ScriptedServer(serve, certs.server_context()), "https")
    if ending in (end_cleanly, end_with_an_alert):
        assert ask(pool) == (200, b"all of it")
    else:
        with pytest.raises(ProtocolError):
            ask(pool)


def test_a_certificate_can_be_asked_for_during_an_upload(pool_to, certs):
    def serve(sock):
        with sock.makefile("rb") as stream:
            read_head(stream)
            gevent.sleep(0.02)  # the client fills its buffer
            sock.verify_client_post_handshake()
            sock.do_handshake()
            gevent.sleep(0.02)
            sock.sendall(reply(b"%d" % len(stream.read(len(LARGE)))))
            stream.read(1)

    context = certs.server_context()
    context.load_verify_locations(certs.ca)
    context.verify_mode, context.post_handshake_auth = ssl.CERT_REQUIRED, True
    pool = pool_to(ScriptedServer(serve, context), "https", cert=certs.client_a)
    assert ask(pool, "PUT", body=LARGE) == (200, b"%d" % len(LARGE))


@pytest.mark.parametrize("drains", [True, False])
def test_an_early_challenge_keeps_the_connection_if_the_server_reads_on(
    pool_to, monkeypatch, drains
):
    def serve(sock):
        with sock.makefile("rb") as stream:
            while read_head(stream):
                sock.sendall(reply(b"log in", status=b"401 Unauthorized"))
                gevent.sleep(0.02 if drains else 60)
                stream.read(len(LARGE))

    monkeypatch.setattr(http1, "_PATIENCE", 20 if drains else 0.02)
    pool = pool_to(server := ScriptedServer(serve))
    assert ask(pool, "PUT", body=LARGE) == ask(pool, "PUT", body=LARGE) == (401, b"log in")
    assert server.accepted == (1 if drains else 2)


def failing_body():
    yield b"a"
    raise OSError("the caller's own")


@pytest.mark.parametrize(
    ("answer", "body", "outcome"),
    [
        (OK, None, "answered"),
        (reply(b"", status=b"500 Oops"), None, None),
        (reply(b"", status=b"503 Busy"), None, "failed"),
        ([HANG_UP], None, "failed"),
        ([OK[:-1], HANG_UP], None, "failed"),
        ([], None, "abandoned"),
        (OK, failing_body, None),
    ],
)
def test_an_exchange_says_how_the_server_did(pool_to, answer, body, outcome):
    with pool_to(Recorder(answer)).connection() as raw:
        assert raw.exchange.outcome() is None
        with gevent.Timeout(0.02 if answer == [] else None, False):
            try:
                raw.request("PUT", "/", body and body())
                raw.getresponse()
            except OSError, ProtocolError:
                pass
        assert raw.exchange.outcome() == outcome


def test_a_connection_serves_another_thread(nginx, certs):
    def use():
        connection.move()
        connection.raw.exchange.send("GET", "/connection", "Host: a\r\n", None, None, math.inf)
        serials.append(connection.raw.exchange.receive().read_all())
        assert connection.reset(connection.raw, None)

    def use_and_end():
        use()
        gevent.get_hub().destroy(destroy_loop=True)

    connection = Urllib3Maker(verify=certs.ca).make_connection(nginx.https_url)
    serials = []
    use()
    (thread := threading.Thread(target=use_and_end)).start()
    thread.join()
    use()
    connection.close()
    assert connection.movable and serials == [serials[0]] * 3


def test_endpoints_and_unix_sockets_keep_the_origins_name(nginx, certs, cleanup):
    address = f"{nginx.host}:{nginx.https_port}"
    for uri, settings, peer in [
        ("https://localhost:1", {"endpoints": [address]}, address),
        ("http://sink", {"unix_socket": (path := nginx.directory / "sink.sock")}, str(path)),
    ]:
        pool = cleanup.enter_context(URIPool(uri, Urllib3Maker(verify=certs.ca, **settings)))
        with pool.connection() as raw:
            raw.request("GET", "/")
            assert (raw.getresponse().status, raw.peer) == (200, peer)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_request_of_which_nothing_went_out_can_be_sent_again(pool_to, certs, scheme):
    def serve(sock):
        lent.wait()
        reset(sock)

    lent = gevent.event.Event()
    server = ScriptedServer(serve, certs.server_context() if scheme == "https" else None)
    with pool_to(server, scheme).connection() as raw:
        lent.set()
        eventually(lambda: server.accepted and not server.open)
        raw.request("POST", "/", b"once")
        with pytest.raises(Unprocessed):
            raw.getresponse()


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (b"HTTP/1.1 407 Who\r\n\r\n", "Tunnel connection failed: 407 Who"),
        (b"HTTP/1.1 200 OK\r\n", "without opening a tunnel"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 300, "max_header_size"),
    ],
    ids=["refused", "cut short", "endless"],
)
def test_a_proxy_that_opens_no_tunnel_fails_the_connect(cleanup, answer, complaint):
    proxy = cleanup.enter_context(Recorder([answer, HANG_UP]))
    with pytest.raises(Exception, match=complaint):
        Urllib3Maker(proxy=proxy.url).make_connection("https://[::1]")
    assert proxy.requests == [(1, b"CONNECT [::1]:443 HTTP/1.1\r\nHost: [::1]:443\r\n\r\n")]
