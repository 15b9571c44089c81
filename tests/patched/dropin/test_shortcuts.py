"""The short cuts in requests give what requests gives, and notice every change at once."""

import gc
import http.cookiejar
import os
import random
import sys
import time
import urllib.parse
from functools import cache, partial

import pytest
import requests
import urllib3

import greenpool
from greenpool.integrations.urllib3.shortcuts import SHORTCUTS
from greenpool.integrations.urllib3.urls import SHORTCUTS as IN_URLLIB3
from tests.recorder import Recorder, reply

DROP_IN = "greenpool.integrations.urllib3"
HOLDERS = (dict, list, set, tuple, type(cache(id)))
ADAPTER = requests.adapters.HTTPAdapter()


def joined(rng, *parts):
    return "".join(rng.choices(parts, k=rng.randrange(4)))


def prepared(session, url, **options):
    try:
        request = session.prepare_request(requests.Request("GET", url, **options))
        return request.url, list(request.headers.items()), ADAPTER.request_url(request, {})
    except (ValueError, AttributeError) as error:
        return type(error), str(error)


def assert_same(cases):
    stock = [case() for case in cases]
    with greenpool.patch_urllib3():
        for case, expected in zip(cases, stock, strict=True):
            assert case() == expected, case


def test_every_short_cut_fits_the_installed_requests_and_is_undone():
    def functions():
        return [getattr(shortcut.owner, shortcut.name) for shortcut in shortcuts]

    shortcuts = (*SHORTCUTS, *IN_URLLIB3)
    before = functions()
    with greenpool.patch_urllib3():
        assert [function.__wrapped__ for function in functions()] == before
    assert functions() == before


def random_url(rng):
    schemes = [
        *["http://", "https://"] * 6,
        "HTTP://",
        " http://",
        "http://u:p@",
        "ftp://",
        "ftp://[",
    ]
    hosts = [*["a.test", "a_b.test.", "127.0.0.1"] * 6, "A.test", "é.test", ".a", "[::1]"]
    ports = [*["", ":80", ":64999"] * 6, ":65535", ":65536", ":080", ":0", ":"]
    steps = [*["/", "/a", "/B-_~", "a.", ":@!$&'()*+,="] * 6, "/.", "/..", "%2f", "%41", *" ;é"]
    queries = [*["?", "?a=b", "&c", "/?;:@"] * 6, "%", "#", "#x", "[", "\n"]
    start = "".join(map(rng.choice, (schemes, hosts, ports)))
    return start + joined(rng, *steps) + joined(rng, *queries)


def test_urls_are_prepared_the_same():
    rng, session = random.Random(1), requests.Session()
    params = [None, {}, {"a": None}, {"q": "a b~%41é/", "n": [1, 2]}, "a=%41", [("a", 1)]]
    urls = [random_url(rng) for _ in range(1500)]
    assert_same([partial(prepared, session, url, params=rng.choice(params)) for url in urls])


def test_a_manager_parses_urls_the_same():
    def parsed(url):
        try:
            return urllib3.poolmanager.parse_url(url)
        except ValueError as error:
            return type(error), str(error)

    rng, stock = random.Random(2), urllib3.poolmanager.parse_url
    assert_same([partial(parsed, random_url(rng)) for _ in range(1500)])
    assert urllib3.poolmanager.parse_url is stock


def test_a_pool_encodes_targets_the_same(monkeypatch):
    def encoded(target):
        return urllib3.connectionpool._encode_target(target)

    rng = random.Random(3)
    targets = ["/" + random_url(rng).partition("//")[2].partition("/")[2] for _ in range(1500)]
    assert_same([partial(encoded, target) for target in targets])
    monkeypatch.setattr(urllib3.util.url, "_encode_invalid_chars", lambda text, safe: "/own")
    assert_same([partial(encoded, "/a")])


def test_headers_are_merged_and_checked_the_same():
    def random_headers():
        names = [*["Accept", "accept", "X-A", "x-a"] * 4, "X:A", " X", "X\nA", "", b"X-B"]
        values = [*["1", "a b", None] * 4, "", " a", "a\n", "a\r\nb", "é", b"1", 5]
        return {rng.choice(names): rng.choice(values) for _ in range(rng.randrange(3))}

    rng, cases = random.Random(1), []
    for _ in range(500):
        session = requests.Session()
        session.headers.update(random_headers())
        cases.append(partial(prepared, session, "http://a.test/", headers=random_headers()))
    assert_same(cases)


def test_each_call_gets_the_same_cookies():
    choices = {
        "name": "ab",
        "value": ["1", "2", "a b", "", '"q"'],
        "domain": ["", "a.test", ".a.test", "www.a.test"],
        "path": ["/", "/", "", "/api", "/api/", "/a%2Fb"],
        "secure": [False, True],
        "port": [*[None] * 9, "8080"],
        "expires": [*[None, 2**33] * 4, 1],
        "version": [*[0] * 9, 1],
    }
    rng, cases = random.Random(1), []
    for _ in range(60):
        session = requests.Session()
        for _ in range(rng.randrange(5)):
            cookie = session.cookies.set(**{key: rng.choice(each) for key, each in choices.items()})
            cookie.value = rng.choice([*[cookie.value] * 9, None])
        for origin in (
            "http://a.test",
            "https://a.test",
            "http://www.a.test:8080",
            "http://ba.test",
        ):
            for path in ("/", "/api", "/apis", "/api/1", "/a%2fb/c"):
                cases.append(partial(prepared, session, origin + path))
        for headers in ({"Host": "other.test"}, {"Cookie": "own=1"}):
            cases.append(partial(prepared, session, "http://a.test/", headers=headers))
    assert_same(cases)


def test_random_calls_send_the_same_bytes_or_fail_the_same():
    def random_call():
        names = [*["X-A", "Host", "User-Agent", "Accept-Encoding", "Cookie"] * 3, b"X-B", "X A"]
        values = [*["1", "a b", None] * 3, "", "é", "€", b"\xe9", "a\tb", "a\0", "a\r\n b", 5]
        bodies = [
            *({"data": each} for each in (None, "", "é", b"", b"a" * 70_000, {"a": "é b"}, 5)),
            *({"json": each} for each in ({}, {"é": 1}, float("nan"))),
            {"data": bytearray(b"ab")},
        ]
        return {
            "method": rng.choice(["GET", "get", "POST", "PUT", "DELETE", "PURGE"]),
            "url": server.url + "/" + random_url(rng).partition("//")[2],
            "headers": {rng.choice(names): rng.choice(values) for _ in range(rng.randrange(3))},
            "params": rng.choice([None, {"q": "a b", "n": [1, None]}, "a=%41"]),
            "cookies": rng.choice([None, {"c": "1"}, {"b": "é;"}, {"c": 5}]),
            "auth": rng.choice([None, None, ("u", "p")]),
            **rng.choice(bodies),
        }

    def outcomes():
        with requests.Session() as session:
            for call in calls:
                try:
                    response = session.request(**call, timeout=20)
                except Exception as error:
                    yield type(error), str(error)
                else:
                    yield server.requests.pop()[1], response.headers, session.cookies.items()

    rng = random.Random(1)
    with Recorder(reply(b"", b"Set-Cookie: a=1; Path=/", b"Set-Cookie: b=2")) as server:
        calls = [random_call() for _ in range(200)]
        stock = list(outcomes())
        with greenpool.patch_urllib3():
            for call, ours, theirs in zip(calls, outcomes(), stock, strict=True):
                assert ours == theirs, call
    assert 50 < sum(type(each[0]) is bytes for each in stock) < 190


def test_any_name_can_be_a_keyword_for_a_header(patch):
    assert requests.structures.CaseInsensitiveDict(stock="1") == {"Stock": "1"}


def test_a_subclass_that_encodes_parameters_its_own_way_is_obeyed():
    class Unquoted(requests.PreparedRequest):
        _encode_params = staticmethod(lambda params: "q=a b")

    def case():
        (request := Unquoted()).prepare_url("http://a.test/", {"q": 1})
        return request.url

    assert_same([case])


def test_no_secret_is_kept_apart_from_its_owner(patch, monkeypatch):
    def held(*others):
        """Search the containers and caches in the drop-in's modules."""
        modules = [each for name, each in sys.modules.items() if name.startswith(DROP_IN)]
        texts, seen, left = [], set(), [*map(vars, modules), *others]
        while left:
            inner = gc.get_referents(*left)
            texts += (os.fsdecode(each) for each in inner if type(each) in (str, bytes))
            left = [each for each in inner if isinstance(each, HOLDERS) and id(each) not in seen]
            seen.update(map(id, left))
        return [secret for secret in secrets if secret in "".join(texts)]

    secrets = variable, proxy, cookie, password = [f"secret-{n}" for n in range(4)]
    monkeypatch.setenv("API_KEY", variable)
    monkeypatch.setenv("ftp_proxy", proxy)
    with Recorder() as server, requests.Session() as session:
        session.get(server.url, cookies={"id": cookie})
    manager = urllib3.PoolManager(key_password=password)
    manager.connection_from_url("https://a.test")
    assert held() == []
    assert held(manager.connection_pool_kw) == [password]


def test_a_cookie_is_not_sent_once_it_has_expired_or_changed(patch, monkeypatch):
    def sent():
        return dict(prepared(session, "http://a.test/")[1]).get("Cookie")

    session, now = requests.Session(), time.time()
    cookie = session.cookies.set("a", "1", expires=int(now) + 100)
    assert sent() == sent() == "a=1"
    cookie.value = "2"
    assert sent() == "a=2"
    with monkeypatch.context() as changes:
        changes.setattr(http.cookiejar.DefaultCookiePolicy, "return_ok", lambda *args: False)
        assert sent() is None
    monkeypatch.setattr(time, "time", lambda: now + 200)
    assert sent() is None


def test_a_cookie_that_a_hook_adds_to_a_reply_is_kept(patch):
    def add(response, **options):
        response.raw._original_response.msg["Set-Cookie"] = "a=1"

    with Recorder(reply(b"", b"X-A: 1", b"x-a: 2")) as server, requests.Session() as session:
        assert session.get(server.url, hooks={"response": add}).headers["x-A"] == "1, 2"
    assert dict(session.cookies) == {"a": "1"}


def test_a_changed_proxy_setting_takes_effect_on_the_next_call(patch, monkeypatch):
    def route():
        return session.get(server.url).text

    with Recorder() as server, Recorder(reply(b"proxied")) as proxy, requests.Session() as session:
        assert route() == "ok"
        monkeypatch.setenv("http_proxy", proxy.url)
        assert route() == "proxied"
        monkeypatch.setenv("NO_PROXY", "*")
        assert route() == "ok"
        monkeypatch.delenv("NO_PROXY")
        assert route() == "proxied"
        monkeypatch.setenv("http_proxy", "")
        assert route() == "ok"
        monkeypatch.delenv("http_proxy")
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert route() == "proxied"
        monkeypatch.setenv("REQUEST_METHOD", "GET")  # under CGI, a client can set HTTP_PROXY
        assert route() == "ok"
        with monkeypatch.context() as changes:
            changes.setattr(os, "environ", {"http_proxy": proxy.url})
            assert route() == "proxied"
        with monkeypatch.context() as changes:
            changes.setattr(requests.utils, "getproxies", lambda: {"http": proxy.url})
            assert route() == "proxied"


def test_a_changed_netrc_takes_effect_on_the_next_call(patch, monkeypatch, tmp_path):
    def login():
        return dict(prepared(session, "http://a.test/")[1]).get("Authorization")

    session = requests.Session()
    monkeypatch.delenv("NETRC", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert login() is None
    for password, encoded in (("b", "YTpi"), ("c", "YTpj")):
        (tmp_path / ".netrc").write_text(f"machine a.test login a password {password}")
        assert login() == f"Basic {encoded}"
    (tmp_path / ".netrc").rename(tmp_path / "moved")
    assert login() is None
    monkeypatch.setenv("NETRC", str(tmp_path / "moved"))
    assert login() == "Basic YTpj"


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("requote_uri", str.upper),
        ("requote_uri", urllib.parse.unquote),
        ("check_header_validity", lambda header: header.missing),
        ("get_cookie_header", lambda jar, request: "own=1"),
    ],
)
def test_a_replaced_helper_is_obeyed_whenever_it_was_put_there(name, hook, monkeypatch):
    def case():
        return prepared(requests.Session(), "http://a.test/", params={"q": "/"})

    with greenpool.patch_urllib3():
        usual = case()
        with monkeypatch.context() as changes:
            changes.setattr(requests.models, name, hook)
            hooked = case()
        assert case() == usual != hooked
    monkeypatch.setattr(requests.models, name, hook)
    assert case() == hooked
    assert_same([case])
