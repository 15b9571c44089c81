import math
import re
import ssl
import time
from contextlib import suppress

import gevent
import pytest
from gevent import socket

from greenpool import ConnectError, ConnectionPool, ConnectTimeout, URIPool
from greenpool.makers import SocketMaker
from tests.support import ScriptedServer, eventually, open_descriptors


def command(sock, text):
    """Send Redis an inline command, and return its one-line or bulk reply."""
    sock.sendall(f"{text}\r\n".encode())
    with sock.makefile("rb") as reply:
        line = reply.readline()
        return (reply.readline() if line.startswith(b"$") else line[1:]).decode().strip()


def client_id(pool):
    with pool.connection() as sock:
        return command(sock, "CLIENT ID")


def user_timeout(sock):
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) / 1000


def tls_pool(server, context):
    return URIPool(f"tls://localhost:{server.port}", SocketMaker(ssl_context=context))


@pytest.fixture
def open_pool(request, redis, certs):
    """Makes pools to Redis: over TCP, unless the test names another of its URIs."""
    uri = getattr(redis, getattr(request, "param", "uri"))
    if "[" in uri:
        try:
            socket.create_connection(("::1", redis.port)).close()
        except OSError:
            pytest.skip("loopback has no IPv6 address")
    context = certs.client_context() if uri.startswith("tls") else None
    pools = []

    def open_pool(max_size=1, **settings):
        pools.append(URIPool(uri, SocketMaker(ssl_context=context, **settings), max_size=max_size))
        return pools[-1]

    yield open_pool
    for pool in pools:
        pool.close()


def over(*uris):
    return pytest.mark.parametrize("open_pool", uris, indirect=True)


plain_and_tls = over("uri", "tls_uri")


@over("uri", "ipv6_uri", "tls_uri", "unix_uri")
def test_hundreds_of_greenlets_share_a_few_connections(open_pool):
    baseline = open_descriptors()
    pool = open_pool(max_size=4)

    def echo(number):
        with pool.connection() as sock:
            return command(sock, f"ECHO {number}")

    jobs = [gevent.spawn(echo, number) for number in range(400)]
    assert [job.get() for job in jobs] == [str(number) for number in range(400)]
    assert pool.stats().created == 4
    pool.close()
    eventually(lambda: open_descriptors() <= baseline)


@over("uri", "ipv6_uri", "tls_uri")
def test_the_local_address_is_the_one_that_the_server_sees(open_pool):
    with open_pool().borrow() as token:
        assert f" addr={token.connection.local_address} " in command(token.raw, "CLIENT INFO")


class TestTLS:
    @pytest.mark.parametrize("library", ["standard", "gevent"])
    def test_either_kind_of_context_cooperates(self, certs, library):
        context = certs.client_context()
        if library == "standard":
            context = ssl.create_default_context(cafile=certs.ca)
        # The server shares this thread, so a blocking socket would never hear from it.
        server = ScriptedServer(lambda s: s.sendall(s.recv(9)), tls=certs.server_context())
        with server, tls_pool(server, context) as pool, pool.connection() as sock:
            sock.sendall(b"hello")
            assert sock.recv(9) == b"hello"

    def test_an_unknown_authority_is_refused_by_default(self, redis):
        with URIPool(redis.tls_uri, SocketMaker()) as pool, pytest.raises(ConnectError) as caught:
            pool.borrow()
        assert isinstance(caught.value.__cause__, ssl.SSLCertVerificationError)

    def test_the_system_authorities_are_trusted_by_default(self, redis, certs, monkeypatch):
        monkeypatch.setenv("SSL_CERT_FILE", certs.ca)
        with URIPool(redis.tls_uri, SocketMaker()) as pool, pool.connection() as sock:
            assert command(sock, "PING") == "PONG"

    def test_a_certificate_for_another_name_is_refused(self, certs):
        server = ScriptedServer(lambda s: s.recv(1), tls=certs.server_context(certs.client_a))
        refusal = pytest.raises(ConnectError, match="Hostname mismatch")
        with server, tls_pool(server, certs.client_context()) as pool, refusal:
            pool.borrow()

    def test_each_maker_presents_its_own_client_certificate(self, certs):
        def name_the_client(sock):
            sock.recv(1)
            sock.sendall(sock.getpeercert()["subjectAltName"][0][1].encode())

        context = certs.server_context()
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(certs.ca)
        with ScriptedServer(name_the_client, tls=context) as server:
            for pair, name in (
                (certs.client_a, b"client-a.test"),
                (certs.client_b, b"client-b.test"),
            ):
                with (
                    tls_pool(server, certs.client_context(pair)) as pool,
                    pool.connection() as sock,
                ):
                    sock.sendall(b"?")
                    assert sock.recv(64) == name

    def test_an_unwrapped_socket_is_not_lent_again(self, certs):
        def drop_tls(sock):
            sock.recv(1)
            sock.unwrap().recv(1)

        server = ScriptedServer(drop_tls, tls=certs.server_context())
        with server, tls_pool(server, certs.client_context()) as pool:
            with pool.connection() as sock:
                sock.unwrap()
            assert pool.stats().size == 0

    def test_one_stray_byte_spoils_a_connection_for_good(self, certs):
        server = ScriptedServer(lambda s: (s.send(s.recv(1)), s.recv(1)), certs.server_context())
        with server:
            maker = SocketMaker(ssl_context=certs.client_context())
            connection = maker.make_connection(f"tls://localhost:{server.port}")
            connection.raw.sendall(b"x")
            eventually(lambda: not connection.is_open())
            assert not connection.is_open()
            connection.close()


class TestOnConnect:
    @plain_and_tls
    def test_it_runs_once_for_each_connection(self, open_pool):
        replies = []
        pool = open_pool(on_connect=lambda s: replies.append(command(s, "CLIENT SETNAME first")))
        for _ in range(3):
            with pool.connection() as sock:
                assert command(sock, "CLIENT GETNAME") == "first"
        assert replies == ["OK"]

    @plain_and_tls
    def test_its_error_is_the_cause_and_its_socket_is_closed(self, open_pool):
        sockets = []

        def log_in(sock):
            sockets.append(sock)
            raise PermissionError("wrong password")

        with pytest.raises(ConnectError) as caught:
            open_pool(on_connect=log_in).borrow()
        assert isinstance(caught.value.__cause__, PermissionError)
        assert {sock.fileno() for sock in sockets} == {-1}

    def test_it_is_bounded_by_the_connect_timeout(self, redis):
        baseline = open_descriptors()
        maker = SocketMaker(on_connect=lambda sock: sock.recv(1))
        pool = URIPool(redis.uri, maker, connect_timeout=0.05, connect_grace=0)
        with pool, pytest.raises(ConnectTimeout):
            pool.borrow()
        eventually(lambda: open_descriptors() <= baseline)

    def test_it_may_wait_in_vain_for_a_banner(self, open_pool):
        def skip_banner(sock):
            sock.settimeout(0.01)
            with suppress(TimeoutError):
                sock.recv(64)

        pool = open_pool(on_connect=skip_banner)
        assert client_id(pool) == client_id(pool)
        with pool.connection() as sock:
            assert sock.gettimeout() == 60

    @plain_and_tls
    def test_a_file_that_it_keeps_does_not_hold_the_descriptor_open(self, open_pool):
        files = []
        baseline = open_descriptors()
        pool = open_pool(on_connect=lambda sock: files.append(sock.makefile("rb")))
        pool.warm()
        pool.close()
        eventually(lambda: open_descriptors() <= baseline)
        files.pop().close()


def leave_unanswered(sock):
    sock.sendall(b"BLPOP nothing 5\r\n")


def read_nothing(sock):
    leave_unanswered(sock)
    sock.recv(0)


def time_out(sock):
    sock.settimeout(0.01)
    with suppress(TimeoutError):
        sock.recv(1)


def swallow_an_interruption(sock):
    with gevent.Timeout(0.01, False):
        sock.recv(1)


def read_half_a_reply(sock):
    sock.sendall(b"PING\r\n")
    sock.recv(3)


def close_it(sock):
    sock.close()


class TestReuse:
    @plain_and_tls
    @pytest.mark.parametrize(
        "spoil",
        [
            leave_unanswered,
            read_nothing,
            time_out,
            swallow_an_interruption,
            read_half_a_reply,
            close_it,
        ],
    )
    def test_a_doubtful_socket_is_replaced(self, open_pool, spoil):
        pool = open_pool()
        first = client_id(pool)
        with pool.connection() as sock:
            spoil(sock)
        assert int(client_id(pool)) > int(first)

    def test_a_duplicated_socket_is_retired_at_once(self, open_pool):
        pool = open_pool()
        with pool.connection() as sock, sock.dup() as copy:
            copy.sendall(b"PING\r\n")
        assert pool.stats().size == 0

    def test_a_half_closed_socket_is_retired_at_once(self, open_pool):
        pool = open_pool()
        with pool.connection() as sock:
            sock.shutdown(socket.SHUT_WR)
        assert pool.stats().size == 0

    @plain_and_tls
    def test_looking_for_input_without_blocking_spoils_nothing(self, open_pool):
        pool = open_pool()
        first = client_id(pool)
        with pool.connection() as sock:
            sock.setblocking(False)
            with pytest.raises((BlockingIOError, ssl.SSLWantReadError)):
                sock.recv(1)
        assert client_id(pool) == first

    @plain_and_tls
    def test_a_write_only_protocol_keeps_its_connection(self, open_pool, request):
        key = f"'{request.node.name}'"
        pool = open_pool(expect_reply=False, on_connect=lambda s: s.send(b"CLIENT REPLY OFF\r\n"))
        for _ in range(5):
            with pool.connection() as sock:
                sock.sendall(f"INCR {key}\r\n".encode())
        assert pool.stats().created == 1
        with open_pool().connection() as sock:
            eventually(lambda: command(sock, f"INCRBY {key} 0") == "5")

    @pytest.mark.parametrize("timeout", [0, 0.01])
    def test_half_a_message_retires_even_a_write_only_socket(self, timeout):
        with ScriptedServer(lambda sock: gevent.sleep(60)) as server:
            pool = URIPool(f"tcp://127.0.0.1:{server.port}", SocketMaker(expect_reply=False))
            with pool.connection() as sock:
                sock.settimeout(timeout)
                with pytest.raises((BlockingIOError, TimeoutError)):
                    sock.sendall(bytes(32 << 20))
            assert pool.stats().size == 0


class TestOptions:
    @plain_and_tls
    def test_a_borrowers_option_lasts_for_one_loan(self, open_pool):
        pool, option = open_pool(), (socket.IPPROTO_TCP, socket.TCP_NODELAY)
        for _ in range(3):
            with pool.connection() as sock:
                assert sock.getsockopt(*option)
                sock.setsockopt(*option, 0)
                sock.setsockopt(*option, 0)
                assert not sock.getsockopt(*option)
        assert pool.stats().created == 1

    @pytest.mark.linux
    def test_one_that_cannot_be_undone_retires_the_socket(self, open_pool):
        pool = open_pool()
        with pool.connection() as first:
            first.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with pool.connection() as sock:
            assert sock is not first

    @pytest.mark.linux
    @plain_and_tls
    def test_those_of_on_connect_stay(self, open_pool):
        option = (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
        pool = open_pool(on_connect=lambda sock: sock.setsockopt(*option, 7000))
        for _ in range(2):
            with pool.connection() as sock:
                assert user_timeout(sock) == 7
                sock.settimeout(600)


class TestTimeouts:
    @plain_and_tls
    def test_a_read_gives_up_after_read_timeout(self, open_pool):
        with open_pool(read_timeout=0.2).connection() as sock, pytest.raises(TimeoutError):
            command(sock, "BLPOP nothing 30")

    @pytest.mark.linux
    @plain_and_tls
    @pytest.mark.parametrize(("asked", "kernel"), [(600, 600), (None, 0), (math.inf, 0), (5, 60)])
    def test_a_loan_may_change_them_and_restore_puts_them_back(self, open_pool, asked, kernel):
        pool = open_pool()
        with pool.connection() as first:
            first.settimeout(asked)
            assert user_timeout(first) == kernel
            assert command(first, "PING") == "PONG"
        with pool.connection() as sock:
            assert sock is first
            assert (sock.gettimeout(), user_timeout(sock)) == (60, 60)

    @over("uri", "tls_uri", "unix_uri")
    def test_infinity_means_no_limit(self, open_pool):
        with open_pool(read_timeout=math.inf).connection() as sock:
            assert sock.gettimeout() is None
            assert command(sock, "PING") == "PONG"


class TestUnix:
    def test_a_missing_socket_is_a_connect_error(self, tmp_path):
        with pytest.raises(ConnectError) as caught:
            URIPool(f"unix://{tmp_path}/none", SocketMaker()).borrow()
        assert isinstance(caught.value.__cause__, FileNotFoundError)

    @pytest.mark.linux
    def test_a_full_backlog_is_waited_out_without_spinning(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("a b")
            listener.listen(0)
            with URIPool("unix://a%20b", SocketMaker()) as pool, pool.borrow():
                second = gevent.spawn(pool.borrow)
                began = time.process_time()
                assert not gevent.wait([second], timeout=0.2)
                assert time.process_time() - began < 0.1
                with listener.accept()[0]:
                    pool.restore(second.get())


class TestBadInput:
    @pytest.mark.parametrize(
        ("uri", "complaint"),
        [
            ("redis://localhost:6379", "must begin with tcp://"),
            ("localhost:6379", "must begin with tcp://"),
            ("", "must begin with tcp://"),
            ("tcp://localhost", "has no port"),
            ("tcp://:6379", "has no host"),
            ("tcp://localhost:redis", "malformed"),
            ("tcp://localhost:65536", "malformed"),
            ("tcp://::1:6379", "malformed"),
            ("tls://[::1:6379", "malformed"),
            ("tcp://localhost:6379/0", "has a path"),
            ("tcp://localhost:6379?db=0", "has a query"),
            ("unix:///run/redis.sock?db=0", "has a query"),
            ("unix://", "has no path"),
        ],
    )
    def test_a_bad_uri_is_named_at_once(self, uri, complaint):
        with pytest.raises(ValueError, match=f"{re.escape(repr(uri))}.*{complaint}"):
            URIPool(uri, SocketMaker())

    @pytest.mark.parametrize(
        "uri",
        ["tcp://me:hunter2@localhost:1", "tcp://:hunter2/x@localhost:1", "unix://:hunter2@/run/x"],
    )
    def test_credentials_are_refused_and_not_shown(self, uri):
        with pytest.raises(ValueError) as caught:
            URIPool(uri, SocketMaker())
        assert "hunter2" not in str(caught.value)

    @pytest.mark.parametrize("uri", ["tcp://localhost:1", "unix:///run/x"])
    def test_a_context_is_never_silently_unused(self, certs, uri):
        with pytest.raises(ValueError, match="not a tls:// URI"):
            URIPool(uri, SocketMaker(ssl_context=certs.client_context()))

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("read_timeout", 0),
            ("read_timeout", math.nan),
            ("read_timeout", None),
            ("ssl_context", True),
            ("ssl_context", ssl.SSLContext),
            ("on_connect", b"AUTH"),
        ],
    )
    def test_a_bad_setting_is_named_at_once(self, name, value):
        with pytest.raises((TypeError, ValueError), match=f"{name}.*{re.escape(repr(value))}"):
            SocketMaker(**{name: value})

    def test_spellings_of_one_address_share_a_pool(self):
        router = ConnectionPool(SocketMaker())
        assert router.pool_for(" TCP://LocalHost:6379/\n") is router.pool_for(
            "tcp://localhost:6379"
        )
