import gzip

import gevent
import pytest
from gevent.pywsgi import WSGIServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from greenpool import ConnectionPool
from greenpool.http import Client, ConnectFailed, RequestError
from greenpool.integrations.opentelemetry import PoolMetrics, Tracing
from greenpool.testing import HTTPMock, MockMaker
from tests.servers.replicas import Replicas
from tests.support import eventually, run_python


@pytest.fixture
def provider():
    return TracerProvider(shutdown_on_exit=False)


@pytest.fixture
def spans(provider):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter.get_finished_spans


@pytest.fixture
def mock():
    return HTTPMock()


@pytest.fixture
def client(provider, mock):
    tracing = Tracing(tracer_provider=provider, show_params=["page"])
    return Client("https://api.test", middleware=[tracing], transport=mock)


@pytest.mark.parametrize(("http2", "version"), [(False, "1.1"), (True, "2")])
def test_a_span_follows_the_conventions(provider, spans, nginx, certs, http2, version):
    tracing = Tracing(tracer_provider=provider)
    with Client(nginx.https_url, verify=certs.ca, http2=http2, middleware=[tracing]) as client:
        response = client.get("/items")
    (span,) = spans()
    host, port = nginx.https_url.removeprefix("https://").split(":")
    assert (span.name, span.kind) == ("GET", SpanKind.CLIENT)
    assert span.status.status_code == StatusCode.UNSET
    assert dict(span.attributes) == {
        "http.request.method": "GET",
        "http.response.status_code": 200,
        "server.address": host,
        "server.port": int(port),
        "url.full": f"{nginx.https_url}/items",
        "network.protocol.version": version,
        "network.peer.address": host,
        "network.peer.port": int(port),
        "greenpool.connection.wait": response.timings.wait,
    }


def test_each_retry_and_redirect_has_a_span_under_the_callers(provider, spans, mock, client):
    client.retries = 1
    mock.add("GET", "/old", 503)
    mock.add("GET", "/old", 302, headers={"Location": "https://other.test/new"})
    mock.add("GET", "/new")
    with provider.get_tracer("test").start_as_current_span("view") as view:
        client.get("/old")
    sent = spans()[:-1]
    assert [span.attributes.get("http.request.resend_count") for span in sent] == [None, 1, 2]
    assert [span.attributes.get("error.type") for span in sent] == ["503", None, None]
    assert [span.parent for span in sent] == [view.context] * 3
    assert [call.headers["traceparent"].split("-")[1:3] for call in mock.calls] == [
        [f"{view.context.trace_id:032x}", f"{span.context.span_id:016x}"] for span in sent
    ]


def test_each_failed_try_has_its_own_wait(spans, mock, client):
    error = ConnectFailed("refused", "https://api.test", "connect")
    error.waited, client.retries = 0.25, 1
    mock.add("POST", "/", error=error)
    with pytest.raises(ConnectFailed) as caught:
        client.post("/")
    assert [span.attributes["greenpool.connection.wait"] for span in spans()] == [0.25, 0.25]
    assert (caught.value.waited, caught.value.sent) == (0.5, False)


def test_concurrent_calls_keep_their_own_parents(provider, spans, mock, client):
    def view(path):
        with provider.get_tracer("test").start_as_current_span(path):
            client.get(path)

    paths = ["/a", "/b", "/c"]
    for path in paths:
        mock.add("GET", path, delay=0.01)
    gevent.joinall([gevent.spawn(view, path) for path in paths], raise_error=True)
    names = {span.context.span_id: span.name for span in spans()}
    pairs = {(names[s.parent.span_id], s.attributes["url.full"][-2:]) for s in spans() if s.parent}
    assert pairs == {(path, path) for path in paths}


def test_no_credential_reaches_a_span(spans, mock, client):
    mock.add("GET", "/", error=ConnectionResetError("hunter2"))
    with pytest.raises(RequestError):
        client.get(
            "https://ann:hunter2@api.test/?page=2&key=hunter2&hunter2&hunter2==",
            headers={"X-API-Key": "hunter2"},
        )
    (span,) = spans()
    assert span.attributes["url.full"] == "https://api.test/?page=2&key=REDACTED&REDACTED&REDACTED"
    assert span.attributes["error.type"] == "greenpool.http.errors.TransferError"
    assert "hunter2" not in span.to_json()


def test_a_timeout_is_an_error_and_a_kill_is_not(spans, mock, client):
    mock.add("*", "/", delay=60)
    with gevent.Timeout(0.01, False):
        client.get("/")
    call = gevent.spawn(client.request, "PURGE", "/")
    eventually(lambda: len(mock.calls) == 2)
    call.kill()
    timed_out, killed = spans()
    assert timed_out.status.status_code == StatusCode.ERROR
    assert killed.status.status_code == StatusCode.UNSET
    assert (killed.name, killed.attributes["http.request.method"]) == ("HTTP", "_OTHER")


def test_sentry_receives_the_span_and_links_its_errors_to_the_trace(nginx):
    received = {}

    def sentry(environ, start_response):
        body = environ["wsgi.input"].read()
        kind = "traces" if "otlp" in environ["PATH_INFO"] else "errors"
        is_packed = environ.get("HTTP_CONTENT_ENCODING") == "gzip"
        received[kind] = received.get(kind, b"") + (gzip.decompress(body) if is_packed else body)
        start_response("200 OK", [])
        return []

    script = """
        import sys, sentry_sdk
        from opentelemetry import trace
        from sentry_sdk.integrations.otlp import OTLPIntegration
        from greenpool.http import Client
        from greenpool.integrations.opentelemetry import Tracing

        api = Client(sys.argv[2], middleware=[Tracing()])
        sentry_sdk.init(
            dsn=sys.argv[1],
            integrations=[OTLPIntegration()],
            auto_enabling_integrations=False,
            _experiments={"transport_compression_algo": "gzip"},
        )
        with trace.get_tracer("test").start_as_current_span("view"):
            api.get("/items")
            sentry_sdk.capture_message("something is amiss")
        sentry_sdk.flush(timeout=20)
    """
    server = WSGIServer(("127.0.0.1", 0), sentry, log=None)
    server.start()
    try:
        run_python(script, f"http://key@127.0.0.1:{server.server_port}/1", nginx.url)
    finally:
        server.stop(timeout=0)
    (resource,) = ExportTraceServiceRequest.FromString(received["traces"]).resource_spans
    spans = {span.name: span for scope in resource.scope_spans for span in scope.spans}
    attributes = {one.key: one.value.string_value for one in spans["GET"].attributes}
    assert attributes["url.full"] == f"{nginx.url}/items"
    assert spans["GET"].parent_span_id == spans["view"].span_id
    assert spans["GET"].trace_id.hex().encode() in received["errors"]


def test_metrics_agree_with_the_pool_and_keep_their_labels_bounded():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    metrics = PoolMetrics(meter_provider=provider, max_origins=1)
    with ConnectionPool(MockMaker(), name="web", listener=metrics) as pool:
        tokens = [pool.borrow(f"mock://{number}") for number in range(4)]
        pool.discard(tokens.pop())
        gevent.sleep(0)
        (resource,) = reader.get_metrics_data().resource_metrics
        for token in tokens:
            pool.restore(token)
    points = {
        (metric.name.removeprefix("greenpool."), *point.attributes.values()): point
        for metric in resource.scope_metrics[0].metrics
        for point in metric.data.data_points
    }
    assert {key[2] for key in points} == {"mock://0", "(other)"}
    assert points["borrows", "web", "(other)"].value == 3
    assert points["borrowed", "web", "(other)"].value == 2
    assert points["retired", "web", "(other)", "discarded"].value == 1
    assert points["passed_over", "web", "mock://0"].value == 0
    hold = points["hold", "web", "(other)"]
    assert (hold.count, hold.explicit_bounds[0]) == (1, 0.001)


def test_each_replica_has_a_series():
    reader = InMemoryMetricReader()
    metrics = PoolMetrics(meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    with Replicas(2) as replicas:
        addresses = [replica.address for replica in replicas]
        with Client("http://api.test", endpoints=addresses, listener=metrics) as client:
            client.get("/")
            gevent.sleep(0)
            exported = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    (points,) = (one.data.data_points for one in exported if one.name == "greenpool.endpoints")
    found = [(one.attributes["endpoint"], one.attributes["state"], one.value) for one in points]
    assert found == [(address, "healthy", 1) for address in addresses]
