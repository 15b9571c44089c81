"""However a reply is split into reads it means the same, and a mangled one fails as documented."""

import gzip
import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenpool.wire.decoding import decoded
from greenpool.wire.errors import BadReply, NoReply, TooLarge
from greenpool.wire.http1 import Http1
from tests.http.support import CHUNKED, LAST_CHUNK, chunk, head, reply

DOCUMENTED = (BadReply, NoReply, TooLarge)


class Playback:
    """A channel on which ``reads`` arrive, and then the end."""

    closed = False
    tls = None

    def __init__(self, reads):
        self.reads = [data for data in reads if data]

    def recv(self):
        return self.reads.pop(0) if self.reads else b""

    recv_nowait = recv
    send_nowait = staticmethod(len)

    def expect_end(self):
        pass

    def wait(self):
        pass

    def set_timeout(self, seconds):
        pass


def fetch(exchange):
    exchange.send("GET", "/", "", None, None, math.inf)
    answer = exchange.receive()
    pieces = iter(answer.read, b"")
    clock = SimpleNamespace(deadline=math.inf)
    body = b"".join(decoded(pieces, answer.values("content-encoding"), clock))
    return answer.status, answer.reason, answer.fields(), body, answer.trailers


def outcome(reads, limit=4096):
    """What a reply means, or that it is refused."""
    try:
        return fetch(Http1(Playback(reads), limit))
    except DOCUMENTED:
        return "refused"


def split(data, cuts):
    cuts = sorted(cut % (len(data) + 1) for cut in cuts)
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def bytewise(data):
    return split(data, range(len(data)))


SNIPPETS = [b"\r\n", b"\n", b"\r", b" ", b"\0", b":", b"0", b"\xff", b"\r\n\r\n", b"0\r\n\r\n"]
SNIPPETS += [b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", head(100), reply(b"x")]

cuts = st.lists(st.integers(0, 500), max_size=8)
bodies = st.lists(st.sampled_from(SNIPPETS) | st.binary(max_size=20), max_size=5).map(b"".join)
fields = st.lists(
    st.tuples(
        st.sampled_from(["X-A", "x-a", "Set-Cookie", "X-Content-Length"]),
        st.sampled_from(["", "1", "a: b", "caf\xe9", "content-length: 1"]),
    ),
    max_size=3,
)


@st.composite
def replies(draw, framings=("length", "chunks", "close"), sloppy=True):
    """A reply, and the status and body that it stands for."""
    status, headers, body = draw(st.sampled_from([200, 404])), draw(fields), draw(bodies)
    payload, framing = body, draw(st.sampled_from(framings))
    if draw(st.booleans()):
        payload = gzip.compress(body, mtime=0)
        headers.append(("Content-Encoding", "gzip"))
    if framing == "length":
        headers += [("Content-Length", len(payload))] * draw(st.integers(1, 1 + sloppy))
    elif framing == "chunks":
        headers.append(("Transfer-Encoding", "chunked"))
        chunks = map(chunk, filter(None, split(payload, draw(cuts))))
        payload = b"".join(chunks) + draw(st.sampled_from([LAST_CHUNK, b"0\r\nX-T: 1\r\n\r\n"]))
    start = b"".join(draw(st.lists(st.sampled_from([head(100), head(103)]), max_size=2)))
    start += head(status, headers)
    if sloppy:
        start = draw(st.sampled_from([b"", b"\r\n"])) + start
        start = start.replace(b"\r\n", draw(st.sampled_from([b"\r\n", b"\n"])))
    return start + payload, status, body


@st.composite
def mangled(draw):
    data = draw(replies())[0]
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        insert = draw(st.sampled_from(SNIPPETS) | st.binary(max_size=2))
        data = data[:start] + insert + data[start + draw(st.integers(0, 3)) :]
    return data


@settings(max_examples=200)
@given(replies(), cuts)
def test_any_split_gives_the_reply_that_was_sent(example, cuts):
    data, status, body = example
    whole = outcome([data])
    assert (whole[0], whole[3]) == (status, body)
    assert outcome(split(data, cuts)) == outcome(bytewise(data)) == whole


@settings(max_examples=400)
@given(mangled(), cuts)
def test_a_mangled_reply_gives_a_documented_error_or_the_same_result_in_any_split(data, cuts):
    assert outcome(split(data, cuts)) == outcome(bytewise(data)) == outcome([data])


@given(replies(framings=("length", "chunks")))
def test_no_truncation_passes_for_a_shorter_body(example):
    data, _, body = example
    for end in range(len(data)):
        result = outcome([data[:end]])
        assert result == "refused" or result[3] == body


@given(st.lists(replies(("length", "chunks"), sloppy=False), min_size=2, max_size=4), cuts)
def test_one_reply_leaves_no_trace_on_the_next(examples, cuts):
    exchange = Http1(channel := Playback([]), 4096)
    for data, _, _ in examples:
        channel.reads = list(filter(None, split(data, cuts)))
        assert fetch(exchange) == outcome([data])
        assert exchange.finish()


@given(replies(framings=("length", "chunks")), bodies.filter(lambda data: data.strip(b"\r\n")))
def test_anything_after_a_reply_retires_the_connection(example, surplus):
    data, _, body = example
    exchange = Http1(Playback([data + surplus]), 4096)
    assert fetch(exchange)[3] == body
    assert not exchange.finish()


def received(reads):
    exchange = Http1(Playback(reads), 4096)
    exchange.send("GET", "/", "", None, None, math.inf)
    return exchange.receive()


@given(replies(), cuts)
def test_a_body_that_is_read_whole_is_the_one_that_is_streamed(example, cuts):
    reads = split(example[0], cuts)
    assert received(reads).read_all() == b"".join(iter(received(reads).read, b""))


@pytest.mark.parametrize("limit", [999, 599_999])
def test_a_chunked_body_is_refused_at_the_read_that_passes_the_limit(limit):
    reads = [CHUNKED, *[chunk(b"x" * 1000)] * (limit // 1000 + 1)]
    with pytest.raises(TooLarge):  # one more read would find the body cut short
        received(reads).read_all(limit)
    assert received([*reads, LAST_CHUNK]).read_all(limit + 1) == b"x" * (limit + 1)


@pytest.mark.parametrize("reads", [lambda data: [data], bytewise])
def test_the_header_limit_is_exact_and_covers_trailers(reads):
    data = head(100) + reply()
    assert outcome(reads(data), len(data))[0] == 200
    assert outcome(reads(data), len(data) - 1) == "refused"
    trailing = CHUNKED + chunk(b"x") + b"0\r\nX-T: " + b"x" * 200 + b"\r\n\r\n"
    assert outcome(reads(trailing), 300)[3] == b"x"
    assert outcome(reads(trailing), 200) == "refused"
