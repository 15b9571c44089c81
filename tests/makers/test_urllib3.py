import http.client
import io
import json
import ssl

import gevent
import pytest
import urllib3
from urllib3.exceptions import ProtocolError, ReadTimeoutError

from greenpool import ConnectError, ConnectionPool, ConnectTimeout, URIPool
from greenpool.makers import Urllib3Maker
from tests.recorder import HANG_UP, OK, Recorder, echo, reply
from tests.servers import Tinyproxy
from tests.servers.content import LARGE_JSON, SMALL_BODY, file_content
from tests.support import ScriptedServer, eventually


def ask(connection, path="/", method="GET", body=None, headers=None, **options):
    connection.request(method, path, body, headers, **options)
    return connection.getresponse()


def fetch(pool, *args, **options):
    with pool.connection() as connection:
        return ask(connection, *args, **options).data


@pytest.mark.parametrize("listener", ["url", "https_url"])
def test_hundreds_of_greenlets_share_a_few_connections(nginx, certs, listener):
    def work(number):
        token = None
        try:
            token = pool.borrow(url, timeout=60)
            path = f"/echo-uri/{number}"
            assert ask(token.raw, path).data == path.encode()
            return ask(token.raw, "/connection").data
        finally:
            pool.restore(token)

    url = getattr(nginx, listener)
    with ConnectionPool(Urllib3Maker(verify=certs.ca), max_size=5, connect_timeout=30) as pool:
        serials = {job.get() for job in [gevent.spawn(work, number) for number in range(500)]}
        assert len(serials) <= pool.stats().created <= 5
        assert pool.stats().borrows == 500


def test_the_raw_objects_are_urllib3s(nginx, certs):
    with URIPool(nginx.https_url, Urllib3Maker(verify=certs.ca)) as pool, pool.connection() as raw:
        assert isinstance(raw, urllib3.connection.HTTPConnection)
        assert (raw.host, raw.port) == (nginx.host, nginx.https_port)
        assert raw.is_verified and raw.is_connected
        response = ask(raw, "/cookies")
        assert isinstance(response, urllib3.HTTPResponse)
        assert (response.status, response.reason, response.version) == (200, "OK", 11)
        assert len(response.headers.getlist("Set-Cookie")) == 2
        assert ask(raw).json() == json.loads(SMALL_BODY)


def test_an_origin_has_one_pool_however_it_is_spelt():
    with ConnectionPool(Urllib3Maker()) as pool:
        spellings = ["http://localhost", "HTTP://LOCALHOST:80/a?b", "http://user:pw@localhost/"]
        assert len({pool.pool_for(uri) for uri in spellings}) == 1
        assert pool.pool_for("https://localhost").origin == "https://localhost"


@pytest.mark.parametrize(
    ("path", "content"),
    [("/files/10m", file_content("10m")), ("/chunked", LARGE_JSON), ("/gzip", LARGE_JSON)],
    ids=["counted", "chunked", "gzip"],
)
def test_bodies_can_be_preloaded_or_streamed_on_one_connection(nginx, path, content):
    headers = {"Accept-Encoding": "gzip"}
    with URIPool(nginx.url, Urllib3Maker()) as pool:
        assert fetch(pool, path, headers=headers) == content
        for size in (1000, 100_000):
            with pool.connection() as raw:
                response = ask(raw, path, headers=headers, preload_content=False)
                assert b"".join(response.stream(size, decode_content=True)) == content
            with pool.connection() as raw:
                response = ask(raw, path, headers=headers, preload_content=False)
                parts = [response.read1(size), response.read(size), response.read()]
                assert b"".join(parts) == content
        assert pool.stats().created == 1


@pytest.mark.parametrize(
    "body",
    [b"abc", "abc", bytearray(b"abc"), io.BytesIO(b"abc"), io.StringIO("abc"), [b"a", b"", "bc"]],
    ids=lambda body: type(body).__name__,
)
def test_every_kind_of_body_is_sent(nginx, body):
    with URIPool(nginx.url, Urllib3Maker()) as pool:
        assert fetch(pool, "/upload", "POST", body) == b"3"
        assert pool.stats().idle == 1


def test_the_step_by_step_interface_works(nginx):
    with URIPool(nginx.url, Urllib3Maker()) as pool, pool.connection() as raw:
        raw.putrequest("POST", "/upload")
        raw.putheader("Content-Length", "4")
        raw.endheaders(b"ab")
        raw.send(b"cd")
        assert raw.getresponse().data == b"4"
        with pytest.raises(http.client.ResponseNotReady):
            raw.getresponse()


def test_tls_is_verified_by_default(nginx, certs):
    for url, maker in (
        (nginx.https_url, Urllib3Maker()),
        (nginx.untrusted_url, Urllib3Maker(verify=certs.ca)),
    ):
        with URIPool(url, maker) as pool, pytest.raises(ConnectError) as caught:
            pool.borrow()
        assert isinstance(caught.value.__cause__, ssl.SSLCertVerificationError)
    with URIPool(nginx.untrusted_url, Urllib3Maker(verify=False)) as pool:
        assert fetch(pool) == SMALL_BODY


def test_a_certificate_for_another_name_is_refused(certs):
    with (
        Recorder(tls=certs.server_context(certs.issue("other", "other.test"))) as server,
        URIPool(server.url, Urllib3Maker(verify=certs.ca)) as pool,
        pytest.raises(ConnectError, match="mismatch"),
    ):
        pool.borrow()


def test_each_maker_presents_its_own_client_certificate(nginx, certs):
    for name, maker in (
        (b"client-a", Urllib3Maker(verify=certs.ca, cert=certs.client_a)),
        (b"client-b", Urllib3Maker(verify=certs.client_context(certs.client_b))),
        (b"No required SSL certificate", Urllib3Maker(verify=certs.ca)),
    ):
        with URIPool(nginx.mtls_url, maker) as pool:
            assert name in fetch(pool)


def test_a_proxy_forwards_http_and_tunnels_https_with_its_login(nginx, certs):
    with Tinyproxy(auth=("user", "secret")) as proxy:
        maker = Urllib3Maker(verify=certs.ca, proxy=proxy.url.replace("//", "//user:secret@"))
        with ConnectionPool(maker) as pool:
            for url in (nginx.url, nginx.https_url) * 2:
                assert fetch(pool.pool_for(url), "/echo-uri/a") == b"/echo-uri/a"
                pool.pool_for(nginx.url).retire_all()  # Tinyproxy hangs up without saying so
        forwarded = ["GET", f"{nginx.url}/echo-uri/a"]
        tunnel = ["CONNECT", f"127.0.0.1:{nginx.https_port}"]
        assert [line.split()[:2] for line in proxy.requests()] == [forwarded, tunnel, forwarded]

        maker = Urllib3Maker(verify=certs.ca, proxy=proxy.url.replace("//", "//user:wrong@"))
        with URIPool(nginx.https_url, maker) as pool, pytest.raises(ConnectError) as caught:
            pool.borrow()
        assert "40" in str(caught.value.__cause__) and "wrong" not in str(caught.value)


def test_a_function_can_choose_the_proxy(nginx, tinyproxy, certs):
    before = len(tinyproxy.requests())
    maker = Urllib3Maker(verify=certs.ca, proxy={nginx.https_url: tinyproxy.url}.get)
    with ConnectionPool(maker) as pool:
        for url in (nginx.url, nginx.https_url):
            assert fetch(pool.pool_for(url)) == SMALL_BODY
    assert [line.split()[0] for line in tinyproxy.requests()[before:]] == ["CONNECT"]


def test_a_silent_handshake_ends_at_the_connect_timeout():
    with ScriptedServer(lambda sock: gevent.sleep(60)) as server:
        options = {"connect_timeout": 0.05, "connect_grace": 0}
        pool = URIPool(f"https://127.0.0.1:{server.port}", Urllib3Maker(verify=False), **options)
        with pool, pytest.raises(ConnectTimeout):
            pool.borrow()


def test_reads_time_out_and_a_loan_can_raise_the_limit_for_itself():
    def answer(request):
        return {b"/slow": [lambda: gevent.sleep(0.15), OK], b"/head": [], b"/body": OK[:-1]}[
            request.split()[1]
        ]

    with Recorder(answer) as server, URIPool(server.url, Urllib3Maker(read_timeout=0.05)) as pool:
        with pool.connection() as raw:
            raw.timeout = 30
            assert ask(raw, "/slow").data == b"ok"
        with pytest.raises(TimeoutError), gevent.Timeout(10):
            fetch(pool, "/head")
        with pytest.raises(ReadTimeoutError), pool.connection() as raw:
            raw.timeout = 30
            response = ask(raw, "/body", preload_content=False)
            raw.exchange.set_timeout(0.01)
            response.read()
        assert server.connections[:2] == [1, 1]
        assert pool.stats().size == 0


UNFINISHED = {
    "no getresponse": lambda raw: raw.request("GET", "/files/10m"),
    "unread": lambda raw: ask(raw, "/files/10m", preload_content=False),
    "half read": lambda raw: ask(raw, "/files/10m", preload_content=False).read(100),
    "closed response": lambda raw: ask(raw, "/files/10m", preload_content=False).close(),
    "closed connection": lambda raw: raw.close(),
    "asked to close": lambda raw: ask(raw, headers={"Connection": "close"}),
}


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_exchange_is_never_lent_again(nginx, name):
    with URIPool(nginx.url, Urllib3Maker(), max_size=1) as pool:
        with pool.connection() as raw:
            UNFINISHED[name](raw)
        assert fetch(pool, "/echo-uri/mine") == b"/echo-uri/mine"
        assert pool.stats().created == 2


def test_an_error_after_a_whole_reply_costs_no_connection(nginx):
    with URIPool(nginx.url, Urllib3Maker()) as pool:
        with pytest.raises(KeyError), pool.connection() as raw:
            ask(raw).json()["missing"]
        assert pool.stats().idle == 1


def test_a_connection_never_reconnects_behind_the_pools_back():
    with Recorder() as server, URIPool(server.url, Urllib3Maker()) as pool:
        with pool.connection() as raw:
            ask(raw)
            raw.close()
            with pytest.raises(OSError):
                ask(raw)
            with pytest.raises(ConnectionError, match="borrow another"):
                raw.connect()
        assert server.accepted == 1


def test_a_connection_that_the_server_closed_is_skipped():
    with Recorder(lambda request: [echo(request), HANG_UP]) as server:
        with URIPool(server.url, Urllib3Maker()) as pool:
            for path in ("/a", "/b"):
                assert fetch(pool, path) == path.encode()
                eventually(lambda: not server.open)
        assert server.connections == [1, 2]


def test_a_short_body_is_an_error():
    with (
        Recorder([reply(b"abcdef")[:-1], HANG_UP]) as server,
        URIPool(server.url, Urllib3Maker()) as pool,
        pytest.raises(ProtocolError, match="5 bytes read, 1 more expected"),
    ):
        fetch(pool)


def test_max_header_size_bounds_a_reply(nginx):
    pool = URIPool(nginx.url, Urllib3Maker(max_header_size=400))
    with pool, pytest.raises(http.client.HTTPException, match="max_header_size"):
        fetch(pool, "/headers")


@pytest.mark.parametrize(
    "request_",
    [{"method": "GET\r\n"}, {"path": "/a b"}, {"path": "/\n"}, {"headers": {"X": "a\r\nb: c"}}],
    ids=repr,
)
def test_a_malformed_request_is_refused_before_anything_is_sent(request_):
    with Recorder(echo) as server, URIPool(server.url, Urllib3Maker()) as pool:
        with pytest.raises(ValueError):
            fetch(pool, **request_)
        assert fetch(pool, "/next") == b"/next"
        assert server.connections == [1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: URIPool("ftp://localhost", Urllib3Maker()), "ftp://"),
        (lambda: URIPool("localhost:80", Urllib3Maker()), "http:// or https://"),
        (lambda: URIPool("http://user:secret@localhost:x", Urllib3Maker()), "host or port"),
        (lambda: Urllib3Maker(proxy="socks5://user:secret@localhost"), "socks5://"),
        (lambda: Urllib3Maker(verify="/no/such/file"), "/no/such/file"),
        (lambda: Urllib3Maker(read_timeout=0), "read_timeout"),
    ],
)
def test_bad_input_is_named_at_once(make, message):
    with pytest.raises((ValueError, OSError), match=message) as caught:
        make()
    assert "secret" not in str(caught.value)
