"""Waits on a socket. These tests also fail if gevent changes the private names that are used."""

import time

import gevent
import pytest
from gevent import socket
from gevent.exceptions import ConcurrentObjectUseError

from greenpool.wire.channel import Channel


@pytest.fixture
def pair():
    near, far = socket.socketpair()
    with near, far:
        yield Channel(near, 30.0), far


def test_it_is_quiet_only_while_open_with_nothing_to_read(pair):
    channel, far = pair
    assert channel.is_quiet()
    far.sendall(b"x")
    assert not channel.is_quiet()
    channel.close()
    assert not channel.is_quiet()


def test_a_wait_never_ends_early(pair):
    channel, _ = pair
    channel.set_timeout(0.05)
    time.sleep(0.04)  # the loop's clock falls behind
    started = time.monotonic()
    with pytest.raises(TimeoutError):
        channel.recv()
    assert time.monotonic() - started >= 0.05


def test_data_that_came_while_the_hub_was_stalled_beats_the_timeout(pair):
    channel, far = pair
    channel.set_timeout(0.02)
    gevent.spawn(lambda: (far.sendall(b"x"), time.sleep(0.05)))
    assert channel.recv() == b"x"


def test_the_deadline_holds_against_a_sender_that_never_pauses(pair):
    channel, far = pair
    far.sendall(b"x")
    channel.deadline = time.monotonic() - 1
    for read in (channel.recv, lambda: channel.recv_into(memoryview(bytearray(1)))):
        with pytest.raises(TimeoutError):
            read()


def test_a_second_reader_is_refused_and_the_first_goes_on(pair):
    channel, far = pair
    first = gevent.spawn(channel.recv)
    gevent.sleep(0)
    with pytest.raises(ConcurrentObjectUseError):
        channel.recv()
    far.sendall(b"x")
    assert first.get() == b"x"


def test_closing_fails_a_waiting_reader_and_all_later_use(pair):
    channel, _ = pair
    gevent.spawn(channel.close)
    for use in (channel.recv, channel.wait, lambda: channel.send_nowait(b"x")):
        with pytest.raises(OSError, match="closed"):
            use()


def test_a_large_tls_write_leaves_nothing_held_back_in_the_kernel(nginx, certs):
    plain = socket.create_connection((nginx.host, nginx.https_h1_port))
    with certs.client_context().wrap_socket(plain, server_hostname=nginx.host) as sock:
        head = b"POST /upload HTTP/1.1\r\nHost: a\r\nContent-Length: 100000\r\n\r\n"
        channel = Channel(sock, 30.0)
        while not channel.send_nowait(head + bytes(100_000)):
            channel.wait_to_send(or_read=False)
        if hasattr(socket, "TCP_CORK"):
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CORK) == 0
        assert channel.recv().startswith(b"HTTP/1.1 200")
