"""A client that is asked for more than its connections can carry."""

import random

import gevent
import pytest

from greenpool.http import RequestTimeout
from tests.http.support import CHUNKED, LAST_CHUNK, chunk, redirect, reply
from tests.http2.peer import MAX_CONCURRENT_STREAMS, Http2Server
from tests.support import eventually

#: How long the server takes over each request.
WORK = 0.5


@pytest.fixture(params=["http1", "http2"])
def one_at_a_time(request, new_client, server, cleanup):
    """A client that can have one call in flight, and the paths that its slow server has seen."""
    seen = []

    def work(path):
        seen.append(path)
        gevent.sleep(WORK)

    if request.param == "http1":
        server.answer(*[lambda request: work(request.target) or reply()] * 9)
        return new_client(server.url, max_size=1), seen

    def answer_all():
        while True:
            stream = peer.take()
            work(stream.path)
            stream.answer()

    peer = cleanup.enter_context(Http2Server())
    peer.settings[MAX_CONCURRENT_STREAMS] = 1
    cleanup.callback(gevent.spawn(answer_all).kill)
    return new_client(peer.url, http2="prior-knowledge", max_size=1), seen


def test_a_call_that_cannot_finish_in_time_makes_way_for_one_that_can(one_at_a_time):
    client, seen = one_at_a_time

    def hasty():
        with pytest.raises(RequestTimeout) as caught:
            client.post("/hasty", timeout=1.8 * WORK)  # its turn comes with too little left
        return caught.value

    client.get("/first")
    second = gevent.spawn(client.get, "/second")
    eventually(lambda: "/second" in seen)
    calls = [second, gevent.spawn(hasty), gevent.spawn(client.get, "/patient")]
    _, error, patient = (call.get() for call in calls)
    assert (error.phase, error.sent, patient.status_code) == ("queue", False, 200)
    assert seen == ["/first", "/second", "/patient"]
    stats = client.pool.stats()
    assert (stats.passed_over, stats.created) == (1, 1)


def test_calls_that_are_cut_short_in_any_layer_lose_no_slot_and_cross_no_reply(
    new_client, server, monkeypatch
):
    monkeypatch.setattr("greenpool.http.retries.FIRST_BACKOFF", 0.001)
    rng = random.Random(1)

    def answer(request):
        body = [CHUNKED, lambda _: gevent.sleep(0.001), chunk(request.target.encode()), LAST_CHUNK]
        return rng.choice([body, body, reply(status=503), redirect(request.target)])

    def fickle(request, send):
        response = send(request)
        held.append(response)  # so that no finalizer can make up for a leak
        gevent.sleep(0)
        return response if rng.random() < 0.7 else send(request)

    def call(path):
        limit = gevent.Timeout(rng.choice([rng.uniform(0, 0.02), 30]), False)
        with limit, client.get(path, stream=rng.random() < 0.5) as response:
            if response.ok:
                right.append(response.text == path)

    held, right = [], []
    server.answer(*[answer] * 5000)
    client = new_client(server.url, max_size=3, retries=2, middleware=[fickle])
    for wave in range(20):
        gevent.joinall([gevent.spawn(call, f"/{wave}/{n}") for n in range(8)], raise_error=True)
    assert (set(right), client.pool.stats().borrowed) == ({True}, 0)
