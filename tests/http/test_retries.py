"""Sending a request again."""

import copy
import io
import time
from email.utils import formatdate
from types import SimpleNamespace

import gevent
import pytest
from urllib3 import Retry

from greenpool.http import (
    Client,
    ConnectFailed,
    HTTPError,
    Response,
    TransferError,
    call,
    retries,
)
from tests.http.support import CHUNKED, HANG_UP, chunk, reply, stall
from tests.servers.process import free_port
from tests.servers.replicas import Replicas
from tests.support import eventually


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between tries, which are noted and not slept."""
    noted = []
    monkeypatch.setattr(call, "gevent", SimpleNamespace(sleep=noted.append))
    return noted


def counting(tries):
    def count(request, send):
        tries.append(request.url)
        return send(request)

    return count


@pytest.mark.parametrize(
    ("method", "status", "tries"),
    [
        *(("GET", status, 2) for status in (429, 502, 503, 504)),
        *(("GET", status, 1) for status in (404, 413, 500)),
        ("PUT", 503, 2),
        ("POST", 503, 1),
    ],
)
def test_a_count_retries_idempotent_calls_on_passing_statuses(connect, app, method, status, tries):
    app.answer(reply(status=status, headers={"Retry-After": 0}))
    response = connect(retries=3).request(method, "/app", data=io.BytesIO(b"body"))
    assert [request.body for request in app.requests] == [b"body"] * tries
    assert response.status_code == (status if tries == 1 else 200)


def test_the_last_reply_is_returned_after_growing_pauses(new_client, server, pauses):
    server.answer(*[reply(b"%d" % n, 503) for n in range(9)])
    assert new_client(server.url, retries=8).get("/").text == "8"
    longest = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, longest, strict=True))
    assert pauses[-1] != pauses[-2]


def test_a_broken_connection_is_retried_unless_the_method_forbids(new_client, server):
    client = new_client(server.url, retries=2)
    server.answer(HANG_UP, [reply(b"whole")[:-1], HANG_UP])
    assert client.get("/").text == "ok"
    server.answer(HANG_UP)
    with pytest.raises(TransferError):
        client.post("/")
    assert len(server.requests) == 1


def test_a_failed_connect_is_retried_whatever_the_method(new_client):
    tries = []
    client = new_client(f"http://127.0.0.1:{free_port()}", retries=2, middleware=[counting(tries)])
    with pytest.raises(ConnectFailed) as caught:
        client.post("/", iter([b"unread"]))
    assert (len(tries), caught.value.sent) == (3, False)


def test_a_bad_certificate_is_not_retried(new_client, front):
    tries = []
    with pytest.raises(ConnectFailed):
        new_client(front.untrusted_url, retries=2, middleware=[counting(tries)]).get("/")
    assert len(tries) == 1


def test_a_spent_iterator_is_not_retried(new_client, server):
    server.answer(reply(status=503))
    assert new_client(server.url, retries=2).put("/", iter([b"once"])).status_code == 503


@pytest.mark.parametrize(
    ("asked", "least", "most"),
    [(7, 7, 7), (lambda: formatdate(time.time() + 30, usegmt=True), 20, 30), ("soon", 0.05, 0.1)],
)
def test_retry_after_is_obeyed(new_client, server, pauses, asked, least, most):
    server.answer(reply(status=429, headers={"Retry-After": asked() if callable(asked) else asked}))
    assert new_client(server.url, retries=1).get("/").ok
    assert least <= pauses[0] <= most


@pytest.mark.parametrize(
    "asked", ["61", "9" * 5000, f"Wed, {10**400} Oct 2015 07:28:00 GMT"], ids=len
)
def test_a_call_never_sleeps_past_its_deadline(new_client, server, pauses, asked):
    server.answer(reply(b"busy", 503, {"Retry-After": asked}))
    assert (new_client(server.url, retries=1).get("/", stream=True).text, pauses) == ("busy", [])


def test_a_retried_stream_gives_its_connection_back(connect, app):
    app.answer([CHUNKED.replace(b"200", b"503"), chunk(b"a"), stall])
    assert connect(retries=1, max_size=1, timeout=5).get("/app", stream=True).text == "ok"


def test_a_urllib3_retry_sets_methods_statuses_and_backoff(new_client, server, pauses):
    rules = Retry(status=3, status_forcelist=[500], allowed_methods=["POST"], backoff_factor=2)
    client = new_client(server.url, retries=rules)
    server.answer(*[reply(b"why", 500)] * 9)
    with pytest.raises(HTTPError) as caught:
        client.post("/", stream=True)
    assert (len(server.requests), pauses, caught.value.response.text) == (4, [4, 8], "why")
    assert client.get("/").status_code == 500
    client.retries = rules.new(status=1, raise_on_status=False)
    assert client.post("/").status_code == 500
    assert len(server.requests) == 7


@pytest.mark.parametrize("rules", [Retry(False), Retry(connect=0), Retry(connect=False), 0])
def test_a_retry_that_allows_none_gives_the_first_error(new_client, rules):
    tries = []
    with pytest.raises(ConnectFailed):
        new_client(retries=rules, middleware=[counting(tries)]).get(
            f"http://127.0.0.1:{free_port()}"
        )
    assert len(tries) == 1


def test_a_post_is_not_repeated_for_a_failure_that_came_after_it(new_client, server):
    dead = f"http://127.0.0.1:{free_port()}"

    def by_another_client(request, send):
        send(request)
        return new_client().get(dead)

    def by_the_same_call(request, send):
        send(request)
        request.url = dead
        return send(request)

    for middleware in (by_another_client, by_the_same_call):
        server.answer()
        with pytest.raises(ConnectFailed) as caught:
            new_client(server.url, retries=2, middleware=[middleware]).post("/")
        assert (len(server.requests), caught.value.sent) == (1, True)


def test_each_origin_has_a_budget_of_a_fifth_of_its_calls(monkeypatch):
    monkeypatch.setattr(retries.Budget, "PER_SECOND", 0)
    tries = []
    client = Client(retries=3, middleware=[counting(tries)], transport=lambda _: Response(503))
    for _ in range(500):
        client.get("http://down.test/")
    assert 605 <= len(tries) <= 610
    client.get("http://other.test/")
    assert tries.count("http://other.test/") == 4


def test_time_refills_the_reserve_and_no_more():
    budget, now = retries.Budget(), time.monotonic()
    spent = [sum(budget.spend(now + later) for _ in range(99)) for later in (0, 1.1, 1000)]
    assert spent == [10, 3, 10]


@pytest.mark.parametrize(("method", "statuses"), [("GET", [200, 408]), ("POST", [408, 408])])
def test_a_408_on_a_reused_connection_is_sent_again_if_idempotent(direct, server, method, statuses):
    timed_out = [reply(status=408, headers={"Connection": "close"}), HANG_UP]
    direct.get("/")
    server.answer(timed_out)
    on_reused = direct.request(method, "/")
    direct.pool.retire_all()
    gevent.idle()
    server.answer(timed_out)
    assert [on_reused.status_code, direct.request(method, "/").status_code] == statuses


@pytest.mark.parametrize("bad", [-1, 1.5, "3", True])
def test_a_bad_count_is_named(bad):
    with pytest.raises((TypeError, ValueError), match="retries"):
        Client(retries=bad)


@pytest.mark.parametrize("failure", [HANG_UP, reply(status=503)], ids=["closed", "503"])
def test_a_get_that_middleware_makes_a_post_is_not_sent_again(new_client, server, failure):
    def as_post(request, send):
        request.method = "POST"
        return send(request)

    client = new_client(server.url, retries=2, middleware=[as_post])
    client.get("/")
    server.answer(failure)
    with pytest.raises((TransferError, HTTPError)):
        client.get("/").raise_for_status()
    assert len(server.requests) == 1


@pytest.mark.parametrize("fault", ["503", "close"])
def test_a_retry_goes_to_another_replica(new_client, fault):
    def with_a_call_between(request, send):
        if request.resend_count:  # so that taking turns would lead back to the sick one
            client.get("/between")
        return send(request)

    with Replicas(2) as replicas:
        sick, well = replicas
        client = new_client("http://api.test", endpoints=[sick.address, well.address])
        eventually(lambda: client.get("/") and sick.requests and well.requests)
        retrying = copy.copy(client)
        retrying.retries, retrying.middleware = 1, [with_a_call_between]
        sick.sicken(fault)
        peers = {retrying.get("/watched").peer for _ in range(6)}
    assert (peers, "GET /watched HTTP/1.1" in sick.requests) == ({well.address}, True)


def test_a_post_is_not_repeated_when_its_handler_fails_to_reach_another_server(new_client):
    orders = []

    def shop(request):
        orders.append(request.body)
        return new_client().get(f"http://127.0.0.1:{free_port()}")

    with pytest.raises(ConnectFailed) as caught:
        Client("http://shop.test", transport=shop, retries=2).post("/", b"order")
    assert (orders, caught.value.sent) == ([b"order"], True)
