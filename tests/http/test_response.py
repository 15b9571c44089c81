"""What a response offers, buffered and streamed."""

import copy
import gc
import gzip
import json
import pickle
import zlib
from compression import zstd
from datetime import timedelta

import brotli
import gevent
import pytest
from gevent.event import Event

from greenpool.http import HTTPError, LimitExceeded, Response, Timings, TransferError
from tests.http.support import CHUNKED, HANG_UP, LAST_CHUNK, chunk, redirect, reply, stall
from tests.servers.content import LARGE_JSON, MANY_HEADERS, SMALL_BODY, file_content
from tests.support import eventually

ENCODERS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda data: brotli.compress(data, quality=1),
    "zstd": zstd.compress,
}
UNFINISHED = [CHUNKED + chunk(b"first"), stall]


def test_headers_ignore_case_and_keep_repeats(client, app):
    app.answer(reply(headers=[("X-A", "1"), ("x-a", "2"), ("X-Latin", "caf\xe9")]))
    headers = client.get("/app").headers
    assert (headers["X-A"], headers.getlist("x-A")) == ("1, 2", ["1", "2"])
    assert (headers["x-latin"], headers.get("absent")) == ("café", None)
    headers = client.get("/headers").headers
    assert {name: headers[name] for name in MANY_HEADERS} == MANY_HEADERS


@pytest.mark.parametrize(
    ("content_type", "body", "text"),
    [
        ("text/plain", "é".encode(), "é"),
        ('text/plain; Charset="ISO-8859-1"', b"\xe9", "é"),
        ("text/plain; charset=utf-16", "é".encode("utf-16"), "é"),
        ("text/plain; charset=utf-8", b"\xe9", "\ufffd"),
        ("text/plain; charset=nonsense", "é".encode(), "é"),
        ("text/plain; charset=hex", "é".encode(), "é"),
        ("text/plain; charset=idna", "é".encode(), "é"),
    ],
)
def test_text_follows_the_charset_or_else_utf8(direct, server, content_type, body, text):
    server.answer(reply(body, headers={"Content-Type": content_type}))
    assert direct.get("/").text == text


def test_the_encoding_can_be_set(direct, server):
    server.answer(reply('"é"'.encode("cp850")))
    response = direct.get("/")
    response.encoding = "cp850"
    assert (response.text, response.json()) == ('"é"', "é")


@pytest.mark.parametrize(
    ("charset", "declared"),
    [("utf-8", ""), ("utf-8-sig", "; charset=utf-8"), ("utf-16", ""), ("cp850", ";charset=cp850")],
)
def test_json_is_read_in_its_own_encoding(direct, server, charset, declared):
    server.answer(reply('["é", 1.5]'.encode(charset), headers={"Content-Type": f"a/b{declared}"}))
    assert direct.get("/").json(parse_float=str) == ["é", "1.5"]


@pytest.mark.parametrize("body", [b"", b"<html>", b'"\xff"'])
def test_a_body_that_is_not_json_raises_the_json_modules_error(direct, server, body):
    server.answer(reply(body))
    with pytest.raises(json.JSONDecodeError):
        direct.get("/").json()


def test_an_error_status_raises_only_when_asked(client, app, site):
    app.answer(reply(b"gone", 404), reply(status=399))
    response = client.get("/app/x")
    assert (response.ok, bool(response), repr(response)) == (False, False, "<Response [404]>")
    with pytest.raises(HTTPError, match=r"404.* for GET /app/x") as caught:
        response.raise_for_status()
    assert (caught.value.response, caught.value.origin) == (response, site)
    passable = client.get("/app")
    assert passable
    passable.raise_for_status()


def test_a_response_and_its_error_survive_pickling(client, app):
    app.answer(reply(b"why", 500, {"X-A": "1"}))
    with pytest.raises(HTTPError) as caught:
        client.get("/app").raise_for_status()
    response = pickle.loads(pickle.dumps(caught.value)).response
    assert (response.status_code, response.text, response.headers["x-a"]) == (500, "why", "1")


def test_a_response_can_be_copied_and_given_a_subclass(direct):
    class Own(Response):
        pass

    twin = copy.copy(direct.get("/", stream=True))
    twin.__class__ = Own
    assert (twin.text, twin.reason) == ("ok", "OK")


def test_timings_tell_the_queue_from_the_server_and_the_body(new_client, server):
    def pause(_):
        for _ in range(5):
            gevent.sleep(0.01)

    server.answer([pause, CHUNKED, pause, LAST_CHUNK])
    client = new_client(server.url, max_size=1)
    slow, queued = gevent.spawn(client.get, "/"), gevent.spawn(client.get, "/")
    first, second = slow.get().timings, queued.get().timings
    assert isinstance(first, Timings)
    assert first.server > 0.01 and first.body > 0.01
    assert second.wait >= first.server + first.body
    assert second.total == sum(second)
    assert queued.get().elapsed == timedelta(seconds=second.wait + second.server)


@pytest.mark.parametrize("stream", [False, True])
def test_nginxs_gzip_and_chunks_are_undone(client, stream):
    compressed = client.get("/gzip", stream=stream)
    assert (compressed.headers["content-encoding"], compressed.content) == ("gzip", LARGE_JSON)
    assert client.get("/chunked", stream=stream).content == LARGE_JSON


@pytest.mark.parametrize("name", ENCODERS)
def test_each_encoding_is_offered_and_undone(client, app, name):
    app.answer(reply(ENCODERS[name](LARGE_JSON), headers={"Content-Encoding": name}))
    assert client.get("/app").content == LARGE_JSON
    assert name in app.last.headers["accept-encoding"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "answer",
    [
        [reply(b"0123456789")[:-3], HANG_UP],
        [reply(bytes(500_000))[:-3], HANG_UP],
        [CHUNKED + chunk(b"whole"), HANG_UP],
        reply(gzip.compress(LARGE_JSON)[:-9], headers={"Content-Encoding": "gzip"}),
    ],
    ids=["length", "long", "chunked", "gzip"],
)
def test_a_body_that_is_cut_short_is_an_error(client, app, answer, stream):
    app.answer(answer)
    with pytest.raises(TransferError):
        b"".join(client.get("/app", stream=stream))
    assert client.get("/").content == SMALL_BODY


def test_a_stream_gives_what_has_come_before_the_rest_does(client, app):
    go_on = Event()
    app.answer([CHUNKED + chunk(b"one\ntw"), lambda _: go_on.wait(), chunk(b"o\r\n3") + LAST_CHUNK])
    lines = client.get("/app", stream=True).iter_lines()
    assert next(lines) == b"one"
    assert client.pool.stats().borrowed == 1
    go_on.set()
    assert list(lines) == [b"two", b"3"]
    assert client.pool.stats().idle == 1


@pytest.mark.parametrize("stream", [False, True])
def test_pieces_are_no_larger_than_asked(client, stream):
    pieces = list(client.get("/files/1m", stream=stream).iter_content(5000))
    assert b"".join(pieces) == file_content("1m")
    assert max(map(len, pieces)) == 5000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, None])
def test_lines_and_characters_survive_any_piece_size(direct, server, size, stream):
    body = "é\r\n\r\na--b--\n€\n"
    server.answer(*[reply(body.encode())] * 3)
    text, lines, parts = (direct.get("/", stream=stream) for _ in range(3))
    assert "".join(text.iter_content(size, decode_unicode=True)) == body
    assert list(lines.iter_lines(size, decode_unicode=True)) == ["é", "", "a--b--", "€"]
    assert list(parts.iter_lines(size, delimiter=b"--")) == body.encode().split(b"--")


@pytest.mark.parametrize("size", [0, -1, 1.5])
def test_a_bad_piece_size_is_refused(direct, size):
    with pytest.raises(ValueError, match="chunk_size"):
        direct.get("/").iter_content(size)


def test_a_streamed_body_is_not_given_again_as_if_whole(client):
    with client.get("/files/1m", stream=True) as response:
        next(response.iter_content(10))
        with pytest.raises(TransferError, match="streamed already"):
            response.content  # noqa: B018


def test_a_stream_with_no_body_holds_no_connection(client):
    response = client.head("/", stream=True)
    assert response.content == b""
    assert client.pool.stats().borrowed == 0


def test_closing_early_or_twice_frees_the_slot_once_and_leaves_nothing_behind(connect):
    client = connect(max_size=1)
    with client.get("/files/10m", stream=True) as response:
        pieces = response.iter_content()
        next(pieces)
    with client.get("/files/10m", stream=True) as following:
        response.close()
        assert client.pool.stats().borrowed == 1
        assert following.content == file_content("10m")
    with pytest.raises(TransferError, match="closed before its body was read"):
        next(pieces)


def test_a_dropped_stream_frees_its_slot_without_the_collector(connect, app):
    client = connect(max_size=1)
    app.answer(UNFINISHED)
    gc.disable()
    try:
        assert next(client.get("/app", stream=True).iter_content()) == b"first"
        eventually(lambda: client.pool.stats().reclaimed == 1)
    finally:
        gc.enable()
    assert client.get("/").content == SMALL_BODY


def test_closing_a_stream_wakes_its_reader(client, app):
    app.answer(UNFINISHED)
    response = client.get("/app", stream=True)
    pieces = response.iter_content()
    next(pieces)
    gevent.spawn(response.close)
    with pytest.raises(TransferError):
        next(pieces)
    assert client.get("/").content == SMALL_BODY


def test_a_stream_outlives_its_client(client):
    response = client.get("/files/10m", stream=True)
    client.close()
    assert response.content == file_content("10m")


@pytest.mark.parametrize("path", ["/", "/chunked", "/gzip", "/files/1m"])
def test_the_body_limit_is_exact_and_spares_a_stream(connect, path):
    size = len(connect().get(path).content)
    assert len(connect(max_body_size=size).get(path).content) == size
    client = connect(max_body_size=size - 1)
    for stream in (False, True):
        with pytest.raises(LimitExceeded, match="max_body_size"):
            client.get(path, stream=stream).content  # noqa: B018
    assert sum(map(len, client.get(path, stream=True))) == size


def test_an_endless_line_is_refused(connect):
    with pytest.raises(LimitExceeded, match="a line is over"):
        list(connect(max_body_size=1000).get("/chunked", stream=True).iter_lines())


def test_the_header_limit_can_be_set(connect, app):
    app.answer(*[reply(headers={"X-Large": "x" * 9000})] * 2)
    assert len(connect().get("/app").headers["x-large"]) == 9000
    with pytest.raises(LimitExceeded, match="max_header_size"):
        connect(max_header_size=5000).get("/app")


def test_json_follows_the_charset_of_the_content_type_alone(direct, server):
    headers = {"Content-Type": "application/json; charset=latin-1", "Link": "</a?charset=utf-8>"}
    server.answer(reply(b'"\xe9"', headers=headers))
    assert direct.get("/").json() == "é"


def test_an_encoding_of_none_goes_back_to_the_declared_one(direct):
    response = direct.get("/")
    response.encoding = "utf-16"
    response.encoding = None
    assert response.text == "ok"


@pytest.mark.parametrize(
    ("parameters", "encoding"),
    [
        (';CHARSET = "Latin-1" ; a=b', "iso8859-1"),
        ("; charset*0=a; charset*=b", "utf-8"),
        (f'; a="{";" * 250_000}"; charset=latin-1', "iso8859-1"),
    ],
    ids=["spaced", "continued", "long"],
)
def test_the_charset_is_found_among_odd_parameters(direct, server, parameters, encoding):
    server.answer(reply(headers={"Content-Type": f"text/plain{parameters}"}))
    assert direct.get("/").encoding == encoding


def test_a_pickled_response_holds_nothing_that_was_sent_but_the_url(direct, server):
    server.answer(redirect("/next", 303))
    secrets = {"headers": {"Key": "secret"}, "cookies": {"id": "secret"}}
    pickled = pickle.dumps(direct.post("/", (b"secret" for _ in "a"), **secrets))
    response = pickle.loads(pickled)
    assert (response.text, response.url) == ("ok", f"{server.url}/next")
    assert (response.history[0].method, b"secret" in pickled) == ("POST", False)
