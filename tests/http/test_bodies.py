"""What ``data``, ``json`` and ``files`` send."""

import email
import email.policy
import io
import os
import tracemalloc
from collections import deque
from types import SimpleNamespace

import pytest

from greenpool.http import InvalidRequest
from tests.http.support import redirect
from tests.servers.content import file_content

FORM = "application/x-www-form-urlencoded"
MEGABYTE = file_content("1m")


def parts_of(request):
    """Each part's name, filename, type and content, as the standard library reads them."""
    head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
    message = email.message_from_bytes(head + request.body, policy=email.policy.HTTP)
    assert message.defects == []
    return [
        (
            part.get_param("name", header="content-disposition"),
            part.get_filename(),
            part["content-type"],
            part.get_payload(decode=True),
        )
        for part in message.iter_parts()
    ]


@pytest.mark.parametrize(
    ("options", "body", "content_type"),
    [
        ({}, b"", None),
        ({"data": b"\x00\xff"}, b"\x00\xff", None),
        ({"data": "é"}, "é".encode(), None),
        ({"data": bytearray(b"abc")}, b"abc", None),
        ({"data": memoryview(b"abcd").cast("H")}, b"abcd", None),
        ({"data": {"a": [1, 2], "b": "x y", "c": None}}, b"a=1&a=2&b=x+y", FORM),
        ({"data": [("a", "é")]}, b"a=%C3%A9", FORM),
        ({"json": {"a": ["é", None]}}, b'{"a": ["\\u00e9", null]}', "application/json"),
        ({"json": False}, b"false", "application/json"),
        ({"json": {}, "headers": {"content-type": "a/b+json"}}, b"{}", "a/b+json"),
        ({"data": b"abc", "headers": {"Content-Length": "3"}}, b"abc", None),
    ],
)
def test_a_body_goes_with_its_length_and_type(client, app, options, body, content_type):
    client.post("/app", **options)
    assert (app.last.body, app.last.headers.get("content-type")) == (body, content_type)
    assert app.last.headers["content-length"] == str(len(body))


def test_a_get_has_no_framing_unless_it_has_a_body(direct, server):
    direct.get("/")
    direct.get("/", json=1)
    assert [request.headers.get("content-length") for request in server.requests] == [None, "1"]


def test_large_bytes_arrive_whole(client, app):
    client.put("/app", file_content("10m"))
    assert app.last.body == file_content("10m")


def test_a_file_is_sent_from_where_it_stands_with_its_length(client, app, tmp_path):
    (tmp_path / "file").write_bytes(MEGABYTE)
    with (tmp_path / "file").open("rb") as file:
        file.seek(10)
        client.put("/app", file)
    assert app.last.body == MEGABYTE[10:]
    assert app.last.headers["content-length"] == str(len(MEGABYTE) - 10)


def pipe_holding(data):
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    return open(reader, "rb")


def test_a_body_of_unknown_length_arrives_whole(client, app):
    body = "aé".encode()
    with pipe_holding(body) as pipe:
        for data in (pipe, io.StringIO("aé"), iter([b"a", b"", "é"]), [b"a", "é"]):
            client.post("/app", data)
    assert [request.body for request in app.requests] == [body] * 4


def test_the_caller_can_choose_the_framing(direct, server):
    direct.post("/", iter([b"ab", b"c"]), headers={"Content-Length": 3})
    direct.post("/", SimpleNamespace(read=io.BytesIO(b"abc").read, len=3))
    direct.post("/", b"abc", headers={"Transfer-Encoding": "chunked"})
    seen = [(r.body, r.headers.get("content-length")) for r in server.requests]
    assert seen == [(b"abc", "3"), (b"abc", "3"), (b"abc", None)]


@pytest.mark.parametrize(("length", "message"), [(2, "longer than"), (4, "1 bytes short")])
def test_a_body_that_belies_its_length_is_never_completed(client, app, length, message):
    with pytest.raises(InvalidRequest, match=message):
        client.post("/app", iter([b"abc"]), headers={"Content-Length": length})
    assert client.get("/app").text == "ok"
    assert [request.method for request in app.requests] == ["GET"]


@pytest.mark.parametrize("error", [OSError("disk"), ValueError("data"), KeyError("bug")])
def test_the_callers_own_error_comes_back_unchanged(client, app, error):
    def body():
        yield b"start"
        raise error

    with pytest.raises(type(error)) as caught:
        client.put("/app", body())
    assert caught.value is error
    assert client.get("/app").text == "ok"
    assert [request.method for request in app.requests] == ["GET"]


def test_a_download_can_feed_an_upload(client, app):
    client.put("/app", client.get("/files/1m", stream=True).iter_content())
    assert app.last.body == MEGABYTE


def test_files_and_fields_make_a_multipart_form(client, app, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"from disk")
    with (tmp_path / "notes.txt").open("rb") as file:
        files = [
            ("open", file),
            ("bare", b"\x00\xff"),
            ("named", ("é.png", io.BytesIO(b"image"))),
            ("typed", ("a.bin", "text", "a/b", {"X-Part": "1"})),
            ("field", (None, "{}", "application/json")),
            ("absent", None),
        ]
        client.post("/app", {"n": [1, "é"]}, files=files)
    assert parts_of(app.last) == [
        ("n", None, None, b"1"),
        ("n", None, None, "é".encode()),
        ("open", "notes.txt", "text/plain", b"from disk"),
        ("bare", "bare", "application/octet-stream", b"\x00\xff"),
        ("named", "é.png", "image/png", b"image"),
        ("typed", "a.bin", "a/b", b"text"),
        ("field", None, "application/json", b"{}"),
    ]
    assert b"X-Part: 1\r\n" in app.last.body


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("application/json", "multipart/form-data; boundary="),
        ("multipart/form-data", "multipart/form-data; boundary="),
        ("multipart/form-data; boundary=pasted", "multipart/form-data; boundary="),
        ('multipart/related; type="a/b"', 'multipart/related; type="a/b"; boundary='),
    ],
)
def test_a_form_always_names_its_real_boundary(direct, server, given, sent):
    direct.post("/", files={"f": b"x"}, headers={"Content-Type": given})
    assert server.last.headers["content-type"].startswith(sent)
    assert parts_of(server.last)[0][3] == b"x"


def test_a_filename_cannot_add_a_header(direct, server):
    direct.post("/", files={"f": ('a"\r\nX-Evil: 1', b"x")})
    assert b'filename="a%22%0D%0AX-Evil: 1"' in server.last.body


def test_a_form_with_large_parts_can_be_sent_again(direct, server):
    large = b"0123456789" * 30_000
    server.answer(redirect("/again", 307))
    direct.post("/", {"n": 1}, files={"a": io.BytesIO(large), "b": large, "c": b"small"})
    first, second = server.requests
    assert [part[3] for part in parts_of(first)] == [b"1", large, large, b"small"]
    assert second.body == first.body
    assert second.headers["content-length"] == str(len(first.body))


@pytest.mark.parametrize("argument", ["data", "files"])
def test_a_large_file_is_never_held_in_memory(client, front, argument):
    with (front.root / "files" / "10m").open("rb") as file:
        tracemalloc.start()
        try:
            body = file if argument == "data" else {"f": file}
            received = client.post("/upload", **{argument: body}).json()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert 0 <= received - (10 << 20) < 300
    assert peak < 5 << 20


def test_a_file_that_cannot_seek_is_never_held_in_memory(new_client, front):
    blocks = iter([MEGABYTE[:65536]] * 256)
    pipe = SimpleNamespace(read=lambda size: next(blocks, b""))
    tracemalloc.start()
    try:
        received = new_client(front.url).post("/upload", files={"f": pipe}).content
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert 0 < int(received) - (16 << 20) < 500


@pytest.mark.parametrize("content", ["", "é", "é" * 300_000], ids=len)
def test_a_file_that_cannot_seek_is_measured_and_can_be_sent_again(direct, server, content):
    server.answer(redirect("/again", 307))
    direct.post("/", files={"f": SimpleNamespace(read=io.StringIO(content).read)})
    first, second = server.requests
    assert parts_of(first)[0][3] == content.encode()
    assert second.body == first.body
    assert first.headers["content-length"] == str(len(first.body))


def test_a_small_file_that_understates_its_size_is_sent_whole(direct, server):
    direct.post("/", files={"f": SimpleNamespace(read=io.BytesIO(b"whole").read, len=2)})
    assert parts_of(server.last)[0][3] == b"whole"


def test_an_upload_that_is_turned_down_gives_the_reply(client):
    assert client.post("/small-upload", file_content("10m")).status_code == 413
    assert client.get("/").ok


def test_a_file_whose_content_is_none_is_left_out(direct, server):
    direct.post("/", files={"absent": ("a.txt", None), "present": b"1"})
    assert b"present" in server.last.body
    assert b"absent" not in server.last.body


@pytest.mark.parametrize("name", ["Content-Type", "content-type"])
def test_a_type_among_a_parts_headers_beats_the_guess(direct, server, name):
    direct.post("/", files={"f": ("a.txt", b"1", None, {name: "text/csv"})})
    assert b"Content-Type: text/csv" in server.last.body
    assert server.last.body.lower().count(b"content-type") == 1


def test_nested_lists_repeat_their_name(direct, server):
    direct.post("/", {"a": [[1, 2], (3,)]})
    assert server.last.body == b"a=1&a=2&a=3"
    with pytest.raises(InvalidRequest, match="holds a mapping"):
        direct.post("/", {"a": [{"b": 1}]})


@pytest.mark.parametrize("data", [{}, "", b""])
def test_a_get_with_empty_data_has_no_body(direct, server, data):
    direct.get("/", data=data)
    assert "content-length" not in server.last.headers


@pytest.mark.parametrize("files", [io.BytesIO(b"1"), [io.BytesIO(b"1")], ("a.txt", b"1")])
def test_files_with_no_field_name_are_refused(direct, files):
    with pytest.raises(InvalidRequest, match="needs a field name"):
        direct.post("/", files=files)


class SizedPieces:
    def __len__(self):
        return 4

    def __iter__(self):
        return iter([b"ab", "é".encode()])


class SizedReader:
    def __init__(self):
        self.read = io.BytesIO("abé".encode()).read

    def __len__(self):
        return 4


@pytest.mark.parametrize(
    "make",
    [
        SizedPieces,
        SizedReader,
        lambda: io.StringIO("abé"),
        lambda: io.TextIOWrapper(io.BytesIO("abé".encode("utf-16")), "utf-16"),
        lambda: [b"ab", "é"],
        lambda: deque([b"ab", "é"]),
    ],
)
def test_a_body_of_known_size_is_not_sent_in_chunks(direct, server, make):
    direct.put("/", make())
    assert (server.last.headers["content-length"], server.last.body) == ("4", "abé".encode())


@pytest.mark.parametrize("multipart", [False, True])
def test_a_growing_file_is_sent_as_far_as_it_was_measured(connect, app, tmp_path, multipart):
    path = tmp_path / "log"
    path.write_bytes(b"#" * 300_000)

    def grow(request, send):
        with path.open("ab") as file:
            file.write(b"#" * 10)
        return send(request)

    with path.open("rb") as file:
        options = {"files": {"f": file}} if multipart else {"data": file}
        connect(middleware=[grow]).put("/app", **options)
    assert app.last.body.count(b"#") == 300_000


def test_a_mappings_items_are_pairs_and_two_letters_are_not(direct, server):
    direct.post("/", {"a": 1}.items())
    assert server.last.body == b"a=1"
    with pytest.raises(InvalidRequest, match="pairs, not text"):
        direct.get("/", ["id"])
