"""Calls like ``requests.get`` share connections, and nothing else."""

import io
import shutil
import socket
from pathlib import Path

import pytest
import requests
import urllib3
from requests import request as imported_earlier

import greenpool
from tests.recorder import HANG_UP, OK, Recorder, reply
from tests.support import eventually


@pytest.fixture(autouse=True)
def patch():
    with greenpool.patch_urllib3(shared_idle_timeout=40) as installed:
        yield installed


def test_bare_calls_share_a_connection_but_no_cookies_or_headers():
    with Recorder(reply(b"", b"Set-Cookie: a=1")) as server:
        assert requests.get(server.url, auth=("user", "secret")).cookies["a"] == "1"
        requests.head(server.url)
        imported_earlier("OPTIONS", server.url)
    assert server.connections == [1, 1, 1]
    for _, request in server.requests[1:]:
        assert b"Cookie" not in request and b"Authorization" not in request


def test_sessions_and_managers_share_with_nobody():
    with Recorder() as server:
        sessions = [requests.Session(), requests.Session()]
        managers = [urllib3.PoolManager(), urllib3.PoolManager()]
        for _ in range(2):
            for caller in (*sessions, *managers, requests):
                caller.request("GET", server.url)
    assert server.connections == [1, 2, 3, 4, 5] * 2


@pytest.mark.parametrize("field", ["Authorization", "Proxy-Authorization"])
@pytest.mark.parametrize("scheme", ["NTLM", "Negotiate", "negotiate"])
def test_a_connection_that_logs_in_is_kept_for_its_call_and_never_shared(field, scheme):
    def log_in(response, **options):
        for step in ("first", "last"):
            assert response.content == b"ok"
            request = response.request.copy()
            request.headers[field] = f"{scheme} {step}"
            response = response.connection.send(request, **options)
        return response

    with Recorder() as server:
        requests.get(server.url)
        kept = requests.get(server.url, hooks={"response": log_in})
        requests.get(server.url)
        assert server.connections == [1, 1, 2, 2, 3]
        assert kept.ok


@pytest.mark.parametrize(
    "goodbye", [[HANG_UP], [reply(b"", status=b"408 Timeout"), HANG_UP]], ids=["silent", "408"]
)
@pytest.mark.parametrize("route", ["plain", "TLS", "tunnel"])
def test_a_stale_connection_fails_no_call_and_no_write_is_sent_twice(
    goodbye, route, certs, tinyproxy
):
    def one_per_connection(request):
        return OK if server.connections.count(server.connections[-1]) == 1 else goodbye

    tls = None if route == "plain" else certs.server_context()
    options = {"verify": certs.ca, "proxies": {"https": tinyproxy.url} if route == "tunnel" else {}}
    calls = [("GET", None), ("GET", None), ("POST", b"x"), ("PUT", io.BytesIO(b"x")), ("PUT", b"x")]
    tunnels = len(tinyproxy.requests())
    with Recorder(one_per_connection, tls) as server:
        for method, body in calls:
            assert requests.request(method, server.url, data=body, **options).text == "ok"
        eventually(lambda: server.open == 1)
    seen = [(number, request.split()[0].decode()) for number, request in server.requests]
    assert seen == [
        (1, "GET"),
        (1, "GET"),
        (2, "GET"),
        (3, "POST"),
        (4, "PUT"),
        (5, "PUT"),
    ]
    assert len(tinyproxy.requests()) - tunnels == (5 if route == "tunnel" else 0)


def test_a_failure_on_a_new_connection_is_not_hidden():
    with Recorder(lambda _: [HANG_UP] if len(server.requests) > 1 else OK) as server:
        requests.get(server.url)
        for _ in range(2):
            with pytest.raises(requests.ConnectionError):
                requests.get(server.url)
    assert server.connections == [1, 1, 2, 3]


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_a_verified_call_never_gets_a_connection_that_was_trusted_otherwise(nginx, certs):
    for url, verify in (
        (nginx.untrusted_url, False),
        (nginx.https_h1_url, certs.ca),
        (nginx.https_h1_url, Path(certs.ca)),
    ):
        assert requests.get(url, verify=verify).ok
        with pytest.raises(requests.exceptions.SSLError):
            requests.get(url)


def test_a_call_never_gets_a_connection_whose_name_check_was_switched_off(certs, monkeypatch):
    def lax(adapter, *args, **options):
        stock(adapter, *args, **options, assert_hostname=False)

    stock = requests.adapters.HTTPAdapter.init_poolmanager
    with Recorder(tls=certs.server_context()) as server:
        with monkeypatch.context() as changes:
            changes.setattr(requests.adapters.HTTPAdapter, "init_poolmanager", lax)
            requests.get(server.url, verify=certs.ca)
        requests.get(server.url, verify=certs.ca)
    assert server.connections == [1, 2]


def test_a_sessions_method_can_be_mocked_by_way_of_the_api_module(monkeypatch):
    monkeypatch.setattr(requests.api.sessions.Session, "send", lambda *args, **options: "mocked")
    assert requests.get("http://127.0.0.1:9/") == "mocked"


def test_each_call_presents_its_own_client_certificate(nginx, certs, tmp_path):
    def subject(cert):
        return requests.get(nginx.mtls_url, verify=certs.ca, cert=cert).text

    assert "client-a" in subject(certs.client_a)
    assert "client-b" in subject(certs.client_b)
    assert "client-" not in subject(None)
    for name, pair in (("client-a", certs.client_a), ("client-b", certs.client_b)):
        folder = tmp_path / name
        folder.mkdir()
        for source, target in zip(pair, ("cert", "key"), strict=True):
            Path(shutil.copy(source, folder / target)).replace(tmp_path / target)
        assert name in subject((str(tmp_path / "cert"), str(tmp_path / "key")))


def test_tunnels_are_shared_only_under_the_same_proxy_login(nginx, certs, tinyproxy):
    def serial(proxy):
        url = f"{nginx.https_h1_url}/connection"
        return requests.get(url, verify=certs.ca, proxies={"https": proxy}).text

    routes = [None, tinyproxy.url, *(tinyproxy.url.replace("//", f"//{n}:x@") for n in "ab")]
    serials = [serial(route) for route in routes]
    assert len(set(serials)) == 4
    assert [serial(route) for route in routes] == serials


def test_shared_connections_and_their_pools_soon_go():
    with greenpool.patch_urllib3(shared_idle_timeout=0.05) as patch, Recorder() as server:
        requests.get(server.url)
        eventually(lambda: not server.open and not patch.pools())
        assert (patch.stats().borrows, patch.stats().closed) == (1, 1)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (socket, "getaddrinfo"),
        (socket.socket, "connect"),
        (urllib3.util.connection, "create_connection"),
        (urllib3.connection.HTTPConnection, "connect"),
        (urllib3.connection.HTTPConnection, "_new_conn"),
    ],
)
def test_a_program_that_vets_addresses_sees_every_call(owner, name, monkeypatch):
    def vet(*args, **named):
        if not allowed:
            raise PermissionError("not that address")
        return stock(*args, **named)

    stock, allowed = getattr(owner, name), True
    with Recorder() as server:
        requests.get(server.url)
        with monkeypatch.context() as changes:
            changes.setattr(owner, name, vet)
            requests.get(server.url)
            allowed = False
            with pytest.raises(requests.ConnectionError, match="not that address"):
                requests.get(server.url)
        requests.get(server.url)
    assert server.connections == [1, 2, 1]


def test_sharing_can_be_switched_off():
    with greenpool.patch_urllib3(shared_idle_timeout=0), Recorder() as server:
        requests.get(server.url)
        requests.get(server.url)
        assert server.connections == [1, 2]
