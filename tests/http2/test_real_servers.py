"""HTTP/2 against nginx, nghttpd and tinyproxy."""

import random

import gevent
import pytest
from gevent.pool import Pool

from greenpool import ConnectError, ConnectionPool, URIPool
from greenpool.http import ConnectFailed
from greenpool.makers import Http2Maker
from tests.servers import Nginx, Tinyproxy
from tests.servers.content import SMALL_BODY, file_content
from tests.servers.nghttpd import Nghttpd
from tests.support import eventually, open_descriptors, run_python


@pytest.mark.parametrize(
    ("http2", "listener", "version"),
    [
        (True, "https_url", "HTTP/2"),
        (True, "https_h1_url", "HTTP/1.1"),
        (True, "url", "HTTP/1.1"),
        ("prior-knowledge", "h2c_url", "HTTP/2"),
        ("prior-knowledge", "https_url", "HTTP/2"),
        (False, "https_url", "HTTP/1.1"),
    ],
)
def test_the_protocol_is_the_one_agreed(client_to, nginx, http2, listener, version):
    response = client_to(getattr(nginx, listener), http2=http2).get("/protocol")
    assert (response.http_version, response.text.removesuffix(".0")) == (version, version)


def test_a_cold_burst_opens_one_connection(client_to, nginx, monkeypatch):
    monkeypatch.setattr("greenpool.core.connect_policy.PATIENCE", 30)
    client = client_to(nginx.https_url)
    assert len(set(Pool(100).map(lambda _: client.get("/connection").text, range(100)))) == 1


def test_a_burst_on_a_server_without_http2_spreads_over_connections(nginx, certs):
    with URIPool(nginx.https_h1_url, Http2Maker(verify=certs.ca), max_size=5) as pool:
        tokens = Pool(5).map(lambda _: pool.borrow(), range(5))
        assert len({token.connection for token in tokens}) == 5
        for token in tokens:
            pool.restore(token)


def test_each_loan_is_a_stream_with_urllib3s_interface(nginx, certs):
    with ConnectionPool(Http2Maker(verify=certs.ca)) as pool:
        with pool.connection(nginx.https_url) as first, pool.connection(nginx.https_url) as second:
            first.request("GET", "/files/1m", preload_content=False)
            second.request("POST", "/upload", body=b"12345")
            assert second.getresponse().data == b"5"
            response = first.getresponse()
            assert (response.status, response.version) == (200, 20)
            assert b"".join(response.stream(50_000)) == file_content("1m")
        assert pool.stats().created == 1


def test_a_server_that_speaks_only_http1_is_named_as_the_cause(nginx):
    with URIPool(nginx.url, Http2Maker()) as pool, pytest.raises(ConnectError, match="HTTP/2"):
        pool.borrow()


def test_certificates_are_verified_and_presented(client_to, nginx, certs):
    with pytest.raises(ConnectFailed, match="CERTIFICATE_VERIFY_FAILED"):
        client_to(nginx.untrusted_url).get("/")
    response = client_to(nginx.mtls_url, cert=certs.client_a).get("/")
    assert response.http_version == "HTTP/2"
    assert "CN=client-a" in response.text


@pytest.mark.parametrize("listener", ["https_", "h2c_"])
def test_a_proxy_is_asked_for_a_tunnel(client_to, nginx, listener):
    with Tinyproxy(auth=("ann", "secret")) as proxy:
        url = getattr(nginx, f"{listener}url")
        client = client_to(url, proxy=proxy.url.replace("//", "//ann:secret@"))
        assert client.get("/protocol").text == "HTTP/2.0"
        assert [line.split()[:2] for line in proxy.requests()] == [["CONNECT", url.split("/")[2]]]
        with pytest.raises(ConnectFailed, match="407"):
            client_to(url, proxy=proxy.url).get("/")


def test_no_caller_notices_nginxs_routine_goaway(client_to, certs):
    with Nginx(certs, keepalive_requests=10, access_log=True) as nginx:
        client = client_to(nginx.https_url)

        def call(number):
            if number % 2:
                assert client.post(f"/upload?{number}", data=b"x" * number).json() == number
            else:
                assert client.get(f"/echo-uri/{number}").text == f"/echo-uri/{number}"

        Pool(50).map(call, range(600))
        assert client.pool.stats().created >= 60
        eventually(lambda: len(nginx.requests()) >= 600)
        targets = [line.split()[3] for line in nginx.requests()]
        assert len(targets) == len(set(targets)) == 600


@pytest.mark.parametrize("tls", [False, True])
def test_parallel_uploads_cross_small_windows_intact(client_to, certs, tls):
    options = ("--echo-upload", "--window-bits=12", "--max-concurrent-streams=3", "--padding=100")
    with Nghttpd(*options, certs=certs if tls else None) as nghttpd:
        client = client_to(nghttpd.url, max_size=2)
        bodies = [random.Random(size).randbytes(size) for size in range(1, 300_000, 30_011)]
        assert Pool(10).map(lambda body: client.post("/", data=body).content, bodies) == bodies
        assert client.post("/", data=iter(bodies)).content == b"".join(bodies)


def test_a_body_larger_than_the_window_arrives_with_its_trailers(client_to):
    with Nghttpd("--trailer=checksum: 7") as nghttpd:
        response = client_to(nghttpd.url).get("/files/10m")
        assert (response.content, response.trailers["checksum"]) == (file_content("10m"), "7")


def test_kills_at_any_moment_harm_no_other_stream(client_to):
    with Nghttpd("--echo-upload", "--max-concurrent-streams=4", "--window-bits=14") as nghttpd:
        client = client_to(nghttpd.url, max_size=2)
        rng = random.Random(5)
        finished = set()

        def call(number):
            body = rng.randbytes(rng.choice([10, 5_000, 100_000]))
            with gevent.Timeout(rng.uniform(0.001, 0.02) if number % 2 else None, False):
                assert client.post("/", data=body).content == body
                finished.add(number)

        Pool(12).map(call, range(400))
        assert finished >= set(range(0, 400, 2))
        assert client.pool.stats().borrowed == 0


def test_closing_gives_every_descriptor_back(client_to, nginx):
    client_to(nginx.https_url).get("/")
    before = open_descriptors()
    with client_to(nginx.https_url) as client:
        assert client.get("/").content == SMALL_BODY
    eventually(lambda: open_descriptors() <= before)


@pytest.mark.parametrize("patch", ["", "import gevent.monkey; gevent.monkey.patch_all()"])
def test_a_forked_child_takes_none_of_the_parents_bytes(nginx, certs, patch):
    script = f"""
        {patch}
        import os, gevent.os
        from greenpool.http import Client
        from tests.servers.content import file_content

        def check(who):
            for number in range(50):
                path = f"/echo-uri/{{who}}{{number}}"
                assert client.get(path).text == path

        client = Client({nginx.https_url!r}, http2=True, verify={certs.ca!r})
        serial = client.get("/connection").text
        download = client.get("/files/10m", stream=True)
        if (child := gevent.os.fork()) == 0:
            check("child")
            assert client.get("/connection").text != serial
            download.close()
            client.close()
            gevent.sleep(0.05)
            os._exit(0)
        check("parent")
        assert gevent.os.waitpid(child, 0)[1] == 0
        assert download.content == file_content("10m")
        assert client.get("/connection").text == serial
    """
    run_python(script)


def test_an_idle_connection_does_not_hold_up_the_hub(nginx):
    script = f"""
        import gevent
        from greenpool.http import Client
        client = Client({nginx.h2c_url!r}, http2="prior-knowledge")
        client.get("/")
        print(gevent.wait(timeout=20), client.pool.stats().idle)
    """
    assert run_python(script) == "True 1\n"


def test_native_threads_share_a_client(client_to, nginx):
    client = client_to(nginx.https_url, max_size=2)

    def calls(thread):
        paths = [f"/echo-uri/{thread}-{number}" for number in range(20)]
        return [client.get(path).text for path in paths] == paths

    assert all(gevent.get_hub().threadpool.map(calls, range(4)))
    assert calls("main")


@pytest.mark.parametrize("loop", ["libev-cext", "libuv"])
@pytest.mark.parametrize("ending", ["pass", "gevent.get_hub().destroy(destroy_loop=True)"])
def test_the_connections_of_a_thread_that_ended_can_be_closed(nginx, loop, ending):
    script = f"""
        import gc, threading, gevent
        gevent.config.loop = {loop!r}
        from greenpool.hubs import has_ended
        from greenpool.makers import Http2Maker
        from tests.support import eventually

        def work():
            connections.extend(Http2Maker().make_connection({nginx.h2c_url!r}) for _ in range(3))
            loans.append(connections[0].lend())
            loans[0].request("GET", "/files/10m", preload_content=False)
            loans[0].getresponse()
            {ending}

        gevent.get_hub()
        connections, loans = [], []
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        eventually(lambda: has_ended(connections[0]._session.hub))
        sockets = [connection._session.channel.sock for connection in connections]
        connections[0].close()
        loans[0].close()
        connections[1].close()
        del connections[2]
        gc.collect()
        print([sock.fileno() for sock in sockets])
    """
    assert run_python(script) == "[-1, -1, -1]\n"
