import pytest
from redis import Redis

from greenpool.integrations.redis import ConnectionPool
from greenpool.testing import FaultProxy
from tests import servers


@pytest.fixture(scope="package")
def server(certs):
    """Not the run's shared server, because these tests count its clients and change its users."""
    with servers.Redis(certs) as server:
        yield server


@pytest.fixture
def admin(server):
    """A stock client, on an emptied server."""
    with Redis.from_url(server.url, decode_responses=True) as client:
        client.flushall()
        client.client_kill_filter(_type="normal", skipme=True)
        client.config_resetstat()
        yield client


@pytest.fixture
def connect(server, admin, cleanup):
    """Make a client on a pool of its own."""

    def connect(url=server.url, **keywords):
        return cleanup.enter_context(Redis.from_pool(ConnectionPool.from_url(url, **keywords)))

    return connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def proxy(server, cleanup):
    proxy = cleanup.enter_context(FaultProxy(*server.address))
    proxy.url = f"redis://{proxy.host}:{proxy.port}"
    return proxy
