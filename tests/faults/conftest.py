import gevent
import pytest
from gevent import socket
from gevent.event import Event
from gevent.monkey import get_original

from greenpool import URIPool
from greenpool.testing import FaultProxy
from tests.faults.echo import Echo
from tests.faults.protocols import PROTOCOLS
from tests.support import eventually


@pytest.fixture(params=PROTOCOLS)
def protocol_name(request):
    return request.param


@pytest.fixture
def protocol(protocol_name):
    return PROTOCOLS[protocol_name]


@pytest.fixture
def server(protocol, cleanup):
    cleanup.callback((echo := Echo(protocol)).stop)
    return echo


@pytest.fixture
def tls_server(protocol, cleanup, certs, monkeypatch):
    """A server that makers trust with their default settings, in subprocesses too."""
    monkeypatch.setenv("SSL_CERT_FILE", certs.ca)
    cleanup.callback((echo := Echo(protocol, certs.server_context())).stop)
    return echo


@pytest.fixture
def proxy_to(cleanup):
    def proxy_to(server):
        proxy = cleanup.enter_context(FaultProxy(server.host, server.port))
        proxy.uri = f"{server.scheme}://{proxy.host}:{proxy.port}"
        return proxy

    return proxy_to


@pytest.fixture
def pool_to(protocol, cleanup):
    def pool_to(uri, maker=None, **options):
        return cleanup.enter_context(URIPool(uri, maker or protocol.maker(), **options))

    return pool_to


class FakeResolver:
    """Looks names up in ``names`` on the hub's resolver threads, as gevent's own resolver does.

    A name that is not there holds its thread until the test is over, and then fails.
    """

    def __init__(self):
        self.names = {"127.0.0.1": ["127.0.0.1"]}
        self.stuck = 0
        self._over = Event()

    def getaddrinfo(self, host, port, *args, **kwargs):
        stuck = host not in self.names
        self.stuck += stuck
        hosts = gevent.get_hub().threadpool.apply(self._look_up, (host,))
        self.stuck -= stuck
        if not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port or 0)) for ip in hosts]

    def close(self):
        self._over.set()
        eventually(lambda: not self.stuck)  # or the next test's lookup would join one of these

    def _look_up(self, host):
        while host not in self.names and not self._over.is_set():
            get_original("time", "sleep")(0.005)
        return self.names.get(host)


@pytest.fixture
def resolver(monkeypatch, cleanup):
    fake = FakeResolver()
    monkeypatch.setattr(gevent.get_hub(), "resolver", fake)
    cleanup.callback(fake.close)
    return fake
