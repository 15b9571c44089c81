"""Tracing, the HTTP mock and the WSGI transport, each beside what does the same job elsewhere."""

import httpx
import requests
import responses
import urllib3
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from benchmarks.harness import compare, concurrently, scaled
from greenpool.http import Client
from greenpool.integrations.opentelemetry import Tracing
from greenpool.testing import HTTPMock, WSGITransport
from tests.servers import Certificates, Nginx
from tests.servers.content import SMALL_BODY

URL = "http://shop.test"


class SpanCount(SpanProcessor):
    ended = 0

    def on_end(self, span):
        self.ended += 1


def checked(fetch, body, total, greenlets=1):
    def one(number):
        if fetch(number) != body:
            raise AssertionError("a wrong reply")

    return lambda: concurrently(greenlets, scaled(total), one)


def tracing(url):
    provider, spans = TracerProvider(), SpanCount()
    provider.add_span_processor(spans)

    def traced(get):
        batch = checked(lambda n: get(f"{url}/items/{n}?page={n % 97}"), SMALL_BODY, 2000, 50)

        def contender():
            spans.ended = 0
            if (calls := batch()) != spans.ended:
                raise AssertionError(f"{spans.ended} spans for {calls} calls")
            return calls

        return contender

    client = Client(middleware=[Tracing(tracer_provider=provider)])
    manager = urllib3.PoolManager(maxsize=50)
    URLLib3Instrumentor().instrument(tracer_provider=provider)
    try:
        return compare(
            "Client, a traced GET",
            traced(lambda url: client.get(url).content),
            {"instrumented urllib3": traced(lambda url: manager.request("GET", url).data)},
            rounds=5,
        )
    finally:
        URLLib3Instrumentor().uninstrument()


def mocking(routes):
    mock, theirs = HTTPMock(), responses.RequestsMock(assert_all_requests_are_fired=False)
    for number in range(routes):
        mock.add("GET", f"{URL}/items/{number}", content=SMALL_BODY)
        theirs.add("GET", f"{URL}/items/{number}", body=SMALL_BODY)

    def calls(client):
        return checked(lambda n: client.get(f"{URL}/items/{n % routes}").content, SMALL_BODY, 200)

    with mock, theirs:
        peers = {"responses": calls(requests.Session())}
        return compare(f"A mocked GET, among {routes} URLs", calls(Client()), peers, rounds=5)


def in_process(size, pieces):
    piece = b"x" * (size // pieces)

    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        return [piece] * pieces

    def calls(client):
        return checked(lambda n: client.get(f"{URL}/items/{n}").content, piece * pieces, 300)

    return compare(
        f"A GET to a WSGI app, {size // 1024} KiB in {pieces} piece{'s' * (pieces > 1)}",
        calls(Client(transport=WSGITransport(app))),
        {"httpx": calls(httpx.Client(transport=httpx.WSGITransport(app)))},
        rounds=5,
    )


def run():
    with Certificates() as certs, Nginx(certs) as nginx:
        yield tracing(nginx.url)
    yield mocking(5)
    yield mocking(100)
    yield in_process(1024, 1)
    yield in_process(1024 * 1024, 128)
