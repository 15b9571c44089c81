import gc
import json
import ssl
from base64 import b64encode

import gevent
import pytest
import requests
import trustme
from gevent import socket
from gevent.event import Event
from gevent.pool import Group
from gevent.pywsgi import WSGIServer
from geventhttpclient.client import HTTPClientPool
from locust import FastHttpUser, HttpUser, constant, task
from locust.env import Environment
from locust.exception import LocustError, RescheduleTask, ResponseError, StopTest
from urllib3 import PoolManager

from greenpool.http import InvalidRequest
from greenpool.integrations.locust import WAIT_ROW, GreenpoolSession, GreenpoolUser, LocustResponse
from tests.servers.content import LARGE_JSON, SMALL_BODY, file_content
from tests.servers.process import free_port
from tests.servers.replicas import Replicas
from tests.support import ScriptedServer, eventually, open_descriptors


def on(*peers):
    """Run a test on GreenpoolUser, and on ``peers``."""
    return pytest.mark.parametrize("base", [GreenpoolUser, *peers])


every_user = on(HttpUser, FastHttpUser)
like_http_user = on(HttpUser)
like_fast_http_user = on(FastHttpUser)


class Site:
    """Echoes requests. ``/hold`` and the end of ``/drip`` wait for ``release``."""

    def __init__(self):
        self.release = Event()
        self.held = 0

    def __call__(self, environ, start_response):
        path = environ["PATH_INFO"]
        body = environ["wsgi.input"].read().decode()
        status = path.removeprefix("/status/") if path.startswith("/status/") else "200"
        if environ["QUERY_STRING"] == "then=/":
            start_response("302 Found", [("Location", "/")])
        else:
            start_response(f"{status} Status", [("Link", '</2>; rel="next"')])
        if path == "/hold":
            self.held += 1
            self.release.wait()
        if path == "/drip":
            return self._drip()
        seen = {name[5:].lower(): value for name, value in environ.items() if name[:5] == "HTTP_"}
        seen |= {"method": environ["REQUEST_METHOD"], "query": environ["QUERY_STRING"]}
        seen |= {"body": body, "type": environ.get("CONTENT_TYPE")}
        return [] if seen["method"] == "HEAD" else [json.dumps(seen).encode()]

    def _drip(self):
        yield "één\n".encode()
        self.release.wait()
        yield b"two\n"


@pytest.fixture
def site():
    site = Site()
    server = WSGIServer(("127.0.0.1", 0), site, log=None, spawn=1000)
    server.start()
    site.url = f"http://127.0.0.1:{server.server_port}"
    yield site
    site.release.set()
    server.stop(timeout=0)


class Rig:
    """Makes users, and keeps the ``request`` events that they fire."""

    def __init__(self):
        self.environment = Environment()
        self.runner = self.environment.create_local_runner()
        self.stats = self.environment.stats
        self.events = []
        self.environment.events.request.add_listener(lambda **event: self.events.append(event))
        self.group = Group()
        self.made = []

    def users(self, count, host, base=GreenpoolUser, **attributes):
        kind = type("Visitor", (base,), {"host": host, "wait_time": constant(99), **attributes})
        self.made += [kind(self.environment) for _ in range(count)]
        return self.made[-count:]

    def user(self, *args, **attributes):
        return self.users(1, *args, **attributes)[0]

    def client(self, *args, **attributes):
        return self.user(*args, **attributes).client

    def seen(self, field):
        return [event[field] for event in self.events]


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.group.kill()
    rig.runner.quit()
    for user in rig.made:
        if isinstance(user, GreenpoolUser):
            user.client.close()


@pytest.fixture
def nowhere():
    """A port of our own that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", free_port()))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def basic(login):
    return f"Basic {b64encode(login.encode()).decode()}"


# What Locust's own users do too. Each test runs on them, so that it describes them truly.


@every_user
def test_a_request_fires_one_event(rig, nginx, base):
    client = rig.client(nginx.url, base, context=lambda self: {"user": 1, "both": "user"})
    response = client.get("/items?page=2", context={"both": "call"})
    assert (response.status_code, response.ok, response.content) == (200, True, SMALL_BODY)
    assert response.json() == json.loads(response.text)
    assert response.headers["content-type"] == "application/json"
    (event,) = rig.events
    assert event.pop("response_time") > 0
    assert event.pop("start_time") > 1e9
    assert event == {
        "request_type": "GET",
        "name": "/items?page=2",
        "response_length": len(SMALL_BODY),
        "exception": None,
        "context": {"user": 1, "both": "call"},
        "response": response,
        "url": f"{nginx.url}/items?page=2",
    }


@every_user
def test_requests_can_be_named(rig, nginx, base):
    client = rig.client(nginx.url, base)
    client.get("/1", name="given")
    with client.rename_request("block"):
        client.get("/2")
        client.get("/3", name="own")
    client.get(b"/4")
    assert rig.seen("name") == ["given", "block", "own", "/4"]


@every_user
def test_every_method_and_kind_of_body_is_sent(rig, site, base):
    client = rig.client(site.url, base)
    for method in ("get", "post", "put", "patch", "delete", "options"):
        assert getattr(client, method)("/").json()["method"] == method.upper()
    assert client.head("/").status_code == 200
    assert client.post("/", {"a": [1, 2]}).json()["body"] == "a=1&a=2"
    assert json.loads(client.put("/", json={"a": 1}).json()["body"]) == {"a": 1}
    assert client.patch("/", "text").json()["body"] == "text"
    assert client.get("/", params={"q": "a&b"}).json()["query"] == "q=a%26b"
    assert rig.stats.total.num_failures == 0


@every_user
def test_a_bad_status_is_one_kind_of_failure_whatever_the_url(rig, site, base):
    client = rig.client(site.url, base)
    for number in range(3):
        response = client.get(f"/status/503?n={number}", name="busy")
    assert (response.status_code, response.ok) == (503, False)
    assert [error.occurrences for error in rig.stats.errors.values()] == [3]
    with pytest.raises(Exception, match="503"):
        response.raise_for_status()


@every_user
def test_a_408_on_a_reused_connection_is_reported_and_not_sent_again(rig, base):
    def answer(sock):
        while sock.recv(4096):
            sock.sendall(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % next(statuses))

    statuses = iter([b"200 OK", b"408 Request Timeout", b"202 Sent Again"])
    with ScriptedServer(answer) as server:
        client = rig.client(f"http://{server.host}:{server.port}", base)
        assert [client.get("/").status_code for _ in range(2)] == [200, 408]
    # On libuv, stock urllib3 can take a healthy connection for a dropped one, and open another.
    assert server.accepted == 1 or base is not GreenpoolUser


@every_user
def test_no_reply_is_status_0(rig, nowhere, base):
    response = rig.client(nowhere, base).get("/")
    assert (response.status_code, response.content) == (0, None)
    assert "Refused" in repr(rig.events[0]["exception"])
    assert base is not GreenpoolUser or repr(response.error).startswith("RequestFailed('connect: ")
    assert rig.seen("response_length") == [0]
    with pytest.raises(OSError):
        response.raise_for_status()


@like_fast_http_user
def test_errors_can_be_told_apart_as_fast_http_users_can(rig, site, nowhere, base):
    assert isinstance(rig.client(nowhere, base).get("/").error, ConnectionRefusedError)
    slow = rig.client(site.url, base, network_timeout=0.05).get("/hold")
    assert isinstance(slow.error.original, TimeoutError)


def test_a_malformed_host_is_reported_but_a_missing_scheme_or_bad_port_raises(rig):
    assert rig.client("http://{host}").get("/").status_code == 0
    assert rig.client("http://127.0.0.1").get("http://a..b/").status_code == 0
    assert rig.stats.total.num_failures == 2
    for host in ("127.0.0.1:1", "http://127.0.0.1:99999"):
        with pytest.raises(InvalidRequest):
            rig.client(host).get("/")


@like_fast_http_user
def test_a_stream_can_be_read_as_a_file(rig, site, nginx, base):
    response = rig.client(nginx.url, base).get("/files/1m", stream=True)
    start = response.stream.read(10)
    assert (len(start), start + response.stream.read()) == (10, file_content("1m"))
    stream = rig.client(site.url, base).get("/drip", stream=True).stream
    assert stream.read(6) == "één\n".encode()
    site.release.set()
    assert (stream.readline(), stream.read()) == (b"two\n", b"")


@like_fast_http_user
def test_insecure_decides_whether_a_factorys_context_checks_the_name(rig, base):
    def answer(sock):
        sock.recv(4096)
        sock.sendall(b"HTTP/1.1 204 None\r\nConnection: close\r\n\r\n")

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("other.test").configure_cert(context)

    def factory(**_):
        return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    with ScriptedServer(answer, context) as server:
        url = f"https://{server.host}:{server.port}"
        for insecure, status in (True, 204), (False, 0):
            settings = {"insecure": insecure, "ssl_context_factory": staticmethod(factory)}
            assert rig.client(url, base, **settings).get("/").status_code == status


@every_user
def test_the_response_time_includes_connecting(rig, certs, base):
    def answer_after_a_slow_handshake(sock):
        gevent.sleep(0.1)
        with certs.server_context().wrap_socket(sock, server_side=True) as tls:
            tls.recv(4096)
            tls.sendall(b"HTTP/1.1 204 None\r\nConnection: close\r\n\r\n")

    with ScriptedServer(answer_after_a_slow_handshake) as server:
        client = rig.client(f"https://{server.host}:{server.port}", base)
        client.verify = str(certs.ca)
        assert client.get("/").status_code == 204
    assert rig.events[0]["response_time"] > 90


@every_user
def test_a_with_block_decides_the_outcome(rig, site, base):
    client = rig.client(site.url, base)
    with client.get("/status/404", catch_response=True) as response:
        response.success()
        assert not rig.events
    with client.get("/", catch_response=True) as response:
        response.failure("wrong")
    with client.get("/", catch_response=True):
        raise ResponseError("raised")
    with client.get("/status/500", catch_response=True) as response:
        response.request_meta["name"] = "renamed"
    with pytest.raises(RescheduleTask), client.get("/", catch_response=True) as response:
        response.failure("then left")
        raise RescheduleTask
    with pytest.raises(KeyError), client.get("/", catch_response=True):
        raise KeyError("a bug in the task is no verdict")
    good, wrong, raised, unjudged, left = map(str, rig.seen("exception"))
    assert (good, wrong, raised, left) == ("None", "wrong", "raised", "then left")
    assert "500" in unjudged
    assert rig.events[3]["name"] == "renamed"


@every_user
def test_a_verdict_outside_a_with_block_is_refused(rig, nginx, base):
    client = rig.client(nginx.url, base)
    with pytest.raises(LocustError):
        client.get("/").failure("too late")
    with pytest.raises(LocustError):
        client.get("/", catch_response=True).success()


@like_fast_http_user
def test_rest_parses_json_and_turns_errors_into_failures(rig, site, nginx, nowhere, base):
    user = rig.user(site.url, base)
    with user.rest("POST", "/", json={"a": 1}) as response:
        assert response.js["type"] == response.js["accept"] == "application/json"
    with user.rest_("GET", "/") as response:
        assert response.js["query"].startswith("_=")
    with user.rest("GET", "/") as response:
        response.js["missing"]
    with user.rest("GET", f"{nginx.url}/protocol"):
        pass
    with user.rest("GET", nowhere) as response:
        pass
    first, second, missing, not_json, refused = map(str, rig.seen("exception"))
    assert first == second == "None"
    assert missing.startswith("KeyError: 'missing'")
    assert not_json.startswith("Could not parse response as JSON")
    assert "refused" in refused


@every_user
def test_each_user_has_its_own_cookies(rig, nginx, base):
    one, two = (user.client for user in rig.users(2, nginx.url, base))
    assert one.get("/cookies").text == two.get("/cookies").text == ""
    assert one.get("/cookies").text == "first=1; second=2"


@like_fast_http_user
def test_each_user_keeps_its_own_connection(rig, nginx, base):
    one, two = (user.client for user in rig.users(2, nginx.url, base))
    assert one.get("/connection").text == one.get("/connection").text != two.get("/connection").text


@every_user
def test_a_redirect_is_followed_and_counts_once(rig, nginx, base):
    client = rig.client(nginx.url, base)
    assert client.get("/redirect").content == SMALL_BODY
    assert client.get("/redirect", allow_redirects=False).status_code == 302
    assert rig.seen("url") == [f"{nginx.url}/redirect"] * 2
    assert rig.seen("exception") == [None, None]


@every_user
def test_a_login_in_the_host_is_sent_and_never_reported(rig, site, base):
    client = rig.client(site.url.replace("//", "//ann:hunter2@"), base)
    assert client.get("/").json()["authorization"] == basic("ann:hunter2")
    assert client.get("/", auth=("bo", "x")).json()["authorization"] == basic("bo:x")
    assert "hunter2" not in repr(rig.events)


@every_user
def test_bodies_are_decompressed_and_can_be_streamed(rig, nginx, base):
    client = rig.client(nginx.url, base)
    assert client.get("/gzip").content == LARGE_JSON
    response = client.get("/files/1m", stream=True)
    assert rig.seen("response_length") == [len(LARGE_JSON), 1 << 20]
    options = {"decode_content": False} if base is FastHttpUser else {}
    assert b"".join(response.iter_content(65536, **options)) == file_content("1m")


@like_http_user
def test_a_sessions_settings_can_change_at_any_time(rig, site, base):
    client = rig.client(site.url, base)
    client.get("/")
    client.headers["X-One"] = "1"
    client.headers.update({"X-Two": "2"})
    client.cookies.set("flavour", "plain")
    client.params = {"key": "k"}
    client.auth = ("ann", "x")
    seen = client.get("/", params={"page": 2}, headers={"X-Two": None}).json()
    assert (seen["x_one"], seen["cookie"]) == ("1", "flavour=plain")
    assert sorted(seen["query"].split("&")) == ["key=k", "page=2"]
    assert (seen["authorization"], seen.get("x_two")) == (basic("ann:x"), None)
    client.headers = {"X-Three": "3"}
    client.cookies.clear()
    client.params, client.auth = {}, None
    assert {"x_one", "x_three", "cookie", "authorization"} & {*client.get("/").json()} == {
        "x_three"
    }
    client.base_url += "/status"
    assert client.get("/404").status_code == 404


@like_http_user
def test_an_auth_object_signs_the_request_that_is_sent(rig, site, base):
    def sign(request):
        request.headers["Signature"] = f"{request.method} {request.path_url} {request.body}"
        return request

    client = rig.client(site.url, base)
    client.get("/")
    assert client.post("/a", b"b=1", auth=sign).json()["signature"] == "POST /a b'b=1'"
    client.auth = sign
    for _ in range(2):
        assert client.get("/", params={"c": 2}).json()["signature"] == "GET /?c=2 None"


@like_http_user
@pytest.mark.parametrize(
    ("data", "body"), [({"a": "é"}, "a=%C3%A9"), ([("a", 1)], "a=1"), ("é", "é"), (b"b", b"b")]
)
def test_text_and_forms_stay_text_in_a_requests_body(rig, site, base, data, body):
    def sign(request):
        seen.append(request.body)
        request.body = b"\xc3\xa9"
        seen.append(request.body)
        request.headers["Content-Length"] = "2"
        return request

    seen = []
    client = rig.client(site.url, base)
    assert client.post("/", data).request.body == body
    assert client.post("/", data, auth=sign).json()["body"] == "é"
    client.auth = sign
    client.post("/", data)
    assert seen == [body, "é".encode()] * 2


@like_http_user
def test_a_response_has_its_request_and_links(rig, site, base):
    response = rig.client(site.url, base).post("/status/400", b"text", headers={"X-One": "1"})
    request = response.request
    assert (request.method, request.url, request.body) == ("POST", response.url, b"text")
    assert request.headers["x-one"] == "1"
    assert response.links["next"]["url"] == "/2"
    with pytest.raises(requests.HTTPError) as caught:
        response.raise_for_status()
    assert caught.value.response.status_code == 400


@like_http_user
def test_a_request_that_got_no_reply_can_be_logged(rig, nowhere, base):
    request = rig.client(nowhere, base).post("/a", json=[1], headers={"X-One": "1"}).request
    assert (request.method, request.url, request.body) == ("POST", f"{nowhere}/a", b"[1]")
    assert request.headers["x-one"] == "1"
    assert rig.client(nowhere, base).post("/a", {"b": 1}).request.body == "b=1"


@like_http_user
def test_a_users_headers_go_to_any_origin_but_a_login_follows_no_redirect(rig, site, base):
    def redirect(sock):
        sock.recv(4096)
        head = f"HTTP/1.1 302 Found\r\nLocation: {site.url}\r\nContent-Length: 0\r\n\r\n"
        sock.sendall(head.encode())

    with ScriptedServer(redirect) as server:
        client = rig.client(f"http://{server.host}:{server.port}", base)
        client.headers.update({"X-Key": "k", "Authorization": "Bearer t"})
        direct, redirected = client.get(site.url).json(), client.get("/").json()
    assert (direct["x_key"], direct["authorization"]) == ("k", "Bearer t")
    assert (redirected["x_key"], redirected.get("authorization")) == ("k", None)


@like_fast_http_user
def test_fast_http_users_own_names_work(rig, site, nginx, base):
    client = rig.client(site.url, base, default_headers={"X-One": "1"})
    client.auth_header = "Bearer token"
    seen = client.get("/").json()
    assert (seen["x_one"], seen["authorization"]) == ("1", "Bearer token")
    client.get(f"{nginx.url}/cookies")
    assert {cookie.name for cookie in client.cookiejar} == {"first", "second"}
    site.release.set()
    assert list(client.iter_lines("/drip")) == ["één", "two"]
    pieces = client.get("/drip", stream=True).iter_content(decode_content=True)
    assert "".join(pieces) == "één\ntwo\n"


@every_user
def test_a_missing_host_stops_the_test(rig, base):
    with pytest.raises(StopTest, match="host"):
        rig.user(None, base)


# Class attributes.


def test_the_client_and_its_responses_have_public_types(rig, nginx):
    client = rig.client(nginx.url)
    assert isinstance(client, GreenpoolSession)
    assert isinstance(client.get("/"), LocustResponse)


def test_tls_is_verified_unless_turned_off(rig, nginx, certs):
    url = nginx.untrusted_url
    client = rig.client(url, verify=certs.ca)
    assert client.get(nginx.https_url).ok
    assert client.get("/", verify=False).ok
    assert "CERTIFICATE_VERIFY_FAILED" in str(client.get("/").error)
    assert rig.client(url).get("/").status_code == 0
    assert rig.client(url, verify=False).get("/").ok
    assert rig.client(url, insecure=True).get("/").ok
    assert rig.client(nginx.https_url, ssl_context_factory=certs.client_context).get("/").ok


def test_users_who_share_a_pool_never_share_a_client_certificate(rig, nginx, certs):
    users = rig.users(2, nginx.mtls_url, verify=certs.ca, cert=certs.client_a, shared_pool=1)
    one, two = (user.client for user in users)
    assert "client-a" in two.get("/").text
    two.cert = certs.client_b
    assert "client-b" in two.get("/").text
    assert "client-a" in one.get("/").text
    assert "client-b" in one.get("/", cert=list(certs.client_b)).text


def test_http2_can_be_chosen(rig, nginx, certs):
    assert rig.client(nginx.https_url, verify=certs.ca).get("/protocol").text == "HTTP/1.1"
    users = rig.users(20, nginx.https_url, verify=certs.ca, http2=True, shared_pool=1)
    calls = [gevent.spawn(user.client.get, "/protocol") for user in users]
    assert {call.get().text for call in calls} == {"HTTP/2.0"}
    assert rig.client(nginx.h2c_url, http2="prior-knowledge").get("/protocol").text == "HTTP/2.0"


@pytest.mark.parametrize(
    "sharing",
    [
        lambda: {"shared_pool": 2},
        lambda: {"client_pool": HTTPClientPool(concurrency=2)},
        lambda: {"pool_manager": PoolManager(maxsize=2, block=True)},
    ],
    ids=["shared_pool", "client_pool", "pool_manager"],
)
def test_a_shared_pool_shares_connections_and_nothing_else(rig, nginx, sharing):
    clients = [user.client for user in rig.users(10, nginx.url, **sharing())]
    calls = [gevent.spawn(client.get, "/connection") for client in clients]
    assert len({call.get().text for call in calls}) <= 2
    assert [client.get("/cookies").text for client in clients] == [""] * 10


def test_concurrency_caps_one_users_connections(rig, site):
    client = rig.client(site.url, concurrency=2, pool_options={"name": "mine"})
    calls = [gevent.spawn(client.get, "/hold") for _ in range(5)]
    eventually(lambda: site.held == 2 and client.pool.stats().waiting == 3)
    site.release.set()
    assert all(call.get().ok for call in calls)
    assert (client.pool.name, client.pool.stats().created) == ("mine", 2)


def test_a_proxy_can_be_set_in_either_users_way(rig, nginx, tinyproxy):
    rig.client(nginx.url, proxy_host=tinyproxy.host, proxy_port=tinyproxy.port).get("/by-class")
    client = rig.client(nginx.url)
    client.get("/direct")
    client.get("/by-call", proxies={"http": tinyproxy.url})
    client.proxies["http"] = tinyproxy.url
    client.get("/by-session")
    client.proxies.clear()
    client.get("/direct")
    assert rig.seen("exception") == [None] * 5
    eventually(lambda: "/by-session" in str(tinyproxy.requests()))
    proxied = str(tinyproxy.requests())
    assert "/by-class" in proxied and "/by-call" in proxied and "/direct" not in proxied


def test_only_what_is_safe_to_repeat_is_retried(rig):
    with ScriptedServer(lambda sock: sock.recv(4096)) as server:
        client = rig.client(f"http://{server.host}:{server.port}", max_retries=2)
        assert (client.get("/").status_code, server.accepted) == (0, 3)
        assert (client.post("/").status_code, server.accepted) == (0, 4)
    assert rig.stats.total.num_failures == 2


@like_fast_http_user
def test_each_try_has_the_whole_timeout(rig, site, base):
    client = rig.client(site.url, base, max_retries=2, network_timeout=0.1)
    assert client.get("/hold").status_code == 0
    eventually(lambda: site.held == 3)
    assert rig.events[0]["response_time"] > 280


@pytest.mark.parametrize("timeout", [0.1, (0.05, 0.05)])
def test_each_try_has_the_whole_of_a_calls_own_timeout(rig, site, timeout):
    client = rig.client(site.url, max_retries=1)
    client.get("/")
    assert "timed out" in str(client.get("/hold", timeout=timeout).error)
    eventually(lambda: site.held == 2)
    assert rig.events[1]["response_time"] > 190


def test_users_of_one_class_may_differ_and_change_nothing_for_each_other(rig, site):
    def __init__(self, environment):
        self.concurrency = sizes.pop(0)
        GreenpoolUser.__init__(self, environment)

    sizes = [2, 2, 2, 3]
    first, *rest = (user.client for user in rig.users(4, site.url, __init__=__init__))
    first.auth, first.params = ("ann", "x"), {"a": 1}
    first.get("/")
    first.pool.resize(7)
    first.pool.close()
    seen = [client.get("/").json() for client in rest]
    assert [(each.get("authorization"), each["query"]) for each in seen] == [(None, "")] * 3
    assert [client.pool.pool_for(site.url).max_size for client in rest] == [2, 2, 3]
    assert [client.pool.stats().created for client in rest] == [1, 1, 1]


def test_a_post_is_not_repeated_because_its_redirect_could_not_connect(rig, nowhere):
    def redirect(sock):
        sock.recv(4096)
        head = f"HTTP/1.1 303 Done\r\nLocation: {nowhere}\r\nConnection: close\r\n\r\n"
        sock.sendall(head.encode())

    with ScriptedServer(redirect) as server:
        client = rig.client(f"http://{server.host}:{server.port}", max_retries=2)
        assert (client.post("/").status_code, server.accepted) == (0, 1)


@pytest.mark.parametrize(
    "name", ["concurrency", "shared_pool", "network_timeout", "connection_timeout", "max_retries"]
)
def test_a_bad_attribute_is_named(rig, nginx, name):
    with pytest.raises(ValueError, match=name):
        rig.user(nginx.url, **{name: -1})


def test_a_mistake_in_the_task_is_raised_and_not_blamed_on_the_server(rig, nginx):
    client = rig.client(nginx.url)
    with pytest.raises(InvalidRequest):
        client.get("/", headers={"X-One": "a\r\nb"})
    with pytest.raises(InvalidRequest, match="Digest"):
        client.get("/", auth=requests.auth.HTTPDigestAuth("ann", "x"))
    with pytest.raises(LocustError, match="catch_response"), client.get("/"):
        pass
    assert rig.seen("exception") == [None]


# True figures.


def test_the_wait_for_a_connection_is_counted_and_has_a_row_too(rig, site):
    client = rig.client(site.url, concurrency=1)
    first = gevent.spawn(client.get, "/hold")
    eventually(lambda: site.held)
    second = gevent.spawn(client.get, "/")
    eventually(lambda: client.pool.stats().waiting)
    gevent.sleep(0.1)
    site.release.set()
    response = second.get()
    assert first.get().request_meta["response_time"] > 90 < response.connection_wait
    assert response.request_meta["response_time"] > response.connection_wait
    assert rig.stats.get(*WAIT_ROW).max_response_time >= response.connection_wait
    assert rig.stats.total.num_requests == 2


def test_timeouts_say_whether_the_pool_or_the_server_was_slow(rig, site):
    client = rig.client(site.url, concurrency=1)
    client.get("/")
    holder = gevent.spawn(client.get, "/hold")
    eventually(lambda: site.held)
    for seconds in (0.05, 0.06):
        queued = client.get("/", timeout=seconds)
    assert queued.request_meta["response_time"] >= queued.connection_wait > 50
    site.release.set()
    holder.join()
    site.release.clear()
    slow = client.get("/hold", timeout=0.2)
    assert slow.connection_wait < slow.request_meta["response_time"]
    assert isinstance(slow.error, requests.Timeout)
    assert [(repr(row.error), row.occurrences) for row in rig.stats.errors.values()] == [
        ("TimedOut('queue: timed out')", 2),
        ("TimedOut('headers: timed out')", 1),
    ]


def test_an_overloaded_pool_is_not_flattered_by_passing_callers_over(rig):
    def answer_slowly(sock):
        while sock.recv(4096):
            gevent.sleep(0.02)
            sock.sendall(b"HTTP/1.1 204 None\r\n\r\n")

    with ScriptedServer(answer_slowly) as server:
        client = rig.client(f"http://{server.host}:{server.port}", concurrency=1)
        gevent.joinall(
            [gevent.spawn_later(n * 0.004, client.get, "/", timeout=0.1) for n in range(80)]
        )
    assert rig.stats.total.num_failures > 20
    assert client.pool.stats().passed_over == 0


def test_a_server_that_refuses_is_given_no_rest(rig, nowhere, monkeypatch):
    for name in ("MIN_BACKOFF", "MAX_BACKOFF"):
        monkeypatch.setattr(f"greenpool.core.connect_policy.{name}", 60)
    client = rig.client(nowhere, network_timeout=2)
    assert all(isinstance(client.get("/").error, ConnectionRefusedError) for _ in range(5))
    assert client.pool.stats().connect_failures == 5


@pytest.mark.parametrize(("fault", "shared_pool"), [("503", None), ("refuse", None), ("refuse", 9)])
def test_users_are_spread_over_a_names_addresses_and_see_a_sick_one(
    rig, monkeypatch, fault, shared_pool
):
    def look_up(host, port, *args, **options):
        hosts = [replica.host for replica in replicas] if host == "shop.test" else [host]
        return [found for one in hosts for found in resolve(one, port, *args, **options)]

    resolve = socket.getaddrinfo
    monkeypatch.setattr("socket.getaddrinfo", look_up)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with Replicas(3) as replicas:
        replicas[0].sicken(fault)
        users = rig.users(9, f"http://shop.test:{replicas.port}", shared_pool=shared_pool)
        clients = [user.client for user in users]
        first = [call.get() for call in [gevent.spawn(client.get, "/") for client in clients]]
        assert [response.ok for response in first].count(False) == 3
        assert shared_pool or [len(replica.requests) for replica in replicas[1:]] == [3, 3]
        if fault == "503":
            assert {r.peer for r in first if not r.ok} == {replicas[0].address}
            later = [client.get("/").ok for client in clients * 20]
            assert later == [response.ok for response in first] * 20


def test_network_timeout_bounds_a_request(rig, site):
    assert "timed out" in str(rig.client(site.url, network_timeout=0.05).get("/hold").error)


def test_bodies_that_are_cut_short_are_one_kind_of_failure(rig):
    def cut_short(sock):
        sock.recv(4096)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n" + b"x" * 2 * server.accepted)

    with ScriptedServer(cut_short) as server:
        client = rig.client(f"http://{server.host}:{server.port}")
        for _ in range(3):
            response = client.get("/")
    assert [row.occurrences for row in rig.stats.errors.values()] == [3]
    assert isinstance(response.error, requests.ConnectionError)
    assert (bool(response), response.text, dict(response.headers)) == (False, "", {})
    assert list(response.iter_lines()) == response.history == list(response.cookies) == []
    with pytest.raises(json.JSONDecodeError):
        response.json()
    response.close()


def test_a_password_in_a_url_is_not_reported(rig, nowhere):
    rig.client(nowhere).get(nowhere.replace("//", "//ann:hunter2@"))
    assert rig.stats.total.num_failures == 1
    assert "hunter2" not in repr(rig.events)


def test_an_at_sign_in_a_path_stays_in_its_name(rig, nginx):
    paths = ["/users/ann@example.test", "/@ann", "/find?at=12:00&mail=ann@example.test&key=1"]
    client = rig.client(nginx.url)
    for url in [*paths, *(nginx.url + path for path in paths)]:
        client.get(url)
        assert rig.events[-1]["name"] == url


@pytest.mark.parametrize("shared_pool", [None, 3])
def test_stopped_users_leak_nothing_and_record_no_failure(rig, site, shared_pool):
    def hold(self):
        self.client.get("/hold")

    def on_stop(self):
        self.client.get("/", name="goodbye")

    gc.collect()
    before = open_descriptors()
    users = rig.users(8, site.url, tasks=[hold], on_stop=on_stop, shared_pool=shared_pool)
    for user in users:
        user.start(rig.group)
    eventually(lambda: site.held == (shared_pool or 8))
    pools = [user.client.pool for user in users]
    rig.group.kill()
    site.release.set()
    eventually(lambda: all(pool.closed and not pool.stats().size for pool in pools))
    eventually(lambda: open_descriptors() <= before)
    assert rig.seen("name") == ["goodbye"] * 8
    assert rig.seen("exception") == [None] * 8
    assert sum(pool.stats().reclaimed for pool in pools) == 0


def test_a_shared_pool_stays_open_until_its_last_user_stops(rig, nginx):
    users = rig.users(2, nginx.url, shared_pool=1, fetch=task(lambda self: self.client.get("/")))
    for user in users:
        user.start(rig.group)
    eventually(lambda: len(rig.events) == 2)
    pool = users[0].client.pool
    users[0].stop(force=True)
    assert users[1].client.get("/").ok
    assert (pool.closed, pool.stats().created) == (False, 1)
    users[1].stop(force=True)
    eventually(lambda: pool.closed)


def test_closing_the_client_reconnects_and_fails_nobody(rig, site):
    client = rig.client(site.url, concurrency=1)
    calls = [gevent.spawn(client.get, "/hold") for _ in range(2)]
    eventually(lambda: site.held and client.pool.stats().waiting)
    client.close()
    site.release.set()
    assert all(call.get().ok for call in calls)
    assert client.pool.stats().created == 2


@pytest.mark.parametrize("shared_pool", [None, 1])
def test_greenlets_that_outlive_their_user_finish_and_leave_nothing_open(rig, site, shared_pool):
    calls = []

    def fan_out(self):
        calls.extend(gevent.spawn(self.client.get, "/hold?then=/") for _ in range(2))
        gevent.joinall(calls)

    user = rig.user(site.url, tasks=[fan_out], concurrency=1, shared_pool=shared_pool)
    pool = user.client.pool
    user.start(rig.group)
    eventually(lambda: site.held and pool.stats().waiting)
    rig.group.kill()
    site.release.set()
    assert [len(call.get().history) for call in calls] == [1, 1]
    assert rig.seen("exception") == [None, None]
    assert pool.closed and not pool.stats().size


def test_a_user_may_replace_its_client(rig, nginx):
    user = rig.user(nginx.url, tasks=[lambda self: self.client("/")])
    session, pool = user.client, user.client.pool
    user.client = session.get
    user.start(rig.group)
    eventually(lambda: rig.events)
    rig.group.kill()
    eventually(lambda: pool.closed)
    user.client = session


@pytest.mark.parametrize("ending", ["dropped", "user stopped"])
def test_an_unfinished_stream_gives_its_connection_back(rig, site, ending):
    client = rig.client(site.url)
    pool = client.pool
    response = client.get("/drip", stream=True)
    assert next(response.iter_lines(decode_unicode=True)) == "één"
    assert pool.stats().borrowed == 1
    if ending == "dropped":
        rig.events.clear()
        del response
    else:
        client.close()
    eventually(lambda: not pool.stats().size)
    assert pool.stats().reclaimed == 0
