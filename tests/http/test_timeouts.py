"""One deadline for a whole call, and calls that are cut off from outside."""

import itertools
import math
import time
from types import SimpleNamespace

import gevent
import pytest
from gevent.event import Event

from greenpool.http import RequestTimeout, TransferError, settings
from tests.http.support import CHUNKED, LAST_CHUNK, SHORT, chunk, drip, head, redirect, reply, stall
from tests.servers.content import SMALL_BODY, file_content
from tests.support import ScriptedServer, eventually

ENDLESS = itertools.repeat(ord("x"))


def times_out(call, *args, **options):
    """Return the error. A call that had no deadline would run into the outer limit."""
    started = time.monotonic()
    with gevent.Timeout(20), pytest.raises(RequestTimeout) as caught:
        call(*args, **{"timeout": SHORT, **options})
    assert time.monotonic() - started >= SHORT * 0.9
    assert isinstance(caught.value, TimeoutError)
    return caught.value


def pause(seconds):
    return lambda _: gevent.sleep(seconds)


def test_a_silent_server_times_the_call_out(client, app, site):
    client.get("/")
    app.answer(stall)
    error = times_out(client.get, "/app")
    assert str(error) == f"{site} (headers): timed out after {SHORT} s"
    assert error.sent
    assert client.get("/").content == SMALL_BODY


def test_a_dripping_body_times_the_call_out(client, app):
    app.answer([head(200, {"Content-Length": 10**6}), drip(ENDLESS)])
    times_out(client.get, "/app")


def test_dripping_headers_time_the_call_out(direct, server):
    server.answer([b"HTTP/1.1 200 OK\r\nX: ", drip(ENDLESS)])
    times_out(direct.get, "/")


def test_the_clients_timeout_is_the_default(new_client, serve):
    times_out(new_client(serve(stall).url, timeout=SHORT).get, "/", timeout=None)


def test_redirects_share_the_deadline(direct, server):
    server.answer(*[[pause(SHORT / 4), redirect("/")]] * 20)
    times_out(direct.get, "/")


@pytest.mark.parametrize(("settings", "timeout"), [({}, SHORT), ({"borrow_timeout": SHORT}, 60)])
def test_time_in_the_queue_counts(new_client, serve, settings, timeout):
    client = new_client(max_size=1, **settings)
    url = serve([CHUNKED, stall]).url
    with client.pool.connection(url, timeout=30):
        error = times_out(client.get, url, timeout=timeout)
    assert (error.phase, error.sent) == ("queue", False)
    assert error.waited >= SHORT * 0.9


@pytest.mark.parametrize("timeout", [SHORT, (SHORT, 60)])
def test_a_stuck_handshake_is_blamed_on_the_connect(new_client, timeout):
    with ScriptedServer(stall) as server:
        client = new_client(f"https://127.0.0.1:{server.port}", connect_timeout=60)
        error = times_out(client.get, "/", timeout=timeout)
    assert (error.phase, error.sent) == ("connect", False)


def test_a_server_that_does_not_read_times_an_upload_out(new_client):
    with ScriptedServer(stall) as server:
        client = new_client(f"http://127.0.0.1:{server.port}")
        client.pool.warm(client.base_url)
        assert times_out(client.put, "/", file_content("10m") * 4).phase == "send"


def test_a_stuck_or_endless_source_times_an_upload_out(client):
    times_out(client.put, "/upload", iter(stall, b"never"))
    times_out(client.put, "/upload", itertools.repeat(b"x"))
    assert client.get("/").content == SMALL_BODY


@pytest.mark.parametrize("read", [stall, lambda size: b"x"], ids=["stuck", "endless"])
def test_a_stuck_or_endless_file_times_a_form_out(direct, read):
    with pytest.raises(RequestTimeout) as caught:
        direct.post("/", files={"f": SimpleNamespace(read=read)}, timeout=0.05)
    assert not caught.value.sent


def test_each_read_of_a_stream_has_the_whole_timeout(direct, server):
    server.answer([CHUNKED + chunk(b"1"), lambda _: go_on.wait(), chunk(b"2") + LAST_CHUNK])
    go_on = Event()
    response = direct.get("/", stream=True, timeout=60)
    later = time.monotonic() + 3600
    with pytest.MonkeyPatch.context() as patch:
        for module in ("http.download", "wire.channel"):
            patch.setattr(f"greenpool.{module}.monotonic", lambda: later)
        go_on.set()
        assert response.content == b"12"


def test_a_stream_that_stalls_times_out_and_stays_failed(direct, server):
    response = None
    while response is None:  # the headers must beat the same timeout
        server.answer([CHUNKED, stall])
        try:
            response = direct.get("/", stream=True, timeout=SHORT)
        except RequestTimeout:
            continue
    assert times_out(lambda timeout: list(response)).phase == "body"
    with pytest.raises(TransferError, match="an earlier read"):
        list(response)


@pytest.mark.parametrize("timeout", [30, math.inf])
def test_a_longer_timeout_lifts_the_read_timeout(connect, app, monkeypatch, timeout):
    monkeypatch.setattr(settings, "_READ_TIMEOUT", 0.02)
    client = connect(timeout=0.02)
    app.answer([pause(0.1), reply(b"late")])
    assert client.get("/app", timeout=timeout).text == "late"


@pytest.mark.parametrize("sent", [b"", CHUNKED + chunk(b"stale")], ids=["headers", "body"])
def test_a_killed_call_leaves_nothing_for_the_next(connect, app, sent):
    client, go_on = connect(max_size=1), Event()
    app.answer([sent, lambda _: go_on.wait(), LAST_CHUNK if sent else reply(b"stale")])
    job = gevent.spawn(client.get, "/app")
    eventually(lambda: app.requests)
    gevent.sleep(0.02)
    job.kill()
    go_on.set()
    assert isinstance(job.value, gevent.GreenletExit)
    assert client.get("/").content == SMALL_BODY


@pytest.mark.parametrize("data", [None, iter(stall, b"never")], ids=["reply", "upload"])
def test_the_callers_own_timeout_comes_back_unchanged(direct, server, data):
    server.answer(stall)
    with pytest.raises(gevent.Timeout) as caught, gevent.Timeout(0.05) as own:
        direct.put("/", data)
    assert caught.value is own


@pytest.mark.parametrize(
    ("pair", "whole"), [((3, None), math.inf), ((None, 30), 30), ((None, None), math.inf)]
)
def test_either_half_of_a_pair_can_be_none(direct, pair, whole):
    direct.timeout = pair
    assert direct.timeout == pair
    assert direct.get("/").request.timeout == whole
    assert direct.get("/", timeout=pair).ok
