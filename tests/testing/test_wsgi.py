import gzip
import re
from wsgiref.validate import validator

import flask
import gevent
import pytest

from greenpool.http import Client, RequestTimeout
from greenpool.testing import HTTPMock, WSGITransport


def client_of(app, **settings):
    return Client("https://shop.test", transport=WSGITransport(app, **settings), keep_cookies=True)


@pytest.fixture
def app():
    app = flask.Flask(__name__)
    app.secret_key = "test"

    @app.post("/login/<name>")
    def login(name):
        flask.session["seen"] = [name, flask.request.files["photo"].read().decode()]
        return flask.redirect(flask.url_for("me", q="é"), 303)

    @app.get("/me")
    def me():
        request = flask.request
        return {"url": request.url, "from": request.remote_addr, "seen": flask.session.get("seen")}

    return app


def test_a_flask_app_sees_what_a_server_would_give_it(app):
    client = client_of(app, environ={"REMOTE_ADDR": "192.0.2.1"})
    response = client.post("/login/zoë", files={"photo": b"smile"})
    assert response.json() == {
        "url": "https://shop.test/me?q=é",
        "from": "192.0.2.1",
        "seen": ["zoë", "smile"],
    }
    assert client.get("/missing").reason == "NOT FOUND"
    assert client.head("/me").content == b""


def test_a_mock_can_send_every_clients_calls_to_an_app(app):
    with HTTPMock() as mock:
        mock.add("*", re.compile(r"http://shop\.test/"), respond=WSGITransport(app))
        assert Client().get("http://shop.test/me").json()["url"] == "http://shop.test/me"


def test_the_standard_validator_is_content_and_a_body_is_decoded():
    def app(environ, start_response):
        write = start_response("200 OK", [("Content-Type", "a/b"), ("Content-Encoding", "gzip")])
        packed = gzip.compress(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        write(packed[:5])
        yield packed[5:]

    assert client_of(validator(app)).put("/", iter([b"one", b"two"])).text == "onetwo"


def test_a_stream_is_read_on_demand_and_closed():
    steps = []

    def app(environ, start_response):
        start_response("200 OK", [])
        try:
            for step in range(100):
                steps.append(step)
                yield b"line\n"
        finally:
            steps.append("closed")

    with client_of(app).get("/", stream=True) as response:
        assert next(response.iter_lines()) == b"line"
    assert steps == [0, "closed"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pieces", [0, 1])
def test_a_slow_app_times_out(pieces, stream):
    def app(environ, start_response):
        start_response("200 OK", [])
        yield from [b"x"] * pieces
        gevent.sleep(60)

    with pytest.raises(RequestTimeout):
        client_of(app).get("/", timeout=0.02, stream=stream).content  # noqa: B018


def test_the_apps_own_mistakes_reach_the_test():
    with pytest.raises(KeyError, match="missing"):
        client_of(lambda environ, start_response: environ["missing"]).get("/")
    with pytest.raises(RuntimeError, match="start_response"):
        client_of(lambda environ, start_response: [b"no status"]).get("/")
