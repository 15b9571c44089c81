import gevent
import pytest

from greenpool.http import Client
from tests.http2.peer import Http2Server


@pytest.fixture
def server(cleanup):
    return cleanup.enter_context(Http2Server())


@pytest.fixture
def client_to(cleanup, certs):
    def client_to(url, **options):
        options = {"http2": "prior-knowledge", "verify": certs.ca, "timeout": 30, **options}
        return cleanup.enter_context(Client(url, **options))

    return client_to


@pytest.fixture
def client(client_to, server):
    return client_to(server.url)


@pytest.fixture
def start(cleanup):
    """Spawn a call. Its greenlet's value is what the call returned or raised."""

    def attempt(call, args, options):
        try:
            return call(*args, **options)
        except Exception as error:
            return error

    def start(call, *args, **options):
        job = gevent.spawn(attempt, call, args, options)
        cleanup.callback(job.kill)
        return job

    return start
