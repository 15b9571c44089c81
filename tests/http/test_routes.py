"""TLS settings, proxies, and the variables that give them."""

import ssl

import gevent
import pytest
from gevent import socket

from greenpool.http import Client, ConnectFailed, TransferError
from greenpool.wire.tls import TLSSettings
from tests.http.support import HANG_UP, redirect, reply
from tests.servers import Tinyproxy
from tests.servers.content import SMALL_BODY, file_content
from tests.support import ScriptedServer

both_protocols = pytest.mark.parametrize("http2", [False, True])


@both_protocols
def test_an_unverified_call_does_not_vouch_for_a_verified_one(new_client, nginx, http2):
    assert new_client(verify=False, http2=http2).get(nginx.untrusted_url).ok
    for settings in ({}, {"verify": True}):
        with pytest.raises(ConnectFailed) as caught:
            new_client(http2=http2, **settings).get(nginx.untrusted_url)
        assert isinstance(caught.value.__cause__, ssl.SSLCertVerificationError)


def test_a_certificate_for_another_name_is_refused(new_client, serve, certs):
    server = serve(tls=certs.server_context(certs.issue("other", "other.test")))
    with pytest.raises(ConnectFailed, match="mismatch"):
        new_client().get(server.url)


def test_an_intermediate_authority_can_be_trusted(new_client, serve, certs):
    pair, intermediate = certs.issue_through_intermediate()
    server = serve(tls=certs.server_context(pair))
    assert new_client(verify=intermediate).get(server.url).ok


def test_certificates_are_judged_as_python_judges_them():
    assert TLSSettings().context().verify_flags == ssl.create_default_context().verify_flags


@both_protocols
def test_each_client_shows_its_own_certificate(new_client, nginx, certs, http2):
    a, b = (new_client(cert=pair, http2=http2) for pair in (certs.client_a, certs.client_b))
    subjects = [client.get(nginx.mtls_url).text for client in (a, b, a)]
    assert ["CN=client-a" in subject for subject in subjects] == [True, False, True]
    assert "CN=client-b" in subjects[1]


@both_protocols
def test_a_standard_context_can_be_given(new_client, nginx, certs, http2):
    context = ssl.create_default_context(cafile=certs.ca)
    assert new_client(verify=context, http2=http2).get(nginx.https_url).content == SMALL_BODY


@pytest.mark.parametrize("name", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_variable_can_name_the_authorities(new_client, nginx, certs, monkeypatch, name):
    monkeypatch.setenv(name, certs.ca)
    assert new_client(verify=True).get(nginx.https_url).ok


def test_a_bundle_that_is_missing_is_blamed_on_its_variable(monkeypatch):
    monkeypatch.setenv("CURL_CA_BUNDLE", "missing.pem")
    with pytest.raises(FileNotFoundError, match="CURL_CA_BUNDLE"):
        Client()
    Client(trust_env=False).close()


@both_protocols
def test_plain_http_is_forwarded(new_client, nginx, tinyproxy, http2):
    client = new_client(nginx.url, proxy=tinyproxy.url, http2=http2)
    assert client.get("/echo-uri/é?a=1").text == "/echo-uri/%C3%A9?a=1"
    assert f"GET {nginx.url}/echo-uri/%C3%A9?a=1 HTTP/1.1" in tinyproxy.requests()
    assert client.post("/upload", file_content("1m")).json() == 1 << 20
    assert client.get("/redirect").content == SMALL_BODY


@pytest.mark.parametrize(
    ("headers", "connections"),
    [({}, 2), ({"Connection": "keep-alive"}, 1), ({"Proxy-Connection": "Keep-Alive"}, 1)],
)
def test_a_forwarding_proxy_is_reused_only_if_it_promises_to_stay(
    new_client, server, headers, connections
):
    server.answer(reply(headers=headers))
    client = new_client("http://site.test", proxy=server.url)
    assert client.get("/").ok and client.post("/").ok
    assert server.accepted == connections


@both_protocols
def test_https_goes_through_one_tunnel(new_client, nginx, tinyproxy, http2):
    before = len(tinyproxy.requests())
    client = new_client(nginx.https_url, proxy=tinyproxy.url.removeprefix("http://"), http2=http2)
    assert client.get("/files/1m").content == file_content("1m")
    assert client.get("/").http_version == ("HTTP/2" if http2 else "HTTP/1.1")
    (line,) = tinyproxy.requests()[before:]
    assert line.startswith(f"CONNECT 127.0.0.1:{nginx.https_port} ")
    with pytest.raises(ConnectFailed, match="certificate verify failed"):
        client.get(nginx.untrusted_url)


def test_a_proxys_password_goes_only_to_the_proxy(new_client, serve, certs):
    plain, secure = serve(), serve(tls=certs.server_context())
    with Tinyproxy(auth=("me", "secret")) as proxy:
        client = new_client(proxy=proxy.url.replace("://", "://me:secret@"))
        for server in (plain, secure):
            assert client.get(server.url).text == "ok"
            assert "proxy-authorization" not in server.last.headers
        assert new_client(proxy=proxy.url).get(plain.url).status_code == 407
        with pytest.raises(ConnectFailed, match=r"40[17]") as caught:
            new_client(proxy=proxy.url.replace("://", "://me:wrong@")).get(secure.url)
    assert "wrong" not in str(caught.value)


@both_protocols
def test_a_proxy_can_itself_speak_tls(new_client, nginx, tinyproxy, certs, http2):
    def pump(source, sink):
        try:
            while data := source.recv(1 << 16):
                sink.sendall(data)
        except OSError:
            pass

    def relay(outer):
        with socket.create_connection((tinyproxy.host, tinyproxy.port)) as inner:
            jobs = [gevent.spawn(pump, outer, inner), gevent.spawn(pump, inner, outer)]
            try:
                gevent.wait(jobs, count=1)
            finally:
                gevent.killall(jobs)

    with ScriptedServer(relay, certs.server_context()) as proxy:
        client = new_client(proxy=f"https://127.0.0.1:{proxy.port}", http2=http2)
        assert client.get(f"{nginx.https_url}/files/1m").content == file_content("1m")
        assert client.post(f"{nginx.https_url}/upload", file_content("1m")).json() == 1 << 20
        assert client.get(nginx.url).content == SMALL_BODY
        assert proxy.accepted == 2


def test_a_function_can_choose_the_proxy(new_client, serve):
    proxy, near = serve(), serve()
    client = new_client(proxy=lambda origin: None if origin == near.url else proxy.url)
    client.get("http://Bücher.test/ü")
    client.get(near.url)
    assert [request.target for request in proxy.requests] == ["http://xn--bcher-kva.test/%C3%BC"]
    assert proxy.last.headers["host"] == "xn--bcher-kva.test"


@pytest.mark.parametrize("name", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxy_variables_are_read_once(new_client, serve, server, monkeypatch, name):
    early, late = serve(), serve()
    monkeypatch.setenv(name, early.url)
    clients = [new_client(), new_client(trust_env=False), new_client(proxy="")]
    monkeypatch.setenv(name, late.url)
    for client in clients:
        client.get(server.url)
    assert [len(each.requests) for each in (early, late, server)] == [1, 0, 2]


@pytest.mark.parametrize(
    ("host", "no_proxy", "bypassed"),
    [
        ("127.0.0.1", "*", True),
        ("127.0.0.1", "a.test, 127.0.0.1", True),
        ("127.0.0.1", "127.0.0.0/8", True),
        ("127.0.0.1", "127.0.0.1:{port}", True),
        ("localhost", ".localhost", True),
        ("127.0.0.1", "127.0.0.1:1,127.1.0.0/16", False),
        ("localhost", "host", False),
        ("localhost", "*.localhost", True),
        ("localhost", "a.test localhost", True),
        ("127.0.0.1", "a.test 127.0.0.0/8", True),
        ("127.0.0.1", "a.test, *", True),
        ("localhost", "*.host", False),
    ],
)
def test_no_proxy_is_honoured(new_client, serve, server, monkeypatch, host, no_proxy, bypassed):
    monkeypatch.setenv("http_proxy", serve().url)
    monkeypatch.setenv("no_proxy", no_proxy.format(port=server.port))
    new_client().get(f"http://{host}:{server.port}")
    assert bool(server.requests) is bypassed


def test_endpoints_stand_in_for_the_base_origins_addresses(new_client, front, protocol):
    scheme, port = getattr(front, protocol.listener).split("://127.0.0.1:")
    address = f"127.0.0.1:{port}"
    client = new_client(f"{scheme}://localhost:1", endpoints=[address], http2=protocol.http2)
    response = client.get("/")
    assert (response.peer, response.http_version) == (address, protocol.version)


def test_a_list_of_endpoints_is_for_one_origin_and_beats_the_environments_proxy(
    new_client, server, serve, monkeypatch
):
    proxy = serve()
    monkeypatch.setenv("http_proxy", proxy.url)
    server.answer(redirect("http://other.test/"))
    new_client("http://api.test", endpoints=[server.address]).get("/")
    hosts = [[request.headers["host"] for request in each.requests] for each in (server, proxy)]
    assert hosts == [["api.test"], ["other.test"]]
    with pytest.raises(ValueError, match="needs a base_url"):
        Client(endpoints=[server.address])


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_names_the_address(new_client, server, stream):
    server.answer([reply(b"whole")[:-1], HANG_UP])
    client = new_client("http://api.test", endpoints=lambda origin: [server.address])
    with pytest.raises(TransferError) as caught:
        client.get("/", stream=stream).content  # noqa: B018
    assert caught.value.peer == f"127.0.0.1:{server.port}"
    assert str(caught.value).startswith(f"http://api.test at {caught.value.peer} (body): ")


def test_calls_can_go_to_a_unix_socket(new_client, front, serve, monkeypatch):
    monkeypatch.setenv("http_proxy", serve().url)
    path = front.directory / "sink.sock"  # which answers with the request's X-Received
    client = new_client("http://sidecar", unix_socket=path)
    assert [client.get("/", headers={"X-Received": n}).text for n in (1, 2)] == ["1", "2"]
    assert (client.get("/").peer, client.pool.stats().created) == (str(path), 1)
    with pytest.raises(ConnectFailed, match="No such file"):
        new_client("http://sidecar", unix_socket=front.directory / "missing").get("/")
