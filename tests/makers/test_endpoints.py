import re

import pytest
from gevent import socket

from greenpool import URIPool
from greenpool.makers import SocketMaker
from greenpool.makers.endpoints import Endpoints, only_for
from tests.support import ScriptedServer


def wait_for_the_end(sock):
    sock.recv(1)


@pytest.fixture
def server():
    with ScriptedServer(wait_for_the_end) as server:
        yield server


def peer_of(uri, **settings):
    with URIPool(uri, SocketMaker(**settings)) as pool, pool.borrow() as token:
        return token.connection.peer


@pytest.mark.parametrize("form", ["127.0.0.1:{}", " LocalHost:{} ", "127.0.0.1", "pair"])
def test_endpoints_are_taken_as_people_write_them(server, form):
    endpoint = ("127.0.0.1", server.port) if form == "pair" else form.format(server.port)
    uri = f"tcp://unknown.invalid:{server.port if form == '127.0.0.1' else 1}"
    assert peer_of(uri, endpoints=[endpoint]) == f"127.0.0.1:{server.port}"


def test_the_certificate_is_checked_against_the_origin(certs):
    with ScriptedServer(wait_for_the_end, certs.server_context()) as server:
        settings = {"endpoints": [server.address], "ssl_context": certs.client_context()}
        assert peer_of("tls://localhost:1", **settings) == f"127.0.0.1:{server.port}"
        with pytest.raises(Exception, match=r"not valid for 'other\.invalid'"):
            peer_of("tls://other.invalid:1", **settings)


def test_a_function_is_given_the_origin_and_may_leave_it_to_dns(server):
    asked = []
    uri = f"tcp://LocalHost:{server.port}/"
    assert peer_of(uri, endpoints=asked.append) == f"127.0.0.1:{server.port}"
    assert asked[0] == f"tcp://localhost:{server.port}"


def test_a_list_can_be_kept_to_one_origin():
    find = only_for("https://a.test", iter(["[::1]:443", "::1"]))
    assert (find("https://a.test"), find("https://b.test")) == (["[::1]:443", "::1"], None)


@pytest.mark.parametrize(
    "endpoint",
    [
        "",
        "a:b",
        "a:0",
        "a:70000",
        "http://a:1",
        "a:1/x",
        "a b:1",
        "10.0.0:1",
        "[x]:1",
        5,
        ("a", ""),
    ],
)
def test_a_malformed_endpoint_is_named_at_once(endpoint):
    with pytest.raises(ValueError, match=re.escape(f"endpoint {endpoint!r} is not")):
        SocketMaker(endpoints=["10.0.0.1:80", endpoint])


def test_other_mistakes_are_refused():
    with pytest.raises(TypeError, match="must be a list"):
        SocketMaker(endpoints="10.0.0.1:80")
    with pytest.raises(ValueError, match="empty"):
        SocketMaker(endpoints=[])
    with pytest.raises(ValueError, match="not both"):
        Endpoints(["a:1"], "/run/a.sock")
    with pytest.raises(ValueError) as caught:
        SocketMaker(endpoints=["user:secret@a:1"])
    assert "secret" not in str(caught.value)


def test_a_unix_socket_stands_in_for_the_host(tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        with Endpoints(unix_socket=path).connect("http://a", "a", 80, socket.socket) as sock:
            assert sock.getpeername() == str(path)
