"""Calls, their URLs, headers and credentials, and the client's own settings."""

import copy
import enum
import inspect
import math
import pickle

import gevent
import pytest
from gevent.threadpool import ThreadPool
from urllib3.util import parse_url

import greenpool
from greenpool import http
from greenpool.http import Client, ClientClosed, ClientFull, ConnectFailed, InvalidRequest
from tests.http.support import head, reply, stall
from tests.servers.content import SMALL_BODY, file_content
from tests.servers.process import free_port
from tests.support import eventually, open_descriptors, run_python


def test_a_get_gives_the_reply_in_the_chosen_protocol(client, site, protocol):
    response = client.get("/items")
    assert (response.status_code, response.ok, response.content) == (200, True, SMALL_BODY)
    assert response.json() == {"message": "Hello, World!"}
    assert (response.url, response.method) == (f"{site}/items", "GET")
    assert response.http_version == protocol.version
    assert client.get("/protocol").text.startswith(protocol.version)


def test_http2_falls_back_where_it_is_not_offered(new_client, front):
    for url in (front.https_h1_url, front.url):
        assert new_client(url, http2=True).get("/").http_version == "HTTP/1.1"


def test_each_helper_sends_its_method(client, app):
    names = ["get", "post", "put", "patch", "delete", "options"]
    assert [getattr(client, name)("/app").text for name in names] == ["ok"] * 6
    client.request("propfind", "/app")
    assert [request.method.lower() for request in app.requests] == [*names, "propfind"]


def test_head_gives_the_length_and_no_body(client):
    response = client.head("/files/1m")
    assert (response.headers["content-length"], response.content) == (str(1 << 20), b"")
    assert client.get("/").content == SMALL_BODY
    assert client.pool.stats().created == 1


@pytest.mark.parametrize("name", ["64k", "1m", "10m"])
def test_large_bodies_arrive_whole(client, name):
    assert client.get(f"/files/{name}").content == file_content(name)


def test_calls_in_turn_share_a_connection(client):
    assert len({client.get("/connection").text for _ in range(5)}) == 1


def test_greenlets_each_get_their_own_reply(connect):
    client = connect(max_size=5)
    paths = [f"/echo-uri/{number}" for number in range(200)]
    jobs = [gevent.spawn(client.get, path) for path in paths]
    assert [job.get().text for job in jobs] == paths
    assert client.pool.stats().created <= 5


def test_threads_each_get_their_own_reply(connect):
    client = connect(cookies={"shared": "1"})

    def work(number):
        client.get("/cookies")
        return [client.get(f"/echo-uri/{number}").text for _ in range(10)]

    threads = ThreadPool(3)
    try:
        assert threads.map(work, range(3)) == [[f"/echo-uri/{n}"] * 10 for n in range(3)]
    finally:
        threads.kill()


@pytest.mark.parametrize("patch", ["", "from gevent import monkey; monkey.patch_all(ssl=False)"])
def test_a_forked_child_gets_connections_of_its_own(front, patch):
    script = f"""
        {patch}
        import os, sys
        from greenpool.http import Client
        client = Client(sys.argv[1])
        before = client.get("/connection").text
        if (child := os.fork()) == 0:
            os._exit(client.get("/connection").text == before)
        print(os.waitpid(child, 0)[1], client.get("/connection").text == before)
    """
    assert run_python(script, front.url) == "0 True\n"


class Path(str, enum.Enum):  # noqa: UP042 - unlike a StrEnum, it prints as its name
    USERS = "/users"


@pytest.mark.parametrize(
    ("base", "url", "target"),
    [
        ("", "", "/"),
        ("/", "users", "/users"),
        ("/v1", "/users", "/v1/users"),
        ("/v1/", "users", "/v1/users"),
        ("/v1", "", "/v1"),
        ("/v1/", "?a=1", "/v1/?a=1"),
        ("/v1", "users:search", "/v1/users:search"),
        ("", "//elsewhere.test/x", "//elsewhere.test/x"),
        ("", "/go?to=http://x.test/", "/go?to=http://x.test/"),
        ("", "/a b/é?q=ü#top", "/a%20b/%C3%A9?q=%C3%BC"),
        ("", "/a%2Fb/100%25", "/a%2Fb/100%25"),
        ("", "/100%", "/100%25"),
        ("", "/a/../b/./c", "/b/c"),
        ("", b"/bytes", "/bytes"),
        ("", Path.USERS, "/users"),
    ],
)
def test_a_url_is_appended_to_the_base_and_encoded(new_client, server, base, url, target):
    response = new_client(server.url + base).get(url)
    assert (server.last.target, response.url) == (target, server.url + target)


def test_a_whole_url_ignores_the_base(direct, serve):
    other = serve()
    direct.get(f"{other.url.upper()}/a")
    direct.get(parse_url(f"{other.url}/b"))
    assert [request.target for request in other.requests] == ["/a", "/b"]
    assert other.last.headers["host"] == f"127.0.0.1:{other.port}"


@pytest.mark.parametrize(
    ("url", "params", "query"),
    [
        ("", {"a": 1, "b": "x y&z", "c": None, "é": "ü"}, "?a=1&b=x+y%26z&%C3%A9=%C3%BC"),
        ("", {"a": [1, None, 2], "b": (), "c": 1.5, "d": b"\xff"}, "?a=1&a=2&c=1.5&d=%FF"),
        ("", [("a", 1), ("a", True)], "?a=1&a=True"),
        ("?a=1#top", {"b": 2}, "?a=1&b=2"),
        ("", "a=1&b=x y#z", "?a=1&b=x%20y%23z"),
        ("", {"a": None}, ""),
    ],
)
def test_params_make_the_query(client, url, params, query):
    assert client.get(f"/echo-uri/{url}", params=params).text == f"/echo-uri/{query}"


def test_a_calls_headers_join_replace_and_remove_the_clients(connect, app):
    client = connect(headers={"X-Kept": "1", "X-Replaced": "1", "X-Removed": "1"})
    client.get("/app", headers={"x-replaced": 2, "X-REMOVED": None, b"X-New": b"caf\xe9"})
    client.get("/app")
    sent = [{k.lower(): v for k, v in r.headers.items() if k[0] in "Xx"} for r in app.requests]
    assert sent == [
        {"x-kept": "1", "x-replaced": "2", "x-new": "café"},
        {"x-kept": "1", "x-replaced": "1", "x-removed": "1"},
    ]
    assert app.last.headers["user-agent"] == "greenpool"


def test_a_header_can_repeat_and_host_can_be_chosen(client, app):
    client.get("/app", headers=[("X-A", "1"), ("X-A", "2"), ("Host", "site.test")])
    assert app.last.headers.getlist("x-a") == ["1", "2"]
    assert app.last.headers["host"] == "site.test"


def test_default_headers_can_be_changed_or_replaced(direct, server):
    direct.headers.update({"X-Token": "secret"})
    del direct.headers["ACCEPT"]
    direct.headers.copy()["X-Token"] = "another"
    direct.get("/")
    assert (server.last.headers["x-token"], direct.headers["x-token"]) == ("secret", "secret")
    assert "accept" not in server.last.headers
    assert "secret" not in repr(direct.headers)
    direct.headers = {"X-Only": "1"}
    direct.get("/")
    assert list(server.last.headers) == ["Host", "X-Only"]


def test_a_range_is_asked_for_uncompressed(client):
    assert client.get("/gzip", headers={"Range": "bytes=0-6"}).content == b'[{"id":'


def test_credentials_rank_call_then_header_then_url_then_client(connect, site, app):
    client = connect(auth=("client", "pw"))
    in_url = site.replace("://", "://url:p%40w@") + "/app"
    header = {"Authorization": "Bearer header"}
    client.get("/app")
    response = client.get(in_url)
    client.get(in_url, headers=header)
    client.get(in_url, headers=header, auth=("call", "pä"))
    client.get("/app", headers={"Authorization": None})
    assert [request.headers.get("authorization") for request in app.requests] == [
        "Basic Y2xpZW50OnB3",
        "Basic dXJsOnBAdw==",
        "Bearer header",
        "Basic Y2FsbDpww6Q=",
        None,
    ]
    assert response.url == f"{site}/app"


def test_a_password_in_the_base_url_is_sent_only_there_and_never_shown(new_client, server, serve):
    client, other = new_client(server.url.replace("://", "://me:secret@")), serve()
    server.answer(reply(status=500))
    with pytest.raises(http.HTTPError) as caught:
        client.get("/?key=secret").raise_for_status()
    client.get(other.url)
    assert "authorization" in server.last.headers
    assert "authorization" not in other.last.headers
    assert "secret" not in f"{client!r} {client.base_url} {caught.value} {client.pool.describe()}"


@pytest.mark.parametrize("bad", ["\r", "\n", "\r\n", "\0"])
@pytest.mark.parametrize(
    "call",
    [
        lambda bad: {"method": f"GET{bad}"},
        lambda bad: {"url": f"/a{bad}b"},
        lambda bad: {"url": f"/a{bad}"},
        lambda bad: {"url": f"http://127.0.0.1{bad}/"},
        lambda bad: {"params": f"a={bad}"},
        lambda bad: {"headers": {f"X{bad}": "1"}},
        lambda bad: {"headers": {"X": f"secret{bad}"}},
        lambda bad: {"headers": {"X": f"secret{bad} folded".encode()}},
        lambda bad: {"cookies": {"a": f"secret{bad}"}},
        lambda bad: {"files": {"f": ("f", b"", f"text/plain{bad}")}},
    ],
)
def test_line_breaks_and_nul_are_refused_before_anything_is_sent(direct, call, bad):
    with pytest.raises(InvalidRequest) as caught:
        direct.request(**{"method": "POST", "url": "/", **call(bad)})
    assert "secret" not in str(caught.value)
    assert direct.pool.pools() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "ftp://127.0.0.1/"}, "not ftp://"),
        ({"url": "http://"}, "no usable host"),
        ({"url": "http://127.0.0.1:99999/"}, "malformed host or port"),
        ({"url": None}, "URL must be text"),
        ({"method": "GET /"}, "not a legal method"),
        ({"timeout": 0}, "more than zero"),
        ({"timeout": math.nan}, "more than zero"),
        ({"timeout": "5"}, "number of seconds"),
        ({"headers": "X: 1"}, "mapping or a list of pairs"),
        ({"headers": {"X": "€"}}, "encode the value first"),
        ({"headers": {"X": ["a"]}}, "must be text"),
        ({"auth": "me:pw"}, r"\(user, password\)"),
        ({"cookies": "a=1"}, "mapping or a jar"),
        ({"cookies": {"a": "1; b=2"}}, "percent-encode"),
        ({"params": {"a": {"b": 1}}}, "use json"),
        ({"json": math.nan}, "not JSON compliant"),
        ({"json": {1}}, "not JSON serializable"),
        ({"json": 1, "data": "x"}, "cannot be combined"),
        ({"data": 5}, "data must be bytes"),
        ({"data": [{"id": 1}]}, "use json"),
        ({"data": "x", "files": {"f": b""}}, "must be a form"),
        ({"files": {"f": ("name",)}}, r"\(filename, content\)"),
        ({"data": b"abc", "headers": {"Content-Length": 2}}, "the body has 3 bytes"),
        ({"data": b"abc", "headers": {"Content-Length": "-3"}}, "whole number"),
        ({"data": b"abc", "headers": {"Transfer-Encoding": "gzip"}}, "is chunked"),
    ],
)
def test_a_bad_argument_is_named(direct, options, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        direct.request(**{"method": "POST", "url": "/", **options})
    assert isinstance(caught.value, ValueError)
    assert (caught.value.phase, caught.value.sent) == ("prepare", False)


def test_a_path_needs_a_base_url(new_client):
    with pytest.raises(InvalidRequest, match="must begin with http:// or https://"):
        new_client().get("/users")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_url": "api.test"}, "must begin with http"),
        ({"base_url": "http://api.test/?a=1"}, "cannot have a query"),
        ({"timeout": None}, "math.inf for no limit"),
        ({"http2": "yes"}, "http2 must be"),
        ({"max_redirects": -1}, "max_redirects"),
        ({"max_body_size": 1.5}, "max_body_size"),
        ({"max_header_size": 0}, "max_header_size"),
        ({"max_size": 0}, "max_size"),
        ({"maxsize": 1}, "maxsize"),
        ({"headers": {"Content-Length": 1}}, "cannot be a default"),
        ({"proxy": "socks5://127.0.0.1:1"}, "not socks5://"),
        ({"proxy": {"http": "127.0.0.1:1"}}, "URL or a function"),
        ({"verify": "missing.pem"}, "no such file"),
    ],
)
def test_a_bad_setting_is_named_at_once(options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        Client(**options)


@pytest.mark.parametrize(
    "name", ["verify", "cert", "proxies", "trust_env", "hooks", "proxy", "transport"]
)
def test_an_attribute_that_would_do_nothing_is_refused(direct, name):
    with pytest.raises(AttributeError, match=f"{name} cannot be set"):
        setattr(direct, name, None)


def test_a_copy_shares_the_pool_and_has_its_own_settings(direct, server):
    twin = copy.copy(direct)
    twin.base_url, twin.timeout, twin.auth = f"{server.url}/v2", 5, ("me", "pw")
    twin.headers, twin.cookies = {"X-Twin": "1"}, {"twin": "1"}
    twin.get("/")
    direct.get("/")
    extras = {"Authorization", "X-Twin", "Cookie"}
    seen = [(r.target, extras & set(r.headers), r.connection) for r in server.requests]
    assert seen == [("/v2/", extras, 1), ("/", set(), 1)]
    assert (twin.timeout, direct.timeout, direct.auth) == (5, 60, None)


def test_what_a_copy_is_given_or_keeps_does_not_reach_the_original(direct, server):
    direct.cookies["theme"] = "dark"
    twin = copy.copy(direct)
    twin.headers["Authorization"], twin.params["user"], twin.keep_cookies = "ada", "ada", True
    server.answer(reply(headers={"Set-Cookie": "session=ada"}))
    twin.get("/")
    direct.get("/")
    assert dict(twin.cookies) == {"theme": "dark", "session": "ada"}
    assert "ada" not in f"{server.last.target} {server.last.headers}"


def test_request_options_lists_the_options_of_a_call():
    options = set(inspect.signature(Client.request).parameters) - {"self", "method", "url"}
    assert http.RequestOptions.__optional_keys__ == options


def test_the_pool_holds_a_hundred_unless_told_otherwise(direct, new_client, server):
    assert isinstance(direct.pool, greenpool.ConnectionPool)
    assert direct.pool.pool_for(server.url).max_size == 100
    assert new_client(max_size=3).pool.pool_for(server.url).max_size == 3


def test_closing_frees_every_descriptor_and_refuses_calls(connect):
    before = open_descriptors()
    with connect() as client:
        client.get("/")
    eventually(lambda: open_descriptors() <= before)
    with pytest.raises(ClientClosed) as caught:
        client.get("/")
    assert isinstance(caught.value, greenpool.PoolClosed)
    assert repr(client).endswith(" closed>")


def test_a_full_queue_refuses_at_once(new_client, serve):
    server = serve([head(200, {"Content-Length": 1}), stall])
    client = new_client(server.url, max_size=1, max_waiters=0)
    with client.get("/", stream=True), pytest.raises(ClientFull) as caught:
        client.get("/")
    assert isinstance(caught.value, greenpool.PoolFull)
    assert (caught.value.phase, caught.value.sent) == ("queue", False)


def test_a_refused_connect_names_the_origin_and_the_cause(new_client):
    origin = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(ConnectFailed) as caught:
        new_client().get(f"{origin}/path")
    error = caught.value
    assert (error.origin, error.phase, error.sent) == (origin, "connect", False)
    assert str(error).startswith(f"{origin} (connect): ")
    assert isinstance(error.__cause__, ConnectionRefusedError)
    assert error.waited > 0


@pytest.mark.parametrize(
    "kind",
    [k for k in vars(http).values() if isinstance(k, type) and issubclass(k, BaseException)],
)
def test_every_error_is_of_the_family_and_survives_pickling(kind):
    error = pickle.loads(pickle.dumps(kind("why", "http://api.test", "body")))
    assert type(error) is kind
    assert isinstance(error, http.RequestError)
    assert str(error) == "http://api.test (body): why"


def test_a_header_can_be_removed_and_given_again_in_one_list(direct, server):
    direct.get("/", headers=[("a", "1"), ("a", None), ("a", "2")])
    assert server.last.headers.getlist("a") == ["2"]
