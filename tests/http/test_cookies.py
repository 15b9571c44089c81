"""The cookie jar."""

import pickle
import time
from http.cookiejar import CookieJar, DefaultCookiePolicy
from http.cookies import SimpleCookie

import pytest
from requests.cookies import RequestsCookieJar

from greenpool.http import Cookies, LimitExceeded
from tests.http.support import redirect, reply


def setting(*cookies):
    return reply(headers=[("Set-Cookie", cookie) for cookie in cookies])


@pytest.fixture
def client(connect):
    return connect(keep_cookies=True)


@pytest.fixture
def web(new_client, server):
    """A client for which ``server``, as its proxy, stands in for every host."""
    client = new_client(proxy=server.url, keep_cookies=True)

    def visit(url, *cookies, **options):
        server.answer(setting(*cookies))
        client.get(url, **options)
        return server.last.headers.get("cookie")

    visit.jar = client.cookies
    return visit


def test_cookies_come_back_on_later_calls(client):
    first = client.get("/cookies")
    assert (first.text, dict(first.cookies)) == ("", {"first": "1", "second": "2"})
    assert client.get("/cookies").text == "first=1; second=2"
    assert client.get("/").cookies.get_dict() == {}


def test_a_calls_cookies_override_for_that_call_only(client):
    client.get("/cookies")
    assert client.get("/cookies", cookies={"first": 9, "b": b"x"}).text == "second=2; first=9; b=x"
    assert client.get("/cookies", headers={"Cookie": "raw=1"}).text == "raw=1"
    assert client.get("/cookies").text == "first=1; second=2"


def test_a_cookie_stays_with_its_host_or_its_domain(web):
    web("http://a.site.test", "host=1", "wide=1; Domain=site.test", "theft=1; Domain=other.test")
    web("http://a.site.test", "tld=1; Domain=test")
    assert sorted(web("http://a.site.test:81").split("; ")) == ["host=1", "wide=1"]
    assert web("http://sub.a.site.test") == web("http://site.test") == "wide=1"
    assert web("http://other.test") is web("http://evilsite.test") is None


def test_a_cookie_stays_within_its_path(web):
    web("http://site.test/app/login", "root=1; Path=/", "implied=1", "deep=1; Path=/app/x")
    assert web("http://site.test/app/x/y?q") == "deep=1; implied=1; root=1"
    assert web("http://site.test/app") == "implied=1; root=1"
    assert web("http://site.test/apple") == web("http://site.test/") == "root=1"


def test_a_secure_cookie_needs_tls(new_client, serve, certs, server):
    secure = serve(setting("a=1; Secure"), tls=certs.server_context())
    client = new_client(keep_cookies=True)
    client.cookies.set("b", "1", secure=True)
    for url in (secure.url, secure.url, server.url):
        client.get(url)
    assert secure.last.headers["cookie"] == "a=1; b=1"
    assert "cookie" not in server.last.headers


def test_a_server_can_change_and_delete_its_cookies_in_order(web):
    web("http://site.test", "a=1", "b=1")
    assert web("http://site.test", "a=2", "b=; Max-Age=0") == "a=1; b=1"
    assert web("http://site.test", "c=1", "c=; Expires=Thu, 01 Jan 1970 00:00:00 GMT") == "a=2"
    assert web("http://site.test", "a=; Max-Age=0", "a=3") == "a=2"
    assert web("http://site.test") == "a=3"


def test_a_cookie_expires(web, monkeypatch):
    web("http://site.test", "brief=1; Max-Age=1000", "lasting=1")
    assert web("http://site.test") == "brief=1; lasting=1"
    later = time.time() + 1001
    monkeypatch.setattr(time, "time", lambda: later)
    assert "brief" not in web.jar
    assert web("http://site.test") == "lasting=1"


def test_a_repeated_cookie_is_taken_again_after_a_clear(web):
    web("http://site.test", "a=1")
    web.jar.clear()
    assert web("http://site.test", "a=1") is None
    assert web("http://site.test") == "a=1"


@pytest.mark.parametrize("host", ["localhost", "service", "127.0.0.1", "site.test"])
def test_a_domain_that_is_the_host_itself_works(web, host):
    web.jar.set("given", "1", domain=host)
    web(f"http://{host}", f"served=1; Domain={host}")
    assert web(f"http://{host}") == "given=1; served=1"
    assert web.jar.get_dict(domain=host) == {"given": "1", "served": "1"}
    assert web("http://other") is None


def test_odd_cookies_do_not_break_later_calls(web):
    web("http://site.test", "", "=", "bare", 'q="a b"', "l=\xe9", "c=\x01", "e=1; Expires=soon")
    assert sorted(web("http://site.test").split("; ")) == ["bare", "e=1", "l=é", 'q="a b"']


def test_a_servers_cookie_beats_one_set_by_name_until_that_is_set_again(web):
    web.jar["session"] = "mine"
    assert web("http://site.test", "session=theirs") == "session=mine"
    assert (web("http://site.test"), web.jar["session"]) == ("session=theirs", "theirs")
    web.jar["session"] = "again"
    assert web("http://site.test") == "session=again"


def test_a_cookie_can_be_set_for_a_domain_or_a_path(web):
    web.jar.set("a", "1", domain="one.test")
    web.jar.set("a", "2", domain="two.test", path="/x")
    web.jar.set("b", "3", path="/x")
    assert (web("http://www.one.test/"), web("http://two.test/")) == ("a=1", None)
    assert web("http://two.test/x") == "a=2; b=3"
    assert (web.jar.get("a", domain="one.test"), web.jar.get("a", path="/x")) == ("1", "2")
    web.jar.set("a", None, domain="two.test")
    assert web("http://two.test/x") == "b=3"


def test_the_jar_reads_like_a_dictionary():
    jar = Cookies({"a": "secret", "b": 2, "c": None})
    assert dict(jar) == dict(jar.items()) == {"a": "secret", "b": "2"}
    assert (list(jar.keys()), list(jar.values())) == (["a", "b"], ["secret", "2"])
    assert ([cookie.name for cookie in jar], len(jar)) == (["a", "b"], 2)
    assert "secret" not in f"{jar} {jar!r}"
    assert (jar.pop("b"), jar.pop("b", "gone"), jar.get("b", "gone")) == ("2", "gone", "gone")
    del jar["a"]
    assert not jar
    with pytest.raises(KeyError):
        del jar["a"]


@pytest.mark.parametrize("clone", [Cookies.copy, lambda jar: pickle.loads(pickle.dumps(jar))])
def test_a_copy_of_the_jar_is_independent(direct, server, clone):
    direct.keep_cookies = True
    server.answer(setting("stored=1"))
    direct.get("/")
    direct.cookies["loose"] = "1"
    original, direct.cookies = direct.cookies, clone(direct.cookies)
    original.clear()
    direct.get("/")
    assert server.last.headers["cookie"] == "stored=1; loose=1"


def test_a_jar_from_requests_is_understood(web):
    jar = RequestsCookieJar()
    jar.set("anywhere", "1")
    jar.set("here", "1", domain="site.test")
    jar.set("there", "1", domain="other.test")
    assert web("http://site.test", cookies=jar) == "anywhere=1; here=1"
    web.jar.update(jar)
    assert web("http://other.test") == "there=1; anywhere=1"


def test_a_policy_can_turn_cookies_off(web):
    web("http://site.test", "before=1")
    assert web("http://site.test") == "before=1"
    web.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    assert web("http://site.test", "after=1") is None
    assert "after" not in web.jar


def test_a_simple_cookie_gives_its_values(direct, server):
    direct.cookies.update(SimpleCookie("a=1; Path=/"))
    direct.get("/", cookies=SimpleCookie('b="x y"'))
    assert server.last.headers["cookie"] == 'a=1; b="x y"'


@pytest.mark.parametrize(
    "options", [{"cookies": {"id": "old", "b": "2"}}, {"headers": {"Cookie": "id=old; b=2"}}]
)
@pytest.mark.parametrize(("change", "sent"), [("id=new", "id=new; b=2"), ("id=; Max-Age=0", "b=2")])
def test_a_redirect_can_replace_or_delete_a_calls_own_cookie(direct, server, options, change, sent):
    server.answer(redirect("/home", headers={"Set-Cookie": change}))
    direct.get("/login", **options)
    assert [each.headers["cookie"] for each in server.requests] == ["id=old; b=2", sent]


def test_a_servers_cookie_lasts_for_one_call_by_default(connect, app):
    client = connect(cookies={"own": "1"})
    app.answer(redirect("/app/next", headers={"Set-Cookie": "user=ada"}), setting("late=1"))
    response = client.get("/app")
    client.get("/app")
    sent = [request.headers["cookie"] for request in app.requests]
    assert sent == ["own=1", "user=ada; own=1", "own=1"]
    assert (dict(client.cookies), dict(response.cookies)) == ({"own": "1"}, {"late": "1"})


@pytest.mark.parametrize(("keep", "sent"), [(None, "a=1"), (False, None)])
@pytest.mark.parametrize("assigned", [False, True])
def test_a_jar_turns_keeping_on_unless_it_was_refused(new_client, server, keep, sent, assigned):
    client = new_client(server.url, keep_cookies=keep, cookies=None if assigned else CookieJar())
    if assigned:
        client.cookies = CookieJar()
    server.answer(setting("a=1"))
    client.get("/")
    client.get("/")
    assert server.last.headers.get("cookie") == sent


@pytest.mark.parametrize(
    "clone", [lambda jar: jar, Cookies, lambda jar: pickle.loads(pickle.dumps(Cookies(jar).copy()))]
)
@pytest.mark.parametrize("assigned", [False, True])
def test_a_jars_policy_goes_with_it(new_client, server, clone, assigned):
    jar = clone(CookieJar(DefaultCookiePolicy(blocked_domains=["bad.test"])))
    client = new_client(proxy=server.url, cookies=None if assigned else jar)
    if assigned:
        client.cookies = jar
    for host in ("bad.test", "good.test", "sub.good.test"):
        server.answer(setting("a=1"))
        client.get(f"http://{host}")
        assert "cookie" not in server.last.headers
    assert sorted(cookie.domain for cookie in client.cookies) == ["good.test", "sub.good.test"]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "site.test"])
def test_a_host_can_delete_its_own_cookie_and_no_other_host_can(web, host):
    web(f"http://{host}", f"a=1; Domain={host}")
    for domain in (host, f"{host}.local"):
        web("http://other.test", f"a=; Domain={domain}; Max-Age=0")
    assert web(f"http://{host}", f"a=; Domain={host}; Max-Age=0") == "a=1"
    assert (web(f"http://{host}"), len(web.jar)) == (None, 0)


def test_cookies_go_by_an_overridden_host(new_client, server):
    client = new_client(server.url, keep_cookies=True)
    server.answer(setting("a=1; Domain=site.test"))
    assert client.get("/", headers={"Host": "www.site.test"}).cookies["a"] == "1"
    for host in ("site.test:8080", "other.test", None):
        client.get("/", headers={"Host": host})
    assert [request.headers.get("cookie") for request in server.requests[1:]] == ["a=1", None, None]


def test_redirects_cannot_pile_up_cookies_without_end(direct, server, monkeypatch):
    monkeypatch.setattr("greenpool.http.call_cookies.MAX_SET_COOKIES", 2)
    server.answer(*(redirect("/", headers={"Set-Cookie": f"c{n}=1"}) for n in range(9)))
    with pytest.raises(LimitExceeded, match="over 2 cookies"):
        direct.get("/")
    assert len(server.requests) == 3


def test_a_value_that_is_changed_on_the_cookie_itself_is_sent(direct, server):
    direct.cookies["id"] = "0"
    (cookie,) = direct.cookies
    for cookie.value in "122":
        direct.get("/")
    assert [request.headers["cookie"] for request in server.requests] == ["id=1", "id=2", "id=2"]
