"""Mocking and tracing tools still see requests, and boto3 still works."""

import io
import os
import sys

import boto3
import gevent
import pytest
import requests
import responses
import vcr
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import SSLError
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import greenpool
from tests.recorder import Recorder, echo
from tests.servers import Nginx
from tests.servers.content import file_content
from tests.servers.process import Server
from tests.support import run_python


def test_responses_intercepts_calls(patch):
    with Recorder() as server, responses.RequestsMock() as mocked:
        mocked.get(server.url, body="mocked")
        mocked.add_passthru(f"{server.url}/real")
        assert requests.get(server.url).text == requests.Session().get(server.url).text == "mocked"
        assert requests.get(f"{server.url}/real").text == "ok"
    assert len(server.requests) == patch.stats().borrows == 1


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
def test_vcrpy_records_and_replays_even_with_warm_connections(patch, certs, tmp_path, secure):
    def calls():
        callers = {"/bare": requests.get, "/session": session.get}
        return [get(server.url + path, verify=certs.ca).text for path, get in callers.items()]

    cassette, session = str(tmp_path / "cassette.yaml"), requests.Session()
    with Recorder(echo, certs.server_context() if secure else None) as server:
        live = calls()
        with vcr.use_cassette(cassette):
            assert calls() == live
        with vcr.use_cassette(cassette, record_mode="none") as played:
            assert calls() == live
        assert (played.play_count, len(server.requests), patch.stats().borrows) == (2, 4, 2)
        assert calls() == live
        assert patch.stats().borrows == 4


@pytest.mark.parametrize("instrumentor", [RequestsInstrumentor, URLLib3Instrumentor])
@pytest.mark.parametrize("first", ["greenpool", "OpenTelemetry"])
def test_opentelemetry_traces_calls(instrumentor, first):
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    if first == "greenpool":
        greenpool.patch_urllib3()
    instrumentor().instrument(tracer_provider=provider)
    patch = greenpool.patch_urllib3()
    with Recorder() as server:
        try:
            requests.get(server.url)
            requests.get(server.url)
        finally:
            instrumentor().uninstrument()
        requests.get(server.url)
    assert [b"traceparent" in request for _, request in server.requests] == [True, True, False]
    assert (len(spans.get_finished_spans()), patch.stats().borrows) == (2, 3)


def test_sentry_traces_calls_even_on_warm_connections():
    # In a process of its own, since Sentry's hooks cannot be removed.
    script = """
        from gevent import monkey; monkey.patch_all()
        import sys, greenpool, requests, sentry_sdk
        from sentry_sdk.integrations.stdlib import StdlibIntegration
        from sentry_sdk.transport import Transport

        class Memory(Transport):
            def capture_envelope(self, envelope):
                events.extend(filter(None, [envelope.get_event()]))

        events, patch, session = [], greenpool.patch_urllib3(), requests.Session()
        session.get(sys.argv[1])
        sentry_sdk.init(
            dsn=sys.argv[1].replace("//", "//key@").replace("127.0.0.1", "localhost") + "/1",
            transport=Memory,
            default_integrations=False,
            integrations=[StdlibIntegration()],
        )
        session.get(sys.argv[1])
        requests.get(sys.argv[1])
        sentry_sdk.capture_message("done")
        [event] = events
        crumbs = [each for each in event["breadcrumbs"]["values"] if each["type"] == "http"]
        print(len(crumbs), patch.stats().borrows)
    """
    with Recorder() as server:
        assert run_python(script, server.url).split() == ["2", "3"]
    assert [b"sentry-trace" in request for _, request in server.requests] == [False, True, True]
    assert server.connections == [1, 1, 2]


class Moto(Server):
    def command(self):
        return [sys.executable, "-m", "moto.server", "--host", self.host, "--port", self.port]


@pytest.fixture
def aws_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


def s3_at(url, **options):
    session = boto3.Session("dummy", "dummy", region_name="us-east-1")
    return session.client("s3", endpoint_url=url, **options)


def test_boto3_uploads_and_downloads(patch, aws_environment):
    def round_trip(number):
        body = b"%d" % number * 1000
        s3.put_object(Bucket="files", Key=str(number), Body=body)
        stream = s3.get_object(Bucket="files", Key=str(number))["Body"]
        stream.set_socket_timeout(30)
        return stream.read() == body

    parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    with Moto() as moto:
        s3 = s3_at(f"http://{moto.host}:{moto.port}")
        s3.create_bucket(Bucket="files")
        assert all(job.get() for job in [gevent.spawn(round_trip, n) for n in range(12)])
        s3.upload_fileobj(io.BytesIO(file_content("10m")), "files", "large", Config=parts)
        s3.download_fileobj("files", "large", copy := io.BytesIO(), Config=parts)
        assert copy.getvalue() == file_content("10m")
        with pytest.raises(s3.exceptions.NoSuchKey):
            s3.get_object(Bucket="files", Key="missing")
    assert patch.stats().borrows >= 30
    assert patch.stats().borrowed == patch.stats().reclaimed == 0


def test_boto3_keeps_its_tls_connection_and_its_errors(patch, aws_environment, certs):
    with Nginx(certs, locations="location /sink/ { return 200 ''; }") as nginx:
        s3 = s3_at(nginx.https_h1_url, verify=certs.ca)
        for _ in range(3):
            assert s3.get_object(Bucket="files", Key="1m")["Body"].read() == file_content("1m")
        s3.put_object(Bucket="sink", Key="key", Body=io.BytesIO(b"x" * 100_000))
        assert (patch.stats().borrows, patch.stats().created) == (4, 1)
        once = Config(retries={"total_max_attempts": 1})
        with pytest.raises(SSLError):
            s3_at(nginx.untrusted_url, verify=certs.ca, config=once).head_bucket(Bucket="any")
