import array
import io

import pytest

from greenpool.wire.framing import frame_as_told, measured, pieces_of


def framed(line, body, length=None):
    lines = {line.partition(":")[0].lower(): line, "accept": "Accept: */*\r\n"}
    result = frame_as_told(lines, body, length)
    assert list(lines) == ["accept"]
    return result


def test_the_callers_framing_headers_are_obeyed_and_taken_out():
    assert framed("Content-Length: 2\r\n", [b"a", b"b"]) == ([b"a", b"b"], 2)
    assert framed("Content-Length: 0\r\n", None) == (b"", 0)
    assert framed("Transfer-Encoding: Chunked\r\n", b"ab", 2) == ((b"ab",), None)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("Content-Length: 3\r\n", "has 2 bytes"),
        ("Content-Length: -2\r\n", "whole number"),
        ("Transfer-Encoding: gzip\r\n", "chunked"),
    ],
)
def test_framing_that_would_mislead_the_server_is_refused(line, complaint):
    with pytest.raises(ValueError, match=complaint):
        framed(line, b"ab")


@pytest.mark.parametrize(
    "source",
    ["é!!", array.array("B", "é!!".encode()), ["é", b"", bytearray(b"!!")], io.StringIO("é!!")],
)
def test_any_body_is_given_as_bytes(source):
    assert b"".join(pieces_of(source)) == "é!!".encode()


def test_a_file_that_has_grown_is_sent_as_far_as_it_was_measured():
    assert b"".join(measured(pieces_of(io.BytesIO(b"log, and more"), 3), 3)) == b"log"


def test_text_is_never_cut_to_fit_a_length_that_counted_characters():
    with pytest.raises(ValueError, match="longer than"):
        list(measured(pieces_of(io.StringIO("éé"), 2), 2))
