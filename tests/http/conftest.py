"""``client`` speaks each protocol in turn to nginx, which hands ``/app/...`` on to ``app``."""

import itertools
from typing import NamedTuple

import pytest

from greenpool.http import Client
from tests.http.support import Script
from tests.servers import Nginx

CASES = itertools.count()
RELAY = """
location /app {
    proxy_pass %s;
    proxy_http_version 1.1;
    proxy_set_header Host $http_host;
    proxy_buffering off;
    proxy_request_buffering off;
    proxy_redirect off;
    proxy_buffer_size 64k;
    proxy_buffers 4 64k;
}
"""


class Protocol(NamedTuple):
    listener: str
    http2: object
    version: str


PROTOCOLS = {
    "http1": Protocol("url", False, "HTTP/1.1"),
    "http1-tls": Protocol("https_url", False, "HTTP/1.1"),
    "http2-tls": Protocol("https_url", True, "HTTP/2"),
    "http2": Protocol("h2c_url", "prior-knowledge", "HTTP/2"),
}


@pytest.fixture(scope="module")
def backend():
    with Script() as script:
        yield script


@pytest.fixture(scope="module")
def front(certs, backend):
    with Nginx(certs, locations=RELAY % backend.url) as server:
        yield server


@pytest.fixture
def app(backend):
    backend.answer()
    backend.case = str(next(CASES))
    return backend


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return PROTOCOLS[request.param]


@pytest.fixture
def new_client(cleanup, certs):
    """Makes clients that trust the test authority, and checks that they leave no loan out."""
    made = []

    def new_client(*args, **options):
        made.append(cleanup.enter_context(Client(*args, **{"verify": certs.ca, **options})))
        return made[-1]

    yield new_client
    assert [client.pool.stats().borrowed for client in made] == [0] * len(made)


@pytest.fixture
def site(front, protocol):
    return getattr(front, protocol.listener)


@pytest.fixture
def connect(new_client, site, protocol, app):
    def connect(**options):
        client = new_client(site, http2=protocol.http2, **options)
        client.headers["Case"] = app.case
        return client

    return connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def serve(cleanup):
    """Starts a scripted server that the client reaches with nothing in between."""
    return lambda *answers, **options: cleanup.enter_context(Script(*answers, **options))


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def direct(new_client, server):
    return new_client(server.url)
