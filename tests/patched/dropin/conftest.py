import http.client

import pytest

import greenpool


@pytest.fixture
def patch():
    with greenpool.patch_urllib3() as installed:
        yield installed


@pytest.fixture
def hooked(monkeypatch):
    """A tracer has wrapped ``http.client``, as Sentry does, so exchanges must go through it."""
    stock = http.client.HTTPConnection.getresponse
    monkeypatch.setattr(http.client.HTTPConnection, "getresponse", lambda self: stock(self))


@pytest.fixture(params=["direct", "through http.client"])
def either_path(request):
    if request.param != "direct":
        request.getfixturevalue("hooked")


@pytest.fixture(autouse=True)
def _leave_no_patch():
    yield
    greenpool.patch_urllib3().undo()
