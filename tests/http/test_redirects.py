"""Following redirects, and what goes along."""

import io

import pytest

from greenpool.http import ConnectFailed, LimitExceeded, TooManyRedirects, TransferError
from tests.http.support import HANG_UP, redirect, reply
from tests.servers.content import SMALL_BODY
from tests.servers.process import free_port

SECRETS = {"authorization", "cookie"}


def secrets_in(request):
    return SECRETS & {name.lower() for name in request.headers}


@pytest.mark.parametrize("stream", [False, True])
def test_redirects_are_followed_on_one_connection_and_remembered(connect, app, site, stream):
    client = connect(max_size=1)
    app.answer(redirect("/redirect", 301))
    response = client.get("/app", stream=stream)
    assert (response.url, response.content) == (f"{site}/", SMALL_BODY)
    hops = [(hop.status_code, hop.url, hop.is_redirect) for hop in response.history]
    assert hops == [(301, f"{site}/app", True), (302, f"{site}/redirect", True)]
    assert response.history[0].text == "moved"
    assert client.pool.stats().created == 1


def test_following_can_be_turned_off_and_is_for_head(client):
    assert client.get("/redirect", allow_redirects=False).status_code == 302
    assert client.head("/redirect").status_code == 302
    assert client.head("/redirect", allow_redirects=True).status_code == 200


@pytest.mark.parametrize(
    ("location", "target"),
    [
        ("c", "/a/c"),
        ("../c?x=1#top", "/c?x=1"),
        ("?x=1", "/a/b?x=1"),
        ("/c/../d//e", "/d//e"),
        ("//127.0.0.1:{port}/c", "/c"),
        ("HTTP://127.0.0.1:{port}", "/"),
        ("/with space", "/with%20space"),
        ("/caf\xc3\xa9", "/caf%C3%A9"),
        ("/caf\xe9", "/caf%E9"),
    ],
)
def test_a_location_is_resolved_and_encoded(direct, server, location, target):
    server.answer(redirect(location.format(port=server.port)))
    direct.get("/a/b", params={"old": 1})
    assert server.last.target == target


@pytest.mark.parametrize("answer", [reply(status=302), redirect(""), redirect("/", 201)])
def test_a_reply_that_leads_nowhere_is_returned(direct, server, answer):
    server.answer(answer)
    response = direct.get("/")
    assert (response.is_redirect, response.history, len(server.requests)) == (False, [], 1)


@pytest.mark.parametrize("location", ["file:///etc/hostname", "http://[bad", "myapp:done"])
def test_a_location_that_is_not_http_is_an_error(direct, server, location):
    server.answer(redirect(location))
    with pytest.raises(TransferError, match=r"\(redirect\): bad Location"):
        direct.get("/")


@pytest.mark.parametrize(
    ("method", "status", "then"),
    [
        ("POST", 301, "GET"),
        ("POST", 302, "GET"),
        ("PUT", 302, "PUT"),
        ("PUT", 303, "GET"),
        ("POST", 307, "POST"),
        ("POST", 308, "POST"),
    ],
)
def test_the_status_decides_whether_method_and_body_are_kept(client, app, method, status, then):
    app.answer(redirect("/app/next", status))
    assert client.request(method, "/app", json=[1]).method == then
    expected = (b"", None) if then == "GET" else (b"[1]", "application/json")
    assert (app.last.method, app.last.body, app.last.headers.get("content-type")) == (
        then,
        *expected,
    )


def test_a_file_is_rewound_but_an_iterator_is_never_sent_again_empty(client, app):
    app.answer(redirect("/app", 307), reply(), redirect("/app", 307))
    file = io.BytesIO(b"skip:body")
    file.seek(5)
    client.post("/app", file)
    with pytest.raises(TransferError, match="can be read only once"):
        client.post("/app", iter([b"body"]))
    assert [request.body for request in app.requests] == [b"body"] * 3


def test_a_loop_ends_at_the_limit(direct, new_client, server):
    server.answer(*[redirect("/")] * 100)
    with pytest.raises(TooManyRedirects, match="max_redirects, 30") as caught:
        direct.get("/")
    assert isinstance(caught.value, LimitExceeded)
    assert len(server.requests) == 31
    assert len(new_client(server.url, max_redirects=69).get("/").history) == 69


def test_a_failure_after_a_redirect_says_that_something_was_sent(direct, server):
    server.answer(redirect(f"http://127.0.0.1:{free_port()}"))
    with pytest.raises(ConnectFailed) as caught:
        direct.post("/")
    assert caught.value.sent


def test_secrets_follow_within_the_origin(connect, app):
    app.answer(redirect("/app/next", headers={"Set-Cookie": "stored=1"}))
    connect(auth=("me", "pw"), cookies={"loose": 1}).get("/app", cookies={"own": 1})
    assert secrets_in(app.last) == SECRETS
    assert app.last.headers["cookie"] == "stored=1; loose=1; own=1"


@pytest.mark.parametrize("hop", ["port", "host", "downgrade"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"auth": ("me", "pw"), "cookies": {"loose": 1}}, {"cookies": {"own": 1}}),
        ({"headers": {"Authorization": "Bearer x", "Cookie": "a=1"}}, {}),
        ({}, {"headers": {"authorization": "Bearer x", "cookie": "a=1", "Host": "first.test"}}),
    ],
)
def test_secrets_do_not_follow_to_another_origin(new_client, serve, certs, hop, settings, options):
    other = serve(redirect("/deeper"))
    url = other.url.replace("127.0.0.1", "localhost") if hop == "host" else other.url
    tls = certs.server_context() if hop == "downgrade" else None
    first = serve(redirect(url, headers={"Set-Cookie": "stored=1"}), tls=tls)
    new_client(first.url, **settings).get("/", **options)
    assert secrets_in(first.last) == SECRETS
    assert [secrets_in(request) for request in other.requests] == [set(), set()]
    assert other.last.headers["host"] == url.removeprefix("http://")


def test_secrets_do_not_follow_a_downgrade_further_down_the_chain(direct, server, serve, certs):
    plain = serve(redirect("/deeper"))
    onward = redirect(f"http://localhost:{plain.port}", headers={"Set-Cookie": "stored=1"})
    secure = serve(onward, tls=certs.server_context())
    server.answer(redirect(f"https://localhost:{secure.port}"))
    direct.get("/")
    assert [secrets_in(request) for request in plain.requests] == [set(), set()]


def test_a_login_on_another_port_gets_its_own_cookies_back(direct, server, serve):
    login = serve(redirect("/check", headers={"Set-Cookie": "login=1"}), redirect(server.url))
    server.answer(redirect(login.url, headers={"Set-Cookie": "state=1"}))
    direct.get("/")
    assert login.last.headers["cookie"] == "login=1"
    assert "state=1" in server.last.headers["cookie"]


@pytest.mark.parametrize(
    "answer",
    [[redirect("/next")[:-1], HANG_UP], redirect("/next", headers={"Content-Encoding": "gzip"})],
)
def test_a_redirect_with_a_broken_body_is_followed(direct, server, answer):
    server.answer(answer, reply(b"there"), answer)
    assert direct.get("/").text == "there"
    with pytest.raises(TransferError):
        direct.get("/", allow_redirects=False)
