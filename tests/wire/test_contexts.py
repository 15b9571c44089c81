"""Shared TLS contexts, and the ALPN list that each connection offers."""

import ssl
import threading
import time

import gevent.ssl
import pytest

from greenpool import URIPool
from greenpool.makers import Http2Maker, SocketMaker, Urllib3Maker
from greenpool.wire.contexts import cached_context, offering
from greenpool.wire.tls import TLSSettings


def hello(context):
    sent = ssl.MemoryBIO()
    return context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a.test"), sent


def offered(connection, sent):
    with pytest.raises(ssl.SSLWantReadError):
        connection.do_handshake()
    data = sent.read()
    return [name for name in ("first/1", "second/2", "own/3") if name.encode() in data]


def test_a_context_is_built_again_only_when_a_file_changes(tmp_path):
    def context():
        return cached_context("key", [path, None], lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    (path := tmp_path / "ca.pem").write_text("a")
    first = context()
    assert context() is first
    path.write_text("bb")
    assert context() is not first


@pytest.mark.parametrize("own", [[], ["own/3"], ["first/1", "own/3"]])
def test_a_callers_context_keeps_its_own_list(certs, own):
    context = certs.client_context()
    context.set_alpn_protocols(own)
    with offering(context, ["second/2"]):
        made = hello(context)
    assert offered(*made) == ["second/2"]
    assert offered(*hello(context)) == own


@pytest.mark.parametrize("shared", [True, False])
def test_each_thread_offers_its_own_list(certs, shared):
    def connect(protocols):
        for _ in range(20):
            with offering(context, protocols):
                time.sleep(0.001)  # the other threads run
                made = hello(context)
            results.append(offered(*made) == (protocols or []))

    context = TLSSettings(certs.ca).context() if shared else certs.client_context()
    results = []
    lists = (["first/1"], ["second/2"], None)
    threads = [threading.Thread(target=connect, args=[each]) for each in lists]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 60


def test_makers_that_share_a_context_each_get_their_own_protocol(nginx, certs):
    def protocol(uri, maker, ask):
        with URIPool(uri, maker) as pool, pool.connection() as raw:
            return ask(raw)

    def version(raw):
        raw.request("GET", "/")
        return raw.getresponse().version

    context = certs.client_context()
    agreed = gevent.ssl.SSLSocket.selected_alpn_protocol
    assert protocol(nginx.https_url, Urllib3Maker(verify=context), version) == 11
    assert protocol(nginx.https_url, Http2Maker(verify=context), version) == 20
    uri = f"tls://{nginx.host}:{nginx.https_port}"
    assert protocol(uri, SocketMaker(ssl_context=context), agreed) is None
