"""An error that is left in OpenSSL's queue fails no healthy connection."""

import _ssl
import ctypes
import ssl

import gevent
import pytest
import redis as redis_py
from gevent import socket
from gevent.ssl import SSLSocket

from greenpool import URIPool
from greenpool.http import Client
from greenpool.integrations.redis import ConnectionPool
from greenpool.makers import SocketMaker
from greenpool.wire import error_queue
from greenpool.wire.channel import Channel
from greenpool.wire.dial import secure
from greenpool.wire.origins import origin_of
from greenpool.wire.tls import TLSSettings, handshake
from tests.support import ScriptedServer


@pytest.fixture
def pair(certs, cleanup):
    """Makes a TLS connection, and gives our end and the server's, with nothing left to read."""

    def connect(wrap=lambda sock, context: handshake(sock, context, "localhost", SSLSocket)):
        near, far = socket.socketpair()
        accepting = gevent.spawn(certs.server_context().wrap_socket, far, server_side=True)
        near = cleanup.enter_context(wrap(near, certs.client_context()))
        far = cleanup.enter_context(accepting.get())
        far.sendall(b"x")
        assert near.recv(1) == b"x"
        return near, far

    return connect


def stock(sock, context):
    return context.wrap_socket(sock, server_hostname="localhost")


def break_a_pipe(near, far):
    far.close()
    with pytest.raises(OSError):
        near.send(b"x")


@pytest.fixture
def leave_error():
    """Fails as another library that uses OpenSSL might."""
    try:
        open_file = ctypes.PyDLL(_ssl.__file__).BIO_new_file
    except AttributeError, OSError:
        pytest.skip("this Python hides OpenSSL's functions")
    yield lambda: open_file(b"/no/such/file", b"r")
    error_queue._clear()


def assert_would_block(sock):
    sock.settimeout(0)
    with pytest.raises(ssl.SSLWantReadError):
        sock.recv(1)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_read_waits_whatever_is_in_the_queue(pair, leave_error, monkeypatch, hidden):
    if hidden:
        monkeypatch.setattr(error_queue, "_clear", error_queue._by_failing())
    near, _ = pair()
    leave_error()
    assert_would_block(near)
    leave_error()
    assert Channel(near, 5).recv_nowait() is None


def test_a_write_waits_whatever_is_in_the_queue(pair, leave_error):
    near, _ = pair()
    leave_error()
    assert Channel(near, 5).send_nowait(bytes(4_000_000)) == 0


def test_a_clean_end_stays_clean(pair, leave_error):
    near, far = pair()
    far.settimeout(0)
    with pytest.raises(ssl.SSLWantReadError):
        far.unwrap()
    leave_error()
    assert near.recv(1) == b""


def test_a_broken_pipe_passes_neither_in_nor_out(pair):
    (ours, _), (theirs, _), broken = pair(), pair(stock), [pair(stock), pair()]
    break_a_pipe(*broken[0])
    assert_would_block(ours)
    break_a_pipe(*broken[1])
    assert_would_block(theirs)


def test_tls_inside_a_proxys_tls_is_covered(certs, leave_error):
    def proxy(sock):
        sock.recv(4096)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        inner = certs.server_context().wrap_bio(incoming, outgoing, server_side=True)
        while data := sock.recv(65536):
            incoming.write(data)
            try:
                inner.write(inner.read(1))
            except ssl.SSLWantReadError:
                pass
            sock.sendall(outgoing.read())

    tls, origin = TLSSettings(certs.ca), origin_of("https://localhost")
    with ScriptedServer(proxy, certs.server_context()) as server:
        sock = secure(socket.create_connection(server.address), origin, tls, origin, tls, ())
        channel = Channel(sock, 5)
        channel.send_nowait(b"x")
        assert channel.recv() == b"x"
        leave_error()
        assert channel.recv_nowait() is None
        channel.close()


def test_a_pooled_socket_is_covered_and_keeps_its_other_uses(redis, certs, leave_error):
    maker = SocketMaker(ssl_context=certs.client_context())
    with URIPool(redis.tls_uri, maker) as pool, pool.connection() as sock:
        sock.sendall(b"PING\r\n")
        assert sock.recv(7) == b"+PONG\r\n"
        leave_error()
        assert_would_block(sock)
        sock.context = other = certs.client_context()
        assert sock._sslobj._tls.context is other
        assert sock.version() and sock.getpeercert()


@pytest.mark.parametrize("kind", ["http/1.1", "http/2", "redis"])
def test_the_pools_connections_are_covered(kind, nginx, redis, certs, cleanup, monkeypatch):
    def note(channel, *args):
        start(channel, *args)
        layers.append(type(channel.tls))

    start, layers = Channel.__init__, []
    monkeypatch.setattr(Channel, "__init__", note)
    if kind == "redis":
        pool = ConnectionPool.from_url(redis.tls_url, ssl_ca_certs=certs.ca)
        cleanup.callback(pool.disconnect)
        redis_py.Redis(connection_pool=pool).ping()
    else:
        client = cleanup.enter_context(Client(verify=certs.ca, http2=kind == "http/2"))
        client.get(nginx.https_url)
    assert set(layers) == {error_queue._Isolated}
