"""Middleware, and the requests and responses that it handles."""

import copy
import io
import math
import pickle
import re

import gevent
import pytest
from gevent.event import Event

from greenpool.http import (
    Client,
    Headers,
    InvalidRequest,
    LimitExceeded,
    Middleware,
    Request,
    RequestTimeout,
    Response,
    ResponseHeaders,
    TransferError,
    Upload,
    intercept,
)
from tests.http.support import CHUNKED, LAST_CHUNK, SHORT, chunk, drip, redirect, reply, stall
from tests.support import ROOT

ENDLESS = [CHUNKED, chunk(b"start"), stall]


def twice(request, send):
    send(request)
    return send(request)


def adding(**headers) -> Middleware:
    def add(request, send):
        request.headers.update(headers)
        return send(request)

    return add


def test_the_first_middleware_is_the_outermost(connect):
    order = []

    def named(name):
        def middleware(request, send):
            order.append(name)
            response = send(request)
            order.append(name.upper())
            return response

        return middleware

    connect(middleware=map(named, "abc")).get("/")
    assert "".join(order) == "abcCBA"


def test_every_part_of_a_request_can_be_changed(connect, app):
    def change(request, send):
        assert (request.method, request.path_url, request.body) == ("POST", "/x?a=1", b"old")
        assert isinstance(request.headers, Headers)
        request.method, request.body = "put", "the new é"
        request.url = request.url.replace("/x", "/app/é")
        request.headers["X-New"] = "1"
        del request.headers["USER-AGENT"]
        return send(request)

    response = connect(middleware=[change]).post("/x?a=1", b"old", headers={"Content-Length": 3})
    seen = app.last
    assert (seen.method, seen.target, seen.body) == ("PUT", "/app/%C3%A9?a=1", "the new é".encode())
    assert ("x-new" in seen.headers, "user-agent" in seen.headers) == (True, False)
    assert (response.request.method, response.request.headers["x-new"]) == ("PUT", "1")


def test_each_redirect_and_retry_starts_from_the_callers_request(new_client, server):
    counts = []

    def mark(request, send):
        counts.append(request.resend_count)
        request.headers["X-Marks"] = request.headers.get("x-marks", "") + "!"
        return send(request)

    server.answer(redirect("/next"), reply(status=503))
    client = new_client(server.url, middleware=[mark], retries=1)
    client.get("/")
    assert [request.headers["x-marks"] for request in server.requests] == ["!"] * 3
    assert (counts, "x-marks" in client.headers) == ([0, 1, 2], False)


def test_a_request_that_middleware_makes_shares_the_deadline(new_client, server):
    def other(request, send):
        return send(Request("GET", f"{server.url}/other", {"X": "1"}))

    server.answer(stall)
    with pytest.raises(RequestTimeout):
        new_client(server.url, middleware=[other]).get("/", timeout=SHORT)


def test_a_discarded_stream_makes_way_for_the_next_request(connect, app):
    app.answer(ENDLESS)
    client = connect(middleware=[twice], max_size=1, timeout=5)
    assert client.get("/app", stream=True).content == b"ok"


@pytest.mark.parametrize("ending", [lambda: Response(204), lambda: 1 / 0, lambda: None])
def test_a_stream_is_closed_however_middleware_ends(connect, app, ending):
    held = []

    def discard(request, send):
        held.append(send(request))
        return ending()

    app.answer(ENDLESS)
    client = connect(middleware=[discard])
    try:
        assert client.get("/app", stream=True).status_code == 204
    except ZeroDivisionError:
        pass
    except TypeError as error:
        assert "discard must return a Response, not NoneType" in str(error)
    assert client.pool.stats().borrowed == 0
    with pytest.raises(TransferError, match="middleware"):
        held[0].content  # noqa: B018


@pytest.mark.parametrize("read", [True, False])
def test_middleware_can_change_a_body_as_it_arrives(connect, app, read):
    def shout(request, send):
        response = send(request)
        return Response(content=map(bytes.upper, response.iter_content()))

    go_on = Event()
    app.answer([CHUNKED, chunk(b"a"), lambda _: go_on.wait(), chunk(b"b"), LAST_CHUNK])
    client = connect(middleware=[shout])
    with client.get("/app", stream=True) as response:
        assert client.pool.stats().borrowed == 1
        if read:
            go_on.set()
            assert response.content == b"AB"
    assert client.pool.stats().borrowed == 0


def test_a_file_can_be_sent_twice_but_an_iterator_cannot(connect, app):
    client = connect(middleware=[twice])
    client.post("/app", io.BytesIO(b"body"))
    with pytest.raises(InvalidRequest, match="read already") as caught:
        client.post("/app", iter([b"body"]))
    assert [request.body for request in app.requests] == [b"body"] * 3
    assert caught.value.sent


def test_a_second_send_has_the_cookies_that_the_first_got(new_client, server):
    server.answer(reply(status=401, headers={"Set-Cookie": "challenge=1"}))
    new_client(server.url, middleware=[twice]).get("/")
    assert server.last.headers["cookie"] == "challenge=1"


@pytest.mark.parametrize("by_redirect", [True, False])
def test_secrets_that_middleware_adds_stay_with_the_origin(new_client, server, serve, by_redirect):
    def vouch(request, send):
        request.foreign = False
        return send(request)

    other = serve()
    add = adding(Authorization="Bearer x", Key="k", traceparent="t", Accept="a/b")
    for middleware in ([add], [add, vouch]):
        server.answer(redirect(other.url))
        client = new_client(server.url, middleware=middleware)
        client.get("/" if by_redirect else other.url)
    names = ("authorization", "key", "traceparent", "accept")
    assert [[request.headers.get(name) for name in names] for request in other.requests] == [
        [None, None, "t", "a/b"],
        ["Bearer x", "k", "t", "a/b"],
    ]


def test_the_manuals_refresh_serves_a_hundred_401s_with_one_new_token(new_client, server):
    page = (ROOT / "docs" / "guides" / "middleware.md").read_text("utf-8")
    names = {}
    example = re.search(r"(?s)from collections.*?(?=\nlogin)", page)[0]
    exec(f"from greenpool.http import *\n{example}", names)
    issued, all_in = [], Event()

    def fetch_token():
        gevent.sleep(0.01)
        issued.append(f"t{len(issued)}")
        return issued[-1]

    def check(request):
        if len(server.requests) == 100:
            all_in.set()
        all_in.wait()
        return reply(status=200 if request.headers["authorization"] == "Bearer t1" else 401)

    server.answer(*[check] * 200)
    client = new_client(server.url, middleware=[names["Bearer"](fetch_token)])
    calls = [gevent.spawn(client.get, "/") for _ in range(100)]
    assert [call.get().status_code for call in calls] == [200] * 100
    assert (issued, len(server.requests)) == (["t0", "t1"], 200)


def test_a_transport_stands_in_for_the_network_under_cookies_auth_and_redirects():
    seen = []

    def site(request):
        seen.append(request)
        if request.path_url == "/login":
            return Response(307, headers={"Location": "/home", "Set-Cookie": "id=1"})
        assert isinstance(request.body, Upload)
        return Response(content=iter([b"got ", b"", request.body.read()]))

    client = Client("http://site.test", transport=site, auth=("me", "pw"))
    response = client.post("/login", io.BytesIO(b"it"))
    assert (response.text, response.url, response.peer) == ("got it", "http://site.test/home", None)
    assert (seen[1].headers["cookie"], "authorization" in seen[1].headers) == ("id=1", True)
    assert client.pool.pools() == []


def test_an_interceptor_covers_existing_clients_until_its_block_ends(direct, server):
    canned = Response(418)
    with intercept(lambda request, send: canned if "tea" in request.url else send(request)):
        responses = [direct.get(path) for path in ("/tea/1", "/tea/2", "/real")]
    assert [response.status_code for response in responses] == [418, 418, 200]
    assert [response.url[-1] for response in responses] == ["1", "2", "l"]
    assert direct.get("/tea").status_code == 200


def test_a_response_can_be_made_and_its_headers_changed():
    response = Response(404, headers=[("X-A", "1"), ("X-A", "2")], json={"é": 1})
    assert (response.reason, response.json(), response.ok) == ("Not Found", {"é": 1}, False)
    headers = response.headers
    assert isinstance(headers, ResponseHeaders)
    assert dict(headers) == {"X-A": "1, 2", "Content-Type": "application/json"} == headers
    headers["content-type"] = "text/plain; charset=latin-1"
    assert (headers.pop("x-a"), len(headers), headers.get("x-a")) == ("1, 2", 1, None)
    assert pickle.loads(pickle.dumps(response)).encoding == "iso8859-1"
    with pytest.raises(AttributeError, match="request="):
        response.url  # noqa: B018


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Response("200"), "status_code"),
        (lambda: Response(content={"a": 1}), "use json"),
        (lambda: Response(content=b"a", json=1), "cannot be combined"),
        (lambda: Response(reason="OK\r\nX: 1"), "cannot hold"),
        (lambda: Request("GET", "/path"), "must begin with http"),
        (lambda: Request("GET /", "http://a.test"), "not a legal method"),
        (lambda: Request("GET", "http://a.test", {"X": "\n"}), "cannot hold"),
        (lambda: setattr(Request("GET", "http://a.test"), "path_url", "/\r\n"), "cannot hold"),
        (lambda: Client(middleware=twice), "list of functions"),
        (lambda: Client(transport="app"), "must be a function"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_middleware_can_bound_its_own_wait_by_the_deadline(new_client, server):
    def wait(request, send):
        with request.time_limit():
            stall()

    client = new_client(server.url, middleware=[wait])
    with pytest.raises(RequestTimeout) as caught:
        client.get("/", timeout=SHORT)
    assert not caught.value.sent
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.01):
        client.get("/", timeout=math.inf)


def shouting(request, send):
    request.path_url = f"/app{request.path_url}"
    request.body = (bytes(piece).upper() + b"!" for piece in request.body)
    return send(request)


def test_a_request_that_is_sent_again_is_not_changed_twice(connect, app):
    connect(middleware=[twice, shouting]).post("/x", io.BytesIO(b"a"))
    assert [(request.target, request.body) for request in app.requests] == [("/app/x", b"A!")] * 2


def test_a_spent_iterator_does_not_pass_for_an_empty_body_once_it_is_wrapped(connect, app):
    with pytest.raises(InvalidRequest, match="read already") as caught:
        connect(middleware=[twice, shouting]).post("/x", iter([b"a"]))
    assert ([request.body for request in app.requests], caught.value.sent) == ([b"A!"], True)


def test_two_readers_of_one_file_do_not_get_each_others_pieces():
    content = b"a" * 1_000_000 + b"b" * 1_000_000
    upload = Upload(io.BytesIO(content))
    first = iter(upload)
    next(first)
    assert b"".join(upload) == content
    with pytest.raises(InvalidRequest, match="two requests at once"):
        next(first)


def rebuilding(request, send):
    return send(Request(request.method, request.url, request.headers, request.body))


def upgrading(request, send):
    request.url = request.url.replace("http:", "https:")
    return send(request)


def with_key(request, send):
    request.url = request.url.replace("key=theirs", "key=ours") + "&token=ours"
    request.headers["Key"] = "ours"
    return send(request)


@pytest.mark.parametrize(
    "chain", [[with_key], [with_key, rebuilding], [rebuilding, with_key], [upgrading, with_key]]
)
def test_no_way_of_changing_a_foreign_request_gives_it_the_secrets(chain):
    def web(request):
        is_home = request.origin.host == "a.test"
        return Response(302 if is_home else 200, headers={"Location": "http://b.test/?key=theirs"})

    response = Client("http://a.test", middleware=chain, transport=web).get("/?key=theirs")
    sent = [each.request for each in (*response.history, response)]
    assert [(request.path_url, request.headers.get("key")) for request in sent] == [
        ("/?key=ours&token=ours", "ours"),
        ("/?key=theirs", None),
    ]


def test_a_request_that_middleware_makes_is_signed_and_streamed_within_the_origin(
    new_client, server, serve
):
    def sign(request):
        request.headers["Signature"] = "ours"

    def aside(request, send):
        send(Request("GET", other.url, {"Key": "its own"}))
        return rebuilding(request, send)

    other = serve()
    server.answer(ENDLESS)
    with new_client(server.url, auth=sign, middleware=[aside]).get("/", stream=True, timeout=5):
        assert server.last.headers["signature"] == "ours"
    assert dict(other.last.headers).keys() == {"Host", "Key"}


def test_a_body_that_middleware_streams_keeps_the_calls_deadline_and_limit(new_client, server):
    def relay(request, send):
        request.stream = True
        return Response(content=send(request).iter_content())

    client = new_client(server.url, middleware=[relay], max_body_size=1000)
    server.answer([CHUNKED, drip(chunk(b"x" * 300) + LAST_CHUNK)], reply(b"x" * 1001))
    with pytest.raises(RequestTimeout):
        client.get("/", timeout=2 * SHORT)
    with pytest.raises(LimitExceeded):
        client.get("/")


def test_a_cached_response_does_not_show_another_callers_redirects(new_client, server):
    cache = {}

    def cached(request, send):
        if request.url not in cache:
            cache[request.url] = send(request)
        return cache[request.url]

    server.answer(redirect("/page"))
    client = new_client(server.url, middleware=[cached])
    assert len(client.get("/login?token=secret").history) == 1
    assert client.get("/page").history == []


def test_a_copy_of_a_responses_headers_can_be_changed_apart():
    response = Response(headers={"A": "1"})
    copy.copy(response.headers)["A"] = "2"
    assert response.headers["a"] == "1"


def test_a_header_put_on_a_canned_response_is_for_that_call_alone():
    def label(request, send):
        response = send(request)
        response.headers.setdefault("User", request.path_url)
        return response

    canned = Response()
    client = Client("http://a.test", middleware=[label], transport=lambda request: canned)
    assert [client.get(path).headers["user"] for path in ("/ada", "/bob")] == ["/ada", "/bob"]
