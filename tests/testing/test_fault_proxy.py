import contextlib
import errno
import random
import struct
import time

import gevent
import pytest
from gevent import socket

from greenpool.testing.fault_proxy import FaultProxy
from tests.support import ScriptedServer, eventually, open_descriptors


def echo(sock):
    while data := sock.recv(65536):
        sock.sendall(data)


@contextlib.contextmanager
def proxied(handler):
    with ScriptedServer(handler) as server, FaultProxy(*server.address) as proxy:
        yield server, proxy


@pytest.fixture
def server():
    with ScriptedServer(echo) as server:
        yield server


@pytest.fixture
def proxy(server):
    with FaultProxy(*server.address) as proxy:
        yield proxy


def connect(proxy):
    return socket.create_connection((proxy.host, proxy.port), timeout=10)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(65536), b""))


def assert_echoes(sock):
    sock.sendall(b"hello")
    assert sock.recv(5) == b"hello"


def assert_silent(sock):
    sock.sendall(b"hello")
    sock.settimeout(0.05)
    with pytest.raises(TimeoutError):
        sock.recv(5)


def test_a_large_stream_arrives_intact(proxy):
    data = random.Random(0).randbytes(8 << 20)
    with connect(proxy) as sock:
        reader = gevent.spawn(read_all, sock)
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        assert reader.get() == data
    eventually(lambda: proxy.open == 0)
    assert proxy.accepted == 1


def test_a_client_that_half_closes_still_gets_its_reply():
    with proxied(lambda sock: sock.sendall(read_all(sock).upper())) as (_, proxy):
        sock = connect(proxy)
        with sock:
            sock.sendall(b"hello")
            sock.shutdown(socket.SHUT_WR)
            assert read_all(sock) == b"HELLO"


def test_a_server_that_half_closes_still_hears_its_client():
    heard = []

    def listen_only(sock):
        sock.shutdown(socket.SHUT_WR)
        heard.append(read_all(sock))

    with proxied(listen_only) as (_, proxy):
        with connect(proxy) as sock:
            assert sock.recv(1) == b""
            sock.sendall(b"hello")
        assert eventually(lambda: heard) == [b"hello"]


def test_a_reset_by_the_server_is_relayed():
    def abort(sock):
        sock.recv(1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with proxied(abort) as (_, proxy), connect(proxy) as sock:
        sock.sendall(b"x")
        with pytest.raises(ConnectionResetError):
            sock.recv(1)


def test_an_upstream_that_refuses_resets_the_client(proxy):
    proxy.refuse()
    with (
        FaultProxy(proxy.host, proxy.port) as outer,
        pytest.raises(ConnectionResetError),
        connect(outer) as sock,
    ):
        sock.recv(1)


def test_a_delay_applies_each_way_until_healed(proxy):
    with connect(proxy) as sock:
        proxy.delay(0.05)
        start = time.monotonic()
        assert_echoes(sock)
        assert time.monotonic() - start >= 0.1
        proxy.delay(3600)
        proxy.heal()
        assert_echoes(sock)


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_a_senseless_delay_is_rejected(proxy, seconds):
    with pytest.raises(ValueError, match="delay"):
        proxy.delay(seconds)


def test_silenced_connections_stay_silent_until_their_clients_leave(server, proxy):
    with connect(proxy) as old:
        assert_echoes(old)
        proxy.silence()
        with connect(proxy) as during:
            proxy.heal()
            assert_silent(old)
            assert_silent(during)
            with connect(proxy) as new:
                assert_echoes(new)
                assert (proxy.open, server.accepted) == (3, 2)
    eventually(lambda: proxy.open == server.open == 0)


def test_silence_hides_that_the_server_has_gone():
    with proxied(lambda sock: gevent.sleep(3600)) as (server, proxy), connect(proxy) as sock:
        eventually(lambda: server.open)
        proxy.silence()
        server.__exit__()
        assert_silent(sock)


def test_reset_breaks_current_connections_only(server, proxy):
    with connect(proxy) as used, connect(proxy) as unused:
        assert_echoes(used)
        proxy.reset()
        assert proxy.open == 0
        for sock in used, unused:
            with pytest.raises(ConnectionResetError):
                sock.recv(1)
    eventually(lambda: server.open == 0)
    with connect(proxy) as new:
        assert_echoes(new)


def test_refusing_spares_current_connections_and_keeps_the_port(proxy):
    with connect(proxy) as old:
        for _ in range(2):
            proxy.refuse()
            with pytest.raises(ConnectionRefusedError):
                connect(proxy)
            assert_echoes(old)
            with socket.socket() as rival, pytest.raises(OSError) as caught:
                rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                rival.bind((proxy.host, proxy.port))
            assert caught.value.errno == errno.EADDRINUSE
            proxy.heal()
            with connect(proxy) as new:
                assert_echoes(new)


def test_a_closed_proxy_cannot_be_revived(proxy):
    proxy.close()
    with pytest.raises(RuntimeError, match="closed"):
        proxy.heal()
    with pytest.raises(ConnectionRefusedError):
        connect(proxy)


@pytest.mark.parametrize("fault", ["heal", "silence", "reset", "refuse"])
def test_closing_leaves_no_descriptor_open(server, fault):
    before = open_descriptors()
    with contextlib.ExitStack() as clients, FaultProxy(*server.address) as proxy:
        assert_echoes(clients.enter_context(connect(proxy)))
        clients.enter_context(connect(proxy))
        getattr(proxy, fault)()
    assert proxy.open == 0
    eventually(lambda: open_descriptors() <= before)
