"""Each case runs on stock urllib3 and under the patch, and must come out the same."""

import gzip
import http.client
import io
import pickle
import re
import socket
import ssl
import warnings
from pathlib import Path

import gevent
import pytest
import requests
import urllib3
from gevent.event import Event
from urllib3.util import SKIP_HEADER, Retry

import greenpool
from tests.recorder import HANG_UP, OK, Recorder, echo, reply
from tests.servers.content import LARGE_JSON, file_content
from tests.servers.process import free_port
from tests.support import ScriptedServer, eventually


def kinds(error):
    """The types of an error and of what it wraps, without the parser's own."""
    inner = [getattr(error, "reason", None), *error.args]
    inner = [each for each in inner if isinstance(each, Exception)][:1]
    if isinstance(error, urllib3.exceptions.ProtocolError) and "Connection aborted" not in str(
        error
    ):
        inner = []
    return [type(error), *(kind for each in inner for kind in kinds(each))]


def outcome(case):
    try:
        return case()
    except AssertionError:
        raise
    except Exception as error:
        return kinds(error)


def same(case, *, served=True):
    """Return what ``case`` gives or raises, having checked that the patch makes no difference."""
    __tracebackhide__ = True
    stock = outcome(case)
    with greenpool.patch_urllib3() as patch:
        assert outcome(case) == stock
        assert bool(patch.stats().borrows) is served
    return stock


def pool_for(server, **options):
    return urllib3.connection_from_url(server.url, **{"retries": False, "timeout": 20, **options})


REQUESTS = {
    "GET": lambda: {"method": "GET"},
    "odd target": lambda: {"method": "GET", "url": "/a b/é?q=ü#part"},
    "POST without a body": lambda: {"method": "POST"},
    "DELETE without a body": lambda: {"method": "DELETE"},
    "empty body": lambda: {"method": "GET", "body": b""},
    "bytes": lambda: {"method": "PUT", "body": b"abc"},
    "large bytes": lambda: {"method": "PUT", "body": file_content("1m")},
    "text": lambda: {"method": "POST", "body": "é"},
    "bytearray": lambda: {"method": "POST", "body": bytearray(b"abc")},
    "file": lambda: {"method": "POST", "body": io.BytesIO(b"x" * 40_000)},
    "file of known length": lambda: {
        "method": "POST",
        "body": io.BytesIO(b"x" * 40_000),
        "headers": {"Content-Length": "40000"},
    },
    "pieces of known length": lambda: {
        "method": "POST",
        "body": ["é", b"", bytearray(b"a")],
        "headers": {"Content-Length": "3"},
    },
    "generator": lambda: {"method": "POST", "body": iter([b"a", b"", "b"])},
    "chunked bytes": lambda: {"method": "POST", "body": b"abc", "chunked": True},
    "own length": lambda: {"method": "POST", "body": b"abc", "headers": {"content-length": "3"}},
    "own framing": lambda: {
        "method": "POST",
        "body": b"abc",
        "headers": {"Transfer-Encoding": "chunked"},
    },
    "own defaults": lambda: {
        "method": "GET",
        "headers": {"user-agent": "a", "HOST": "b", "Accept-Encoding": "c"},
    },
    "skipped": lambda: {"method": "GET", "headers": {"User-Agent": SKIP_HEADER}},
    "cannot be skipped": lambda: {"method": "GET", "headers": {"X-A": SKIP_HEADER}},
    "not text": lambda: {"method": "GET", "headers": {b"X-A": b"\xe9", "X-B": 5, "X-C": "é"}},
    "repeated": lambda: {
        "method": "GET",
        "headers": urllib3.HTTPHeaderDict([("X-A", "1"), ("X-A", "2")]),
    },
    "folded": lambda: {"method": "GET", "headers": {"X-A": "1\r\n 2"}},
    "odd name": lambda: {"method": "GET", "headers": {"X A(": "1"}},
    "odd method": lambda: {"method": "propfind"},
    "line break in a value": lambda: {"method": "GET", "headers": {"X-A": "1\r\nX-B: 2"}},
    "line break in a method": lambda: {"method": "GET /\r\n"},
    "beyond Latin-1": lambda: {"method": "GET", "headers": {"X-A": "€"}},
    "no value": lambda: {"method": "GET", "headers": {"X-A": None}},
    "not a body": lambda: {"method": "POST", "body": 5},
}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("name", REQUESTS)
def test_the_same_bytes_are_sent(name):
    def case():
        server.requests.clear()
        with pool_for(server) as pool:
            pool.urlopen(**{"url": "/", **REQUESTS[name]()})
            pool.urlopen("GET", "/next")
        reused.append(len(set(server.connections)) == 1)
        return [request for _, request in server.requests]

    reused = []
    with Recorder() as server:
        same(case)
    assert all(reused[1:])


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
ZIPPED = gzip.compress(LARGE_JSON)
REPLIES = {
    "plain": [OK],
    "empty": [reply(b"")],
    "large": [reply(file_content("1m"))],
    "in pieces": [OK[:10], gevent.idle, OK[10:-1], gevent.idle, OK[-1:]],
    "no content": [b"HTTP/1.1 204 No Content\r\n\r\n"],
    "not modified": [b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n"],
    "after 100": [b"HTTP/1.1 100 Continue\r\n\r\n" + OK],
    "chunked": [CHUNKED + b"3\r\nabc\r\n2;x=y\r\nde\r\n0\r\nTrailer: 1\r\n\r\n"],
    "gzip": [reply(ZIPPED, b"Content-Encoding: gzip")],
    "chunked gzip": [
        CHUNKED[:-2]
        + b"Content-Encoding: gzip\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(ZIPPED), ZIPPED)
    ],
    "bad gzip": [reply(b"not gzip", b"Content-Encoding: gzip")],
    "until close": [b"HTTP/1.0 200 OK\r\n\r\nabc", HANG_UP],
    "asks to close": [reply(b"abc", b"Connection: close"), HANG_UP],
    "repeated fields": [reply(b"", b"Set-Cookie: a=1", b"X-A:  \xe9", b"set-cookie: b=2")],
    "no reason": [b"HTTP/1.1 200\r\nContent-Length: 0\r\n\r\n"],
    "bare line feeds": [b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok"],
    "equal lengths": [reply(b"ok", b"Content-Length: 2")],
    "conflicting lengths": [reply(b"ok", b"Content-Length: 1"), HANG_UP],
    "length and chunks": [CHUNKED[:-2] + b"Content-Length: 99\r\n\r\n2\r\nok\r\n0\r\n\r\n"],
    "rubbish for a length": [b"HTTP/1.1 200 OK\r\nContent-Length: many\r\n\r\nok", HANG_UP],
    "unknown framing": [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: odd\r\n\r\nok", HANG_UP],
    "cut short": [reply(b"abcdefgh")[:-3], HANG_UP],
    "large, cut short": [reply(file_content("1m"))[:-3], HANG_UP],
    "chunks cut short": [CHUNKED + b"3\r\nabc\r\n", HANG_UP],
    "bad chunk": [CHUNKED + b"3\r\nabc\r\nxyz\r\n", HANG_UP],
    "not HTTP": [b"SSH-2.0-OpenSSH\r\n", HANG_UP],
    "nothing": [HANG_UP],
}
READERS = {
    "preloaded": None,
    "read": lambda response: [response.read()],
    "read in parts": lambda response: iter(lambda: response.read(150_000), b""),
    "stream": lambda response: response.stream(4096),
    "stream, decoded": lambda response: response.stream(100_000, decode_content=True),
    "one piece, decoded": lambda response: [response.read(7, decode_content=True), response.read()],
    "lines": iter,
}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("name", REPLIES)
def test_replies_are_read_the_same(name):
    def case():
        return {how: outcome(lambda read=read: fetch(read)) for how, read in READERS.items()}

    def fetch(read):
        with pool_for(server) as pool:
            response = pool.urlopen("GET", "/", preload_content=read is None)
            parts = []
            ending = outcome(lambda: parts.extend(read(response) if read else [response.data]))
            head = (response.status, response.reason, response.version, response.version_string)
            state = ending or (response.tell(), response.length_remaining, response.closed)
            ended = (state, pool.urlopen("GET", "/next").data, ending or response.connection)
            return head, list(response.headers.items()), parts, ended

    with Recorder(lambda request: [OK] if b"/next" in request else REPLIES[name]) as server:
        same(case)


@pytest.mark.parametrize("size", [10, 500_000])
def test_a_short_body_is_kept_in_its_error_or_allowed_on_request(size):
    def case():
        pool = pool_for(server)
        with pytest.raises(urllib3.exceptions.ProtocolError) as caught:
            pool.urlopen("GET", "/")
        cause = caught.value.args[1]
        lax = pool.urlopen("GET", "/", preload_content=False, enforce_content_length=False)
        return type(cause), len(cause.partial), cause.expected, len(b"".join(lax.stream()))

    with Recorder([reply(b"x" * (size + 3))[:-3], HANG_UP]) as server:
        assert same(case) == (http.client.IncompleteRead, size, 3, size)


@pytest.mark.parametrize("size", [2, 5, 7])
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("ending", [[HANG_UP], []], ids=["cut", "silent"])
def test_the_same_pieces_are_read_of_a_body_that_stops_early(size, decode, strict, ending):
    def case():
        pool = pool_for(server, maxsize=1, block=True)
        response = pool.urlopen("GET", "/", preload_content=False, enforce_content_length=strict)
        pieces = []
        if not ending:
            response.connection.sock.settimeout(0.001)
        error = outcome(lambda: pieces.extend(response.stream(size, decode_content=decode)))
        return pieces, error, response.tell(), response.closed, response.connection

    with Recorder([reply(b"0123456789ab")[:-7], *ending]) as server:
        same(case)


@pytest.mark.parametrize("name", ["plain", "empty", "chunked", "gzip"])
@pytest.mark.parametrize("preload", [False, True])
def test_a_response_starts_in_the_state_that_urllib3s_constructor_gives(name, preload):
    def case():
        response = pool_for(server).urlopen("GET", "/", preload_content=preload)
        simple = (int, str, bytes, type(None), urllib3.HTTPHeaderDict)
        objects = {name for name, value in vars(response).items() if not isinstance(value, simple)}
        assert objects <= {
            *("_fp", "_original_response", "_pool", "_connection", "_retries"),
            *("_sock_shutdown", "_decoded_buffer", "_decoder"),
        }, "a mutable attribute may be shared between responses"
        names = vars(urllib3.HTTPResponse()).keys()
        return {name: name in objects or getattr(response, name) for name in names}

    with Recorder(REPLIES[name]) as server:
        assert same(case)["status"] == 200


@pytest.mark.parametrize("spelling", ["close", "Close", "CLOSE"])
def test_a_connection_is_not_used_again_after_asking_for_its_close(spelling, patch, either_path):
    with Recorder() as server, pool_for(server) as pool:
        pool.urlopen("GET", "/", headers={"Connection": spelling})
        pool.urlopen("GET", "/")
    assert server.connections == [1, 2]


def test_a_head_request_has_no_body():
    def case():
        pool = pool_for(server)
        return [pool.request("HEAD", "/").data for _ in range(2)], pool.num_connections

    with Recorder(OK[:-2]) as server:
        assert same(case) == ([b"", b""], 1)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("release", ["at once", "midway"])
def test_a_response_that_was_released_early_can_still_be_read(release):
    def case():
        more.clear()
        pool = pool_for(server)
        options = {"preload_content": False, "release_conn": release == "at once"}
        response = pool.urlopen("POST", "/", **options)
        first = response.read(1)
        response.release_conn()
        gevent.idle()
        more.set()
        return first + response.read()

    more = Event()
    with Recorder([OK[:-1], more.wait, OK[-1:]]) as server:
        assert same(case) == b"ok"


def test_the_socket_is_where_libraries_look_for_it():
    def case():
        response = pool_for(server).urlopen("GET", "/", preload_content=False)
        sock = response._fp.fp.raw._sock
        assert sock is response.connection.sock
        assert response.fileno() == sock.fileno()
        sock.settimeout(0.01)
        return sock.getpeername(), outcome(response.read)

    with Recorder(OK[:-1]) as server:
        assert same(case) == (server.address, [urllib3.exceptions.ReadTimeoutError])


def test_an_upgraded_connection_can_be_taken_over_as_dockers_sdk_does():
    def switch(sock):
        sock.recv(65536)
        sock.sendall(b"HTTP/1.1 101 Upgraded\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
        sock.sendall(sock.recv(100).upper())

    def case():
        headers = {"Connection": "Upgrade", "Upgrade": "tcp"}
        response = requests.post(f"http://127.0.0.1:{server.port}", headers=headers, stream=True)
        raw = response.raw._fp.fp.raw
        raw._sock.sendall(b"hello")
        return response.status_code, isinstance(raw, socket.SocketIO), raw.read(100)

    with ScriptedServer(switch) as server:
        assert same(case) == (101, True, b"HELLO")


def test_chunks_can_be_read_one_by_one_as_dockers_sdk_does():
    def case():
        taken.clear()
        raw = pool_for(server).urlopen("GET", "/", preload_content=False)
        assert raw._fp.chunked
        while data := raw.read(1):
            taken.append(data)
            taken[-1] += raw.read(raw._fp.chunk_left or 0)
        return taken[:]

    taken = []
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    steps = [head + b"5\r\nfi", lambda: eventually(lambda: taken), b"rst\r\n1\r\n2\r\n"]
    with Recorder([*steps, b"5\r\nthird\r\n0\r\n\r\n"]) as server:
        assert same(case) == [b"first", b"2", b"third"]


def test_what_has_arrived_can_be_read_from_the_inner_file_as_sseclient_does():
    def case():
        with pool_for(server).urlopen("GET", "/", preload_content=False) as raw:
            return raw._fp.chunked, raw._fp.code, raw._fp.getcode(), raw._fp.fp.read1(1024)

    with Recorder(b"HTTP/1.1 200 OK\r\n\r\ndata: 1\n\n") as server:
        assert same(case) == (False, 200, 200, b"data: 1\n\n")


@pytest.mark.parametrize("owner", [http.client.HTTPResponse, urllib3.HTTPResponse, None])
def test_a_replaced_read_is_obeyed(owner, monkeypatch):
    def shout(target):
        read = target.read
        monkeypatch.setattr(target, "read", lambda *args, **named: read(*args, **named).upper())

    def case():
        response = requests.get(server.url, stream=True)
        if owner is None:
            shout(response.raw)
        return response.content

    if owner is not None:
        shout(owner)
    with Recorder() as server:
        assert same(case) == b"OK"


def test_a_body_is_still_decoded_after_its_encoding_header_is_removed():
    def case():
        response = pool_for(server).urlopen("GET", "/", preload_content=False)
        nothing = response.read(0)
        del response.headers["Content-Encoding"]
        return nothing + response.read()

    with Recorder(REPLIES["gzip"]) as server:
        assert same(case) == gzip.decompress(ZIPPED)


def test_a_replaced_stream_is_obeyed(monkeypatch):
    monkeypatch.setattr(urllib3.HTTPResponse, "stream", lambda self, *args, **named: [b"own"])
    with Recorder() as server:
        assert same(lambda: requests.get(server.url).content) == b"own"


def test_a_replaced_response_constructor_is_obeyed(monkeypatch):
    def lax(self, **named):
        construct(self, **named | {"enforce_content_length": False})

    construct = urllib3.HTTPResponse.__init__
    monkeypatch.setattr(urllib3.HTTPResponse, "__init__", lax)
    with Recorder([OK[:-1], HANG_UP]) as server:
        assert same(lambda: requests.get(server.url).content) == b"o"


@pytest.mark.parametrize("name", ["plain", "chunked"])
def test_a_wrapper_around_the_bodys_file_sees_every_read(name):
    class Spy:
        def __init__(self, file):
            self.file, self.seen = file, b""

        def __getattr__(self, name):
            return getattr(self.file, name)

        def read(self, *size):
            self.seen += (data := self.file.read(*size))
            return data

    with Recorder(REPLIES[name]) as server, greenpool.patch_urllib3():
        response = pool_for(server).urlopen("GET", "/", preload_content=False)
        response._fp = spy = Spy(response._fp)
        assert b"".join(response.stream()) == spy.seen != b""
        assert spy.fp is None


def test_shutdown_ends_a_read_in_another_greenlet():
    def case():
        response = pool_for(server).urlopen("GET", "/", preload_content=False)
        gevent.spawn(response.shutdown)
        return response.read()

    with Recorder(b"HTTP/1.0 200 OK\r\n\r\n") as server:
        assert same(case) in (b"", [urllib3.exceptions.ProtocolError])


def test_retries_and_redirects_run_their_course():
    def answer(request):
        return {
            1: [HANG_UP],
            2: reply(b"busy", status=b"503 Busy"),
            3: reply(b"moved", b"Location: /there", status=b"303 See Other"),
        }.get(len(server.requests)) or echo(request)

    def case():
        server.requests.clear()
        retries = Retry(3, status_forcelist=[503])
        pool = pool_for(server, retries=retries, maxsize=1, block=True)
        response = pool.urlopen("PUT", "/", b"body")
        history = [(step.status, type(step.error)) for step in response.retries.history]
        return response.data, history, pool.num_requests, pool.num_connections

    with Recorder(answer) as server:
        assert same(case)[0] == b"/there"


def test_a_refused_connect_has_the_same_error_and_message():
    def case():
        with pytest.raises(requests.ConnectionError) as caught:
            requests.get(url)
        return kinds(caught.value), re.sub("0x[0-9a-f]+|<[a-z_.3]+", "", str(caught.value))

    url = f"http://127.0.0.1:{free_port()}"
    assert urllib3.exceptions.NewConnectionError in same(case)[0]


def test_a_connect_timeout_can_be_pickled_as_task_queues_do(monkeypatch):
    def time_out(*args, **named):
        raise TimeoutError

    def case():
        with pytest.raises(requests.ConnectTimeout) as caught:
            requests.get(url, timeout=5)
        reason = pickle.loads(pickle.dumps(caught.value)).args[0].reason
        return type(reason), type(reason.args[0]), vars(reason.args[0]).keys(), reason.args[1]

    url = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setattr(urllib3.util.connection, "create_connection", time_out)
    assert same(case)[0] is urllib3.exceptions.ConnectTimeoutError


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (urllib3.connection.HTTPSConnection, "connect"),
        (urllib3.connection, "ssl_wrap_socket"),
        (urllib3.connection, "_ssl_wrap_socket_and_match_hostname"),
        (ssl.SSLContext, "wrap_socket"),
        (None, "wrap_socket"),
    ],
)
def test_a_hook_on_the_handshake_runs_on_stock_code(nginx, certs, monkeypatch, owner, name):
    def hook(*args, **named):
        seen.append(type(named.get("ssl_context")))
        return original(*args, **named)

    def case():
        seen.clear()
        urllib3.PoolManager(ssl_context=context).request("GET", nginx.https_h1_url)
        return seen[:]

    seen, context = [], certs.client_context()
    original = getattr(owner or context, name)
    monkeypatch.setattr(owner or context, name, hook)
    assert len(same(case, served=False)) == 1


@pytest.mark.parametrize("name", ["_get_conn", "_put_conn"])
def test_a_hook_on_the_queue_sees_every_connection(name, monkeypatch):
    def hook(pool, *args, **kwargs):
        calls.append(name)
        return stock(pool, *args, **kwargs)

    calls, stock = [], getattr(urllib3.HTTPConnectionPool, name)
    monkeypatch.setattr(urllib3.HTTPConnectionPool, name, hook)
    with Recorder() as server:
        assert same(lambda: requests.get(server.url).text, served=False) == "ok"
    assert len(calls) == 2


def test_a_replaced_resolver_is_obeyed(monkeypatch):
    def resolve(host, *args):
        if host != "found.test":
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return real("127.0.0.1", *args)

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with Recorder(lambda request: reply(request.split()[4])) as server:
        found = same(lambda: requests.get(f"http://found.test:{server.port}").text)
        lost = same(lambda: requests.get(f"http://lost.test:{server.port}"))
    assert found == f"found.test:{server.port}"
    assert urllib3.exceptions.NameResolutionError in lost


@pytest.mark.parametrize(
    ("scheme", "steps", "error"),
    [
        ("http", b"", requests.ReadTimeout),
        ("http", OK[:-1], requests.ConnectionError),
        ("https", b"", requests.ReadTimeout),
    ],
    ids=["head", "body", "handshake"],
)
def test_silence_times_out_the_same(scheme, steps, error):
    def answer(sock):
        sock.recv(65536)
        sock.sendall(steps)
        gevent.sleep(60)

    with ScriptedServer(answer) as server:
        url = f"{scheme}://127.0.0.1:{server.port}"
        assert same(lambda: requests.get(url, timeout=0.2))[0] is error


def test_socket_options_and_the_source_address_apply():
    def case():
        options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)]
        pool = pool_for(server, socket_options=options, source_address=("127.0.0.1", free_port()))
        response = pool.urlopen("GET", "/", preload_content=False)
        sock = response.connection.sock
        nagle = (socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert sock.getsockname() == pool.conn_kw["source_address"]
        return sock.getsockopt(*options[0][:2]), sock.getsockopt(*nagle)

    with Recorder() as server:
        assert same(case) == (0, 0)


def tls_cases(certs):
    trusted = {"ca_certs": certs.ca}
    return {
        "trusted": ("https_h1_url", trusted, True),
        "unknown authority": ("untrusted_url", trusted, False),
        "the system's authorities": ("https_h1_url", {}, False),
        "unverified": ("untrusted_url", {"cert_reqs": "CERT_NONE"}, True),
        "authority as text": ("https_h1_url", {"ca_cert_data": Path(certs.ca).read_text()}, True),
        "missing file": ("https_h1_url", {"ca_certs": f"{certs.ca}.missing"}, False),
        "other name": ("https_h1_url", {**trusted, "server_hostname": "other.test"}, False),
        "asserted name": ("https_h1_url", {**trusted, "assert_hostname": "other.test"}, False),
        "any name": (
            "https_h1_url",
            {**trusted, "server_hostname": "other.test", "assert_hostname": False},
            True,
        ),
        "wrong fingerprint": ("https_h1_url", {**trusted, "assert_fingerprint": "00" * 32}, False),
        "TLS 1.2": ("https_url", {**trusted, "ssl_maximum_version": ssl.TLSVersion.TLSv1_2}, True),
        "own context": ("https_url", {"ssl_context": certs.client_context()}, True),
        "own context, unknown": ("untrusted_url", {"ssl_context": certs.client_context()}, False),
        "client certificate": (
            "mtls_url",
            {**trusted, "cert_file": certs.client_a.cert, "key_file": certs.client_a.key},
            True,
        ),
        "no client certificate": ("mtls_url", trusted, True),
    }


def test_tls_settings_have_the_same_effect_in_any_order(nginx, certs):
    def fetch(url, options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", urllib3.exceptions.InsecureRequestWarning)
            warnings.simplefilter("ignore", ResourceWarning)
            pool = urllib3.connection_from_url(getattr(nginx, url), retries=False, **options)
            response = pool.urlopen("GET", "/", preload_content=False)
        sock = response._fp.fp.raw._sock
        return sock.version(), sock.selected_alpn_protocol(), response.data, len(caught)

    def case():
        cases = list(tls_cases(certs).items())
        return [
            (name, works, outcome(lambda url=url, options=options: fetch(url, options)))
            for name, (url, options, works) in (*cases, *reversed(cases))
        ]

    for name, works, result in same(case):
        assert isinstance(result, tuple) is works, name


@pytest.mark.parametrize("target", ["url", "https_h1_url", "untrusted_url"])
def test_a_proxy_is_used_the_same(nginx, tinyproxy, certs, target):
    def case():
        before = len(tinyproxy.requests())
        with requests.Session() as session:
            options = {"proxies": {"all": tinyproxy.url}, "verify": certs.ca}
            url = f"{getattr(nginx, target)}/echo-uri/a"
            texts = [session.get(url, **options).text]
            if target == "url":
                session.close()  # Tinyproxy hangs up without saying so
            texts.append(session.get(url, **options).text)
        return texts, set(tinyproxy.requests()[before:])

    result = same(case)
    if target == "untrusted_url":
        assert result[0] is requests.exceptions.SSLError
    else:
        assert result[0] == ["/echo-uri/a"] * 2


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_is_down_or_says_no_is_a_proxy_error(scheme):
    def through(proxy):
        return requests.get(f"{scheme}://127.0.0.1:{server.port}", proxies={"all": proxy})

    with Recorder(reply(b"", status=b"407 Who")) as server:
        down = f"http://127.0.0.1:{free_port()}"
        assert same(lambda: through(down))[0] is requests.exceptions.ProxyError
        same(lambda: through(server.url).status_code)


def test_tls_runs_inside_a_proxys_tls(nginx, certs):
    def relay(source, sink):
        try:
            while data := source.recv(65536):
                sink.sendall(data)
        except OSError:
            pass

    def tunnel(sock):
        assert sock.recv(65536).startswith(b"CONNECT 127.0.0.1:%d" % nginx.https_h1_port)
        with socket.create_connection((nginx.host, nginx.https_h1_port)) as upstream:
            sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            back = gevent.spawn(relay, upstream, sock)
            try:
                relay(sock, upstream)
            finally:
                back.kill()

    def case():
        manager = urllib3.ProxyManager(f"https://127.0.0.1:{proxy.port}", ca_certs=certs.ca)
        pool = manager.connection_from_url(nginx.https_h1_url)
        bodies = [pool.request("GET", "/files/1m").data for _ in range(2)]
        return bodies == [file_content("1m")] * 2, pool.num_connections

    with ScriptedServer(tunnel, certs.server_context()) as proxy:
        assert same(case) == (True, 1)


def test_a_session_keeps_cookies_and_streams_lines(nginx):
    def case():
        with requests.Session() as session:
            first = session.get(f"{nginx.url}/cookies")
            streamed = session.get(f"{nginx.url}/chunked", stream=True)
            return (
                dict(first.cookies),
                session.get(f"{nginx.url}/cookies").text,
                list(streamed.iter_lines()) == [LARGE_JSON],
                session.get(f"{nginx.url}/gzip").content == LARGE_JSON,
                [step.status_code for step in session.get(f"{nginx.url}/redirect").history],
            )

    assert same(case) == ({"first": "1", "second": "2"}, "first=1; second=2", True, True, [302])


def test_a_manager_drops_the_pool_that_was_used_longest_ago():
    def case():
        manager = urllib3.PoolManager(num_pools=2)
        for port in (1, 2, 1, 3):
            manager.connection_from_host("127.0.0.1", port)
        return sorted(key.key_port for key in manager.pools.keys())  # noqa: SIM118

    assert same(case, served=False) == [1, 3]


def test_the_queues_size_shows_how_many_connections_are_in_use():
    def case():
        def look():
            return pool.pool.qsize(), pool.pool.empty(), pool.pool.maxsize

        with pool_for(server, maxsize=2) as pool:
            seen, responses = [look()], []
            for _ in range(2):
                responses.append(pool.urlopen("GET", "/", preload_content=False))
                seen.append(look())
            for response in responses:
                response.read()
            seen.append(look())
        return seen, pool.pool

    with Recorder() as server:
        assert same(case) == ([(2, False, 2), (1, False, 2), (0, True, 2), (2, False, 2)], None)


def test_a_closed_pool_refuses_requests():
    def case():
        with pool_for(server) as pool:
            pool.urlopen("GET", "/")
        pool.urlopen("GET", "/")

    with Recorder() as server:
        assert same(case) == [urllib3.exceptions.ClosedPoolError]


def test_debugging_output_is_still_printed(monkeypatch, capsys):
    def case():
        pool_for(server).urlopen("GET", "/")
        return capsys.readouterr().out

    monkeypatch.setattr(http.client.HTTPConnection, "debuglevel", 1)
    with Recorder() as server:
        assert "send: b'GET / HTTP/1.1" in same(case)


class OwnConnection(urllib3.connection.HTTPConnection):
    pass


class OwnClassPool(urllib3.HTTPConnectionPool):
    ConnectionCls = OwnConnection


class OwnMakerPool(urllib3.HTTPConnectionPool):
    def _new_conn(self):
        return OwnConnection(self.host, self.port)


@pytest.mark.parametrize("kind", [OwnClassPool, OwnMakerPool])
def test_a_custom_connection_class_stays_on_stock_code(kind):
    def case():
        pool = kind(*server.address, maxsize=1, block=True, retries=1)
        response = pool.urlopen("GET", "/", preload_content=False, pool_timeout=5)
        return type(response.connection), response.data, pool.pool.qsize()

    with Recorder(lambda _: [HANG_UP] if len(server.requests) % 2 else OK) as server:
        assert same(case, served=False) == (OwnConnection, b"ok", 1)


def test_a_replaced_context_factory_is_obeyed(nginx, certs, monkeypatch):
    def old_fashioned(**settings):
        return real(**{**settings, "ssl_maximum_version": ssl.TLSVersion.TLSv1_2})

    def version():
        manager = urllib3.PoolManager(ca_certs=certs.ca)
        with manager.request("GET", nginx.https_h1_url, preload_content=False) as response:
            return response.connection.sock.version()

    assert same(version) == "TLSv1.3"
    real = urllib3.connection.create_urllib3_context
    monkeypatch.setattr(urllib3.connection, "create_urllib3_context", old_fashioned)
    assert same(version) == "TLSv1.2"


def test_a_context_that_makes_its_own_sockets_stays_on_stock_code(nginx, certs):
    class Own(ssl.SSLContext):
        def wrap_socket(self, *args, **kwargs):
            wrapped.append(kwargs["server_hostname"])
            return super().wrap_socket(*args, **kwargs)

    def case():
        options = {"ssl_context": Own(ssl.PROTOCOL_TLS_CLIENT), "ca_certs": certs.ca}
        with urllib3.PoolManager(**options) as manager:
            return manager.request("GET", nginx.https_h1_url).status

    wrapped = []
    assert same(case, served=False) == 200
    assert wrapped == ["127.0.0.1"] * 2


@pytest.mark.usefixtures("either_path")
def test_an_upload_is_finished_after_an_early_401_and_its_connection_kept_as_ntlm_needs():
    def challenge(sock):
        with sock.makefile("rb") as file:
            for status in (b"401 Who", b"200 OK"):
                list(iter(file.readline, b"\r\n"))
                sock.sendall(reply(b"", status=status))
                gevent.sleep(0.01)
                file.read(len(body))

    def case():
        with requests.Session() as session:
            url = f"http://127.0.0.1:{server.port}"
            return [session.put(url, body).status_code for _ in range(2)]

    body = file_content("10m")
    with ScriptedServer(challenge) as server:
        assert same(case) == [401, 200]


def test_a_client_certificate_can_be_asked_for_during_an_upload(certs):
    def ask_late(sock):
        with sock.makefile("rb") as file:
            list(iter(file.readline, b"\r\n"))
            sock.verify_client_post_handshake()
            sock.do_handshake()
            gevent.sleep(0.01)
            sock.sendall(reply(b"%d" % len(file.read(len(body)))))
            file.read(1)

    def case():
        url = f"https://127.0.0.1:{server.port}"
        return requests.post(url, body, verify=certs.ca, cert=tuple(certs.client_a)).text

    body, context = file_content("10m"), certs.server_context()
    context.load_verify_locations(certs.ca)
    context.verify_mode, context.post_handshake_auth = ssl.CERT_REQUIRED, True
    with ScriptedServer(ask_late, context) as server:
        assert same(case) == str(len(body))
