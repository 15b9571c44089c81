"""What is meant for one origin does not reach another."""

import pytest

from greenpool.http import Client, Response
from tests.http.support import redirect

HARMLESS = {"Accept-Language": "en", "If-Match": "1", "Range": "bytes=0-", "Cache-Control": "x"}
SETTINGS = {
    "headers": {"X-Api-Key": "k", "Accept-Language": "en"},
    "auth": ("me", "pw"),
    "cookies": {"loose": "1"},
    "params": {"key": "k"},
}
PRIVATE = {"x-api-key", "authorization", "cookie"}


def names(request):
    return {name.lower() for name in request.headers}


def visit(*urls, **settings):
    """Call the first URL, be redirected through the rest, and return the last request."""
    onward = list(urls[1:])

    def web(request):
        return Response(302, headers={"Location": onward.pop(0)}) if onward else Response()

    return Client(transport=web, **SETTINGS, **settings).get(urls[0]).request


@pytest.mark.parametrize("status", [303, 307])
def test_only_harmless_headers_follow_a_redirect_elsewhere(connect, app, site, status):
    app.answer(redirect(site.replace("127.0.0.1", "localhost") + "/app", status))
    client = connect(headers={"X-Api-Key": "k"}, forward_headers=["Case"])
    client.post("/app", json=1, headers={"X-Own": "1", "Referer": "r", **HARMLESS})
    expected = {"case", "host", "user-agent", "accept", *map(str.lower, HARMLESS)}
    body = {"content-type", "content-length"} if status == 307 else set()
    assert names(app.last) - {"connection"} == expected | body  # which nginx adds


def test_a_whole_url_elsewhere_gets_only_the_harmless_and_the_calls_own(new_client, server, serve):
    client, other = new_client(server.url, **SETTINGS), serve()
    client.get(f"{server.url}/")
    assert (names(server.last) >= PRIVATE, server.last.target) == (True, "/?key=k")
    client.get(other.url)
    assert (names(other.last) & PRIVATE, other.last.target) == (set(), "/")
    assert other.last.headers["accept-language"] == "en"
    client.get(other.url, headers={"X-Api-Key": "own"}, auth=("a", "b"), cookies={"own": 1})
    assert [other.last.headers[name] for name in sorted(PRIVATE)] == ["Basic YTpi", "own=1", "own"]


@pytest.mark.parametrize(
    ("urls", "kept"),
    [
        (["http://a.test", "https://a.test"], True),
        (["http://a.test", "https://A.test:443/x", "/y"], True),
        (["http://a.test:81", "https://a.test"], False),
        (["http://a.test", "https://a.test:8443"], False),
        (["https://a.test", "http://a.test"], False),
        (["https://a.test", "https://sub.a.test"], False),
    ],
)
def test_only_an_upgrade_on_the_default_ports_keeps_everything(urls, kept):
    expected = PRIVATE if kept else set()
    assert names(visit(*urls)) & PRIVATE == expected
    assert names(visit(urls[1], base_url=urls[0])) & PRIVATE == expected


def test_another_origin_cannot_send_a_call_home_with_its_headers():
    request = visit("https://a.test", "https://b.test", "https://a.test/delete")
    assert not names(request) & {"x-api-key", "authorization"}


@pytest.mark.parametrize(
    ("forward", "aimed"), [(["X-API-KEY"], {"x-api-key"}), (True, PRIVATE)], ids=["named", "all"]
)
def test_more_headers_can_be_let_through(forward, aimed):
    settings = {"base_url": "https://a.test", "forward_headers": forward}
    assert names(visit("/", "https://b.test", **settings)) & PRIVATE == {"x-api-key"}
    assert names(visit("https://b.test", **settings)) & PRIVATE == aimed


def test_one_name_is_not_taken_for_a_list_of_letters():
    with pytest.raises(TypeError, match="list of names"):
        Client(forward_headers="X-Api-Key")


@pytest.mark.parametrize(
    ("url", "params", "target"),
    [
        ("/", None, "/?key=k&page=1"),
        ("/", {"page": 2, "q": "x"}, "/?page=2&q=x&key=k"),
        ("/", {"key": None}, "/?page=1"),
        ("/", [("page", 2)], "/?page=2&key=k"),
        ("/?page=3", None, "/?page=3&key=k"),
    ],
)
def test_a_clients_params_give_way_to_a_calls(direct, server, url, params, target):
    direct.params = {"key": "k"}
    direct.params["page"] = 1
    direct.get(url, params=params)
    assert server.last.target == target


def test_a_cookie_with_a_domain_goes_there_but_not_to_another_port_of_the_base():
    client = Client("https://a.test", transport=lambda request: Response())
    for host in ("a.test", "b.test"):
        client.cookies.set("id", host, domain=host)
    urls = ("/", "http://b.test", "https://a.test:8443", "http://a.test")
    sent = [client.get(url).request.headers.get("cookie") for url in urls]
    assert sent == ["id=a.test", "id=b.test", None, None]
