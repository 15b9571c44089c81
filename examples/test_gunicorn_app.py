"""Unit tests for ``gunicorn_app.py``, with a mock in place of its upstream.

pytest examples/test_gunicorn_app.py
"""

from collections.abc import Iterator

import pytest
from gunicorn_app import app
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from greenpool.testing import HTTPMock

trace.set_tracer_provider(TracerProvider())


@pytest.fixture
def upstream() -> Iterator[HTTPMock]:
    with HTTPMock() as mock:
        for token in ("first", "second"):
            mock.add("POST", "/token", json={"access_token": token})
        yield mock


def test_an_expired_token_is_replaced(upstream: HTTPMock) -> None:
    upstream.add("GET", "/orders", 401)
    upstream.add("GET", "/orders", json=[7])
    assert app.test_client().get("/new/orders").json == [7]
    refused, accepted = (call for call in upstream.calls if call.method == "GET")
    assert refused.headers["Authorization"] != accepted.headers["Authorization"]


def test_a_passing_failure_is_retried_in_a_span_of_its_own(upstream: HTTPMock) -> None:
    upstream.add("GET", "/orders", 503)
    upstream.add("GET", "/orders", json=[7])
    assert app.test_client().get("/new/orders").json == [7]
    first, second = (call for call in upstream.calls if call.method == "GET")
    assert first.headers["traceparent"] != second.headers["traceparent"]


def test_an_upstream_that_stays_down_gives_a_502(upstream: HTTPMock) -> None:
    upstream.add("GET", "/orders", error=ConnectionRefusedError)
    assert app.test_client().get("/new/orders").status_code == 502
    assert sum(call.method == "GET" for call in upstream.calls) == 3
