"""What programs gain from the patch."""

import gc
import io
import os
import random
import socket
import ssl
import struct
from contextlib import suppress

import gevent
import pytest
import requests
import urllib3
from gevent.event import Event
from urllib3.exceptions import ConnectTimeoutError, EmptyPoolError, ReadTimeoutError

import greenpool
from tests.recorder import HANG_UP, OK, Recorder, echo, reply
from tests.servers.content import file_content
from tests.servers.process import free_port
from tests.support import ScriptedServer, eventually, open_descriptors

both_paths = pytest.mark.usefixtures("either_path")


def capped(url, size=1, **options):
    return urllib3.connection_from_url(url, maxsize=size, block=True, retries=False, **options)


def run_all(jobs):
    return [job.value for job in gevent.joinall(jobs, raise_error=True) and jobs]


def test_without_block_nobody_queues_and_the_surplus_is_kept(patch, caplog):
    def answer(request):
        wave = -(-len(server.requests) // 30) * 30
        eventually(lambda: len(server.requests) >= wave)
        return OK

    with Recorder(answer) as server:
        pool = urllib3.connection_from_url(server.url, maxsize=2)
        for _ in range(2):
            run_all([gevent.spawn(pool.request, "GET", "/") for _ in range(30)])
        assert server.accepted == patch.stats().idle == patch.stats().created == 30
    assert not caplog.records


def test_without_block_a_failed_connect_is_reported_while_other_connections_are_busy(patch):
    with Recorder(OK[:-1]) as server:
        pool = urllib3.connection_from_url(server.url, retries=False)
        held = pool.request("GET", "/", preload_content=False)
        pool.port = free_port()
        with pytest.raises(urllib3.exceptions.NewConnectionError):
            pool.request("GET", "/")
        held.close()
    stats = patch.stats()
    assert (stats.created, stats.closed, stats.connect_failures, stats.size) == (1, 1, 1, 0)


def test_with_block_the_cap_is_exact_and_callers_take_turns(patch):
    def work(number):
        for _ in range(10):
            assert pool.request("GET", f"/{number}").data == b"/%d" % number
            turns.append(number)

    gc.collect()  # stock urllib3's finalizer can yield, which would reorder the arrivals
    turns = []
    with Recorder(echo) as server:
        pool = capped(server.url)
        held = pool.request("GET", "/", preload_content=False)
        jobs = [gevent.spawn(work, number) for number in range(20)]
        eventually(lambda: patch.stats().waiting == 20)
        held.read()
        run_all(jobs)
        assert server.accepted == 1
    assert turns == list(range(20)) * 10


def test_with_block_the_requests_timeout_bounds_the_wait(patch):
    with Recorder(OK[:-1]) as server, requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=1, pool_block=True))
        with session.get(server.url, stream=True), pytest.raises(requests.ConnectTimeout):
            session.get(server.url, timeout=0.02)
        assert server.accepted == 1
    assert patch.stats().borrow_timeouts == 1


@pytest.mark.parametrize("seconds", [0, 0.01])
def test_pool_timeout_fails_only_on_a_full_pool(patch, seconds):
    def hold():
        return pool.urlopen("GET", "/", preload_content=False, pool_timeout=seconds)

    with Recorder(OK[:-1]) as server:
        pool = capped(server.url, 60)
        held = run_all([gevent.spawn(hold) for _ in range(60)])
        with pytest.raises(EmptyPoolError):
            hold()
        held.pop().close()
        assert hold().status == 200


def test_time_in_the_queue_counts_against_a_total_timeout(patch):
    with Recorder(OK[:-1]) as server:
        pool = capped(server.url)
        gevent.spawn_later(0.1, pool.urlopen("GET", "/", preload_content=False).close)
        response = pool.urlopen("GET", "/", preload_content=False, timeout=urllib3.Timeout(30))
        assert response.connection.sock.gettimeout() < 29.95


def test_the_patchs_options_can_cap_the_queue_and_the_wait():
    options = {"max_size": 1, "max_waiters": 1, "borrow_timeout": 0.05}
    with greenpool.patch_urllib3(**options) as patch, Recorder(OK[:-1]) as server:
        pool = urllib3.connection_from_url(server.url, retries=False)
        with pool.request("GET", "/", preload_content=False):
            waiter = gevent.spawn(pytest.raises, ConnectTimeoutError, pool.request, "GET", "/")
            gevent.sleep(0)
            assert patch.stats().waiting == 1
            with pytest.raises(urllib3.exceptions.NewConnectionError, match="max_waiters=1"):
                pool.request("GET", "/")
            assert "no connection after" in str(waiter.get().value)


def test_there_is_keepalive_but_no_new_read_timeout(patch):
    with Recorder() as server:
        response = requests.get(server.url, stream=True)
        sock = response.raw.connection.sock
        assert sock.gettimeout() is None
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@both_paths
def test_read_timeout_covers_only_requests_that_have_none():
    def answer(request):
        return [lambda: gevent.sleep(0.15), OK] if b"/slow" in request else []

    with greenpool.patch_urllib3(read_timeout=0.05), Recorder(answer) as server:
        pool = capped(server.url)
        with pytest.raises(ReadTimeoutError, match=r"read timeout=0\.05"):
            pool.urlopen("POST", "/silent")
        assert pool.urlopen("POST", "/slow", timeout=30).data == b"ok"


@pytest.mark.parametrize("drip", [False, True], ids=["silent", "dripping"])
def test_a_handshake_that_never_ends_is_bounded(drip):
    def stall(sock):
        sock.recv(65536)
        sock.sendall(b"\x16\x03\x03\x40\x00" * drip)
        while drip:
            sock.sendall(b"\0")
            gevent.sleep(0.01)
        sock.recv(1)

    with greenpool.patch_urllib3(connect_timeout=0.2) as patch, ScriptedServer(stall) as server:
        with pytest.raises(requests.Timeout), gevent.Timeout(30):
            requests.get(f"https://127.0.0.1:{server.port}", verify=False)
        eventually(lambda: server.accepted and not server.open)
        assert (patch.stats().connect_timeouts, patch.stats().size) == (1, 0)


@both_paths
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
def test_kills_and_timeouts_lose_no_slot_and_cross_no_reply(patch, nginx, certs, secure):
    def call(path):
        response = pool.urlopen("PUT", path, preload_content=rng.random() < 0.5)
        assert response.data == path.encode()

    def work(number):
        for turn in range(30):
            path = f"/echo-uri/{number}/{turn}"
            if turn % 2:
                with gevent.Timeout(rng.uniform(0.001, 0.004), False):
                    call(path)
            else:
                job = gevent.spawn(call, path)
                for _ in range(rng.randrange(4)):
                    gevent.sleep(rng.choice([0, 0.001]))
                job.kill(block=False)
                job.kill()
        call(f"/echo-uri/{number}")

    rng = random.Random(1)
    gc.collect()
    gevent.idle()
    before = open_descriptors()
    pool = capped(nginx.https_h1_url, 3, ca_certs=certs.ca) if secure else capped(nginx.url, 3)
    run_all([gevent.spawn(work, number) for number in range(8)])
    held = [pool.urlopen("GET", "/", preload_content=False, pool_timeout=10) for _ in range(3)]
    with pytest.raises(EmptyPoolError):
        pool.urlopen("GET", "/", pool_timeout=0)
    assert all(response.data for response in held)
    pool.close()
    assert patch.stats().size == patch.stats().reclaimed == 0
    eventually(lambda: open_descriptors() <= before)


def drop_in_a_cycle(holder):
    holder.append(holder)


def drop_a_stream(holder):
    stream = holder[0].stream(10)
    next(stream)


ENDINGS = {
    "closed": lambda holder: holder[0].close(),
    "released twice": lambda holder: [holder[0].release_conn() for _ in range(2)],
    "dropped": lambda holder: None,
    "dropped in a cycle": drop_in_a_cycle,
    "dropped while streaming": drop_a_stream,
}


@both_paths
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_unread_response_gives_its_slot_back_and_leaves_nothing_behind(patch, ending):
    unfinished = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n14\r\n" + b"x" * 20
    with Recorder(lambda request: unfinished if b"/big" in request else echo(request)) as server:
        pool = capped(server.url)
        ENDINGS[ending]([pool.urlopen("POST", "/big", preload_content=False)])
        gc.collect()
        assert pool.urlopen("GET", "/next", pool_timeout=20).data == b"/next"
        assert server.connections == [1, 2]
        assert (patch.stats().size, patch.stats().borrowed) == (1, 0)
        eventually(lambda: server.open == 1)


def test_closing_a_finished_response_does_not_touch_the_next_borrower(patch):
    more = Event()
    with Recorder(
        lambda request: [OK[:-1], more.wait, b"k"] if b"/second" in request else OK
    ) as server:
        pool = capped(server.url)
        first = pool.urlopen("GET", "/1", preload_content=False)
        first.release_conn()
        second = pool.urlopen("GET", "/second", preload_content=False)
        assert first.read(1) == b"o"
        first.close()
        more.set()
        assert second.data == b"ok"
        assert server.connections == [1, 1]


@both_paths
def test_dead_and_old_connections_are_replaced():
    with greenpool.patch_urllib3(max_lifetime=0.05), Recorder() as server:
        pool = capped(server.url)
        eventually(lambda: pool.urlopen("POST", "/") and server.accepted == 3)
    with greenpool.patch_urllib3(), Recorder([OK, HANG_UP]) as server:
        pool = capped(server.url)
        for _ in range(3):
            assert pool.urlopen("POST", "/").data == b"ok"
            eventually(lambda: not server.open)


def test_a_body_that_belies_its_length_retires_the_connection(patch, nginx):
    pool = capped(nginx.url)
    assert pool.urlopen("POST", "/", io.BytesIO(b"ab"), {"Content-Length": "9"}).status == 200
    assert pool.urlopen("GET", "/echo-uri/next").data == b"/echo-uri/next"
    assert patch.stats().created == 2


def test_a_closed_or_dropped_session_closes_its_connections(patch):
    with Recorder() as server:
        closed, dropped = requests.Session(), requests.Session()
        closed.get(server.url)
        dropped.get(server.url)
        assert server.open == 2
        closed.close()
        del dropped
        eventually(lambda: not server.open)
    assert patch.stats().borrows == 2


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_makes_its_own_connections_and_harms_none(patch, nginx, certs, secure):
    url = nginx.https_h1_url if secure else nginx.url
    session = requests.Session()

    def serials():
        return {
            get(f"{url}/connection", verify=certs.ca).text for get in (session.get, requests.get)
        }

    streamed = session.get(f"{url}/files/10m", stream=True, verify=certs.ca)
    mine = serials()
    if not (child := os.fork()):
        status = 1
        try:
            fresh = patch.stats().borrows == 0 and not serials() & mine
            streamed.close()
            session.close()
            patch.undo()
            status = int(not fresh)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert serials() == mine
    assert streamed.content == file_content("10m")


def test_certificates_are_loaded_once_and_again_when_they_change(
    patch, nginx, certs, tmp_path, monkeypatch
):
    def counting(context, *args):
        loads.append(args[0])
        return real(context, *args)

    loads, real = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", counting)
    bundle = tmp_path / "bundle.pem"
    bundle.write_bytes(certs.directory.joinpath("ca.pem").read_bytes())
    for _ in range(5):
        requests.Session().get(nginx.https_h1_url, verify=str(bundle))
    assert loads == [str(bundle)]
    bundle.write_bytes(certs.directory.joinpath("client-a.pem").read_bytes())
    with pytest.raises(requests.exceptions.SSLError):
        requests.Session().get(nginx.https_h1_url, verify=str(bundle))


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_one_requests_laxity_never_reaches_another_on_the_same_pool(patch, nginx):
    def verified():
        with pytest.raises(requests.exceptions.SSLError):
            session.get(nginx.untrusted_url)

    # requests gives both the same pool, and then switches that pool's verification off or on.
    def unverified():
        assert session.send(request, verify=None).ok

    session = requests.Session()
    request = requests.Request("GET", nginx.untrusted_url).prepare()
    run_all([gevent.spawn(call) for call in (verified, unverified) * 3])
    unverified()
    verified()


@pytest.mark.parametrize("value", ["close", "Close", "TE, close"])
def test_a_connection_that_was_asked_to_close_is_not_used_again(patch, value):
    with Recorder() as server:
        pool = capped(server.url, headers={"Connection": value})
        assert [pool.request("GET", "/").data for _ in range(2)] == [b"ok", b"ok"]
        assert server.connections == [1, 2]


@both_paths
@pytest.mark.parametrize("timeout", [30, (None, 30)])
def test_read_timeout_does_not_cut_an_upload_that_has_a_longer_one(timeout):
    def slow_reader(sock):
        with sock.makefile("rb") as file:
            list(iter(file.readline, b"\r\n"))
            gevent.sleep(0.15)
            file.read(len(file_content("10m")))
            sock.sendall(OK)

    with greenpool.patch_urllib3(read_timeout=0.05), ScriptedServer(slow_reader) as server:
        url = f"http://127.0.0.1:{server.port}"
        response = requests.put(url, file_content("10m"), timeout=timeout, stream=True)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # it would fire on a peer that is not reading
            sock = response.raw.connection.sock
            assert not sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
        assert response.text == "ok"


@both_paths
@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("PUT", 200), ("POST", 408)])
def test_a_408_on_a_used_connection_has_an_idempotent_request_sent_again(patch, method, status):
    goodbye = [reply(b"", status=b"408 Timeout"), HANG_UP]
    with Recorder(lambda _: goodbye if len(server.requests) == 2 else OK) as server:
        pool = capped(server.url)
        pool.urlopen("GET", "/")
        assert pool.urlopen(method, "/", b"x").status == status
    assert server.connections == ([1, 1, 2] if status == 200 else [1, 1])


@both_paths
@pytest.mark.parametrize(
    "last", [reply(b"", status=b"421 Misdirected"), reply(b"", b"Keep-Alive: timeout=0")]
)
def test_a_connection_that_the_server_has_warned_of_is_not_used_again(patch, last):
    with Recorder(last) as server:
        pool = capped(server.url)
        for _ in range(2):
            pool.urlopen("POST", "/")
    assert server.connections == [1, 2]


@both_paths
@pytest.mark.parametrize("reset", [False, True], ids=["closed", "reset"])
def test_a_reset_does_not_pass_for_the_end_of_a_tls_body(patch, certs, reset):
    def answer(sock):
        sock.recv(65536)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\nhalf")
        heard.wait()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

    heard = Event()
    with ScriptedServer(answer, certs.server_context()) as server:
        response = requests.get(f"https://127.0.0.1:{server.port}", verify=certs.ca, stream=True)
        heard.set()
        if reset:
            with pytest.raises(requests.RequestException):
                list(response)
        else:
            assert response.content == b"half"


def test_a_call_leaves_the_alpn_list_of_the_callers_context_alone(patch, nginx, certs):
    context = certs.client_context()
    context.set_alpn_protocols(["h2"])
    assert urllib3.PoolManager(ssl_context=context).request("GET", nginx.https_url).status == 200
    plain = socket.create_connection((nginx.host, nginx.https_port))
    with context.wrap_socket(plain, server_hostname=nginx.host) as own:
        assert own.selected_alpn_protocol() == "h2"


def test_an_upload_that_never_has_to_wait_lets_other_greenlets_run(patch):
    def pieces():
        other = gevent.spawn(lambda: None)
        for _ in range(5000):
            if other.dead:
                return
            stall(0.001)
            yield b"x"
        raise AssertionError("nobody else ran")

    stall = gevent.monkey.get_original("time", "sleep")
    with Recorder() as server:
        assert requests.post(server.url, pieces()).ok


@pytest.mark.parametrize("deadline", ["total", "gevent.Timeout"])
def test_with_block_callers_who_cannot_finish_in_time_are_passed_over(patch, deadline):
    def call():
        total, outer = (0.2, None) if deadline == "total" else (None, 0.2)
        with suppress(urllib3.exceptions.TimeoutError), gevent.Timeout(outer, False):
            pool.urlopen("GET", "/", timeout=urllib3.Timeout(total))

    def offer_one_more():
        callers.append(gevent.spawn(call))
        return patch.stats().passed_over

    callers = []
    with Recorder([lambda: gevent.sleep(0.03), OK]) as server:
        pool = capped(server.url)
        eventually(offer_one_more)
        run_all(callers)
