import io
import re
import threading

import gevent
import pytest

from greenpool.http import (
    Client,
    ConnectFailed,
    RequestTimeout,
    Response,
    TransferError,
)
from greenpool.testing import HTTPMock, UnexpectedRequest


@pytest.fixture
def mock():
    return HTTPMock()


@pytest.fixture
def client(mock):
    with Client("https://api.test", transport=mock) as client:
        yield client


def test_it_answers_by_method_and_url_and_records_what_would_have_been_sent(mock, client):
    mock.add("get", "HTTPS://API.test:443/users/zoë", json={"id": 7}, headers={"X-One": "1"})
    mock.add("POST", "/users", 201, content="made")
    response = client.get("/users/zoë", auth=("ann", "x"), cookies={"a": "b"})
    assert (response.json(), response.headers["x-one"]) == ({"id": 7}, "1")
    assert response.url == "https://api.test/users/zo%C3%AB"
    response = client.post("/users", data=io.BytesIO(b"from a file"))
    assert (response.status_code, response.text) == (201, "made")
    get, post = mock.calls
    assert (get.headers["authorization"], get.headers["cookie"]) == ("Basic YW5uOng=", "a=b")
    assert (post.method, post.body) == ("POST", b"from a file")
    assert client.pool.stats().created == 0


def test_the_most_exact_url_wins_whatever_the_order(mock, client):
    mock.add("*", re.compile(r"https://api\.test/"), content="pattern")
    mock.add("GET", "/items", content="any query")
    mock.add("GET", "/items?page=2&q=a b", content="this query")
    assert client.get("/items", params={"q": "a b", "page": 2}).text == "this query"
    assert client.get("/items?page=3").text == client.get("/items").text == "any query"
    assert client.delete("/items").text == client.get("/items/1").text == "pattern"


def test_answers_come_in_turn_and_go_through_retries_redirects_and_cookies(mock, client):
    client.retries = 1
    mock.add("GET", "/old", 503)
    mock.add("GET", "/old", 302, headers={"Location": "/new", "Set-Cookie": "a=b"})
    mock.add("GET", "/new", respond=lambda request: Response(content=request.headers["cookie"]))
    assert [client.get("/old").text for _ in range(2)] == ["a=b", "a=b"]
    assert [call.path_url for call in mock.calls] == ["/old", "/old", "/new", "/old", "/new"]


@pytest.mark.parametrize(
    ("error", "raised", "sent"),
    [
        (ConnectionRefusedError, ConnectFailed, False),
        (ConnectionResetError("by peer"), TransferError, True),
        (TimeoutError, RequestTimeout, True),
        (ConnectFailed, ConnectFailed, False),
        (RequestTimeout, RequestTimeout, True),
        (KeyError("the test's own"), KeyError, None),
    ],
)
def test_an_error_is_raised_as_a_real_call_would_raise_it(mock, client, error, raised, sent):
    mock.add("GET", "/", error=error)
    with pytest.raises(raised) as caught:
        client.get("/")
    assert getattr(caught.value, "sent", None) is sent


def test_a_delay_lets_others_run_and_counts_against_the_timeout(mock, client):
    mock.add("GET", "/slow", delay=60)
    mock.add("GET", "/quick", delay=0.01)
    slow = gevent.spawn(client.get, "/slow")
    assert client.get("/quick").ok
    assert not slow.dead
    slow.kill()
    with pytest.raises(RequestTimeout, match=r"timed out after 0\.02 s"):
        client.get("/slow", timeout=0.02)


def test_a_block_covers_every_client_in_every_thread_and_nothing_afterwards(nginx):
    with Client(nginx.url) as existing:
        with HTTPMock() as mock:
            mock.add("GET", "/echo-uri/a", content="mocked")
            mock.pass_through("GET", "/echo-uri/b")
            texts = [existing.get("/echo-uri/a").text]
            url = f"{nginx.url}/echo-uri/a"
            thread = threading.Thread(target=lambda: texts.append(Client().get(url).text))
            thread.start()
            thread.join()
            assert texts == ["mocked"] * 2
            assert "/echo-uri/b" in existing.get("/echo-uri/b").text
        assert "/echo-uri/a" in existing.get("/echo-uri/a").text


def test_an_unmatched_request_fails_the_test_even_if_its_error_is_swallowed(nginx):
    message = f"no answer for POST {nginx.url}/users; it answers GET /users"
    with Client(nginx.url) as client, pytest.raises(UnexpectedRequest, match=message):  # noqa: SIM117
        with HTTPMock() as mock:
            mock.add("GET", "/users")
            with pytest.raises(UnexpectedRequest, match=message):
                client.post("/users")
    assert client.pool.stats().created == 0


def test_a_mistake_in_an_answer_is_raised_where_it_is_made(mock):
    with pytest.raises(ValueError, match="http:// or https://"):
        mock.add("GET", "api.test/users")
    with pytest.raises(TypeError, match="only one"):
        mock.add("GET", "/", 500, error=TimeoutError)
    with pytest.raises(ValueError, match="status_code"):
        mock.add("GET", "/", {"id": 7})
    with pytest.raises(TypeError, match="respond"):
        mock.add("GET", "/", content=iter([b"once"]))
