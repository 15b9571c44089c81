"""Telling live connections from dead ones, including those whose packets just vanish."""

import errno
import json

import pytest
from gevent import socket

from tests.servers.namespace import namespace_programs
from tests.support import eventually, run_python


def unused_connection(protocol, pool):
    """Return the address of a connection whose session tickets have not been read."""
    with pool.borrow() as token:
        sock = protocol.socket_of(token.raw)
        assert sock.version() == "TLSv1.3"
        socket.wait_read(sock.fileno(), timeout=10)
        return token.connection.local_address


def test_session_tickets_do_not_make_a_connection_look_dead(protocol, tls_server, pool_to):
    pool = pool_to(tls_server.uri)
    assert unused_connection(protocol, pool) == protocol.call(pool)


@pytest.mark.parametrize("fault", ["closed", "stray bytes"])
def test_an_end_or_data_behind_the_tickets_does(protocol, tls_server, pool_to, fault):
    pool = pool_to(tls_server.uri)
    first = unused_connection(protocol, pool)
    (peer,) = eventually(lambda: tls_server.sockets)
    if fault == "closed":
        tls_server.hang_up()
    else:
        peer.sendall(b"surprise")
    assert protocol.call(pool) != first


@pytest.mark.linux
def test_by_default_the_kernel_gives_up_on_a_peer_within_a_minute(protocol, server, pool_to):
    with pool_to(server.uri).connection() as raw:
        sock = protocol.socket_of(raw)
        idle, interval, count, user_timeout = (
            sock.getsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"))
            for name in ("KEEPIDLE", "KEEPINTVL", "KEEPCNT", "USER_TIMEOUT")
        )
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert idle + interval * count <= 60
        assert user_timeout == 60_000


BLACK_HOLE = """
    import json, os, subprocess, sys

    unshare, ip, nft, *inside = sys.argv[1:]
    if not inside:
        os.execv(unshare, [unshare, "-rn", sys.executable, *sys.argv, "inside"])

    import gevent
    from gevent.socket import wait_read
    from greenpool import URIPool
    from tests.faults.echo import Echo
    from tests.faults.protocols import PROTOCOLS
    from tests.support import eventually

    def idle(protocol, pool):
        eventually(lambda: pool.stats().size == 0)
        return pool.stats().closed

    def unacknowledged(protocol, pool):
        with pool.connection() as raw:
            protocol.send(raw, "lost")
            # Not a read, whose own timeout would come first: only the kernel can end this wait.
            wait_read(protocol.socket_of(raw).fileno(), timeout=10)
            try:
                protocol.receive(raw)
            except OSError as error:
                return error.errno

    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    cases = {}
    for name, protocol in PROTOCOLS.items():
        for case in idle, unacknowledged:
            pool = URIPool(Echo(protocol).uri, protocol.maker(read_timeout=1))
            protocol.call(pool)
            cases[f"{name} {case.__name__}"] = case, protocol, pool
    rules = "table inet hole { chain in { type filter hook input priority 0; policy drop; }; }"
    subprocess.run([nft, rules], check=True)
    jobs = {name: gevent.spawn(*case) for name, case in cases.items()}
    outcomes = {name: job.get() for name, job in jobs.items()}
    subprocess.run([nft, "delete table inet hole"], check=True)
    for _, protocol, pool in cases.values():
        protocol.call(pool)
    print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def black_hole():
    """What became of each connection when a private network dropped every packet."""
    return json.loads(run_python(BLACK_HOLE, *namespace_programs()))


@pytest.mark.linux
def test_an_idle_connection_whose_packets_vanish_is_closed(black_hole, protocol_name):
    assert black_hole[f"{protocol_name} idle"] == 1


@pytest.mark.linux
def test_data_that_is_never_acknowledged_ends_its_connection(black_hole, protocol_name):
    assert black_hole[f"{protocol_name} unacknowledged"] == errno.ETIMEDOUT
