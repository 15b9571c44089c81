"""What is sent, and what is made of odd and broken replies."""

import math
import random
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jh2 import events
from jh2.hpack import Encoder
from jh2.hyperframe import frame as frames

from greenpool import URIPool
from greenpool.http import LimitExceeded, TransferError
from greenpool.makers import Http2Maker
from greenpool.wire.http2.machine import Machine
from tests.support import eventually

HEADER_TABLE_SIZE, ENABLE_PUSH = 1, 2


def test_a_request_is_put_in_http2s_form(client, server, start):
    headers = {"Host": "other.test", "Connection": "close", "TE": "gzip", "X-Mixed": " a b "}
    start(client.put, "/path?q=1", data=b"four", headers=headers)
    stream = server.take()
    assert stream.fields[:4] == [
        (":method", "PUT"),
        (":scheme", "http"),
        (":path", "/path?q=1"),
        (":authority", "other.test"),
    ]
    fields = dict(stream.fields)
    assert (fields["x-mixed"], fields["content-length"]) == ("a b", "4")
    assert not {"host", "connection", "te"} & set(fields)
    assert stream.peer.client_settings[ENABLE_PUSH] == 0


def test_interim_replies_are_skipped_and_trailers_kept_apart(client, server, start):
    job = start(client.get, "/")
    stream = server.take()
    stream.head(("link", "early"), status=103)
    stream.head(("vary", "a"), ("vary", "b"), status=201)
    stream.data(b"body")
    stream.trailers(("checksum", "7"))
    response = job.get()
    assert (response.status_code, response.text) == (201, "body")
    assert dict(response.headers) == {"vary": "a, b"}
    assert dict(response.trailers) == {"checksum": "7"}


def test_a_server_may_fill_the_compression_table_that_it_is_offered(client, server, start):
    client.pool.pool_for(server.url).warm()
    peer = server.peers[0]
    peer.sync()
    peer.encoder.header_table_size = size = peer.client_settings.get(HEADER_TABLE_SIZE, 4096)
    fields = {f"x-{number:04}": f"{number:090}" for number in range(size // 128 - 1)}
    for _ in range(2):
        job = start(client.get, "/")
        server.take().head(*fields.items(), end=True)
        assert dict(job.get().headers) == fields


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304)])
def test_a_length_with_no_body_is_no_error(client, server, start, method, status):
    job = start(client.request, method, "/")
    server.take().head(("content-length", "10"), status=status, end=True)
    assert job.get().content == b""


def with_body(*fields, status=200):
    def send(stream):
        stream.head(*fields, status=status)
        stream.data(b"12345", end=True)

    return send


def endless_interim(stream):
    for _ in range(20):
        stream.head(("link", "x" * 1000), status=103)


BAD_REPLIES = {
    "short body": (with_body(("content-length", "9")), TransferError),
    "long body": (with_body(("content-length", "2")), TransferError),
    "two lengths": (with_body(("content-length", "5"), ("content-length", "6")), TransferError),
    "negative length": (with_body(("content-length", "-5")), TransferError),
    "no status": (with_body(("server", "x"), status=None), TransferError),
    "odd status": (with_body(status="2000"), TransferError),
    "line break": (with_body(("a", "b\r\nset-cookie: c=d")), TransferError),
    "upper case": (with_body(("Server", "x")), TransferError),
    "large head": (with_body(("a", "x" * 20_000)), LimitExceeded),
    "endless interim": (endless_interim, LimitExceeded),
}


@pytest.mark.parametrize("name", BAD_REPLIES)
def test_a_bad_reply_fails_its_own_stream_alone(client_to, server, start, name):
    send, error = BAD_REPLIES[name]
    client = client_to(server.url, max_header_size=10_000)
    bad, good = start(client.get, "/bad"), start(client.get, "/good")
    first, second = server.take(2)
    send(first)
    assert type(bad.get()) is error
    second.answer()
    assert good.get().text == "/good"


BREACHES = {
    "push": frames.PushPromiseFrame(1, 2, b"\x82", flags=["END_HEADERS"]).serialize(),
    "bad compression": frames.HeadersFrame(1, b"\xff" * 9, flags=["END_HEADERS"]).serialize(),
    "data first": frames.DataFrame(1, b"x", flags=["END_STREAM"]).serialize(),
    "data on stream 0": b"\0\0\1\0\0\0\0\0\0x",
    "data inside headers": frames.HeadersFrame(1, b"\x88").serialize() + b"\0\0\1\0\0\0\0\0\1x",
    "huge frame": b"\xff\xff\xff\0\0\0\0\0\1",
}


@pytest.mark.parametrize("name", BREACHES)
def test_a_breach_of_the_protocol_is_an_error_at_once(client, server, start, name):
    job = start(client.get, "/")
    server.take().peer.send(BREACHES[name])
    assert type(job.get()) is TransferError


def test_a_reply_that_precedes_a_breach_stands(client, server, start):
    job = start(client.get, "/")
    whole = frames.HeadersFrame(1, b"\x88", flags=["END_HEADERS", "END_STREAM"])
    server.take().peer.send(whole, BREACHES["push"])
    assert job.get().status_code == 200
    eventually(lambda: client.pool.stats().closed == 1)


def test_a_line_break_in_a_request_is_refused_before_it_is_sent(server):
    with URIPool(server.url, Http2Maker()) as pool, pool.connection() as stream:
        with pytest.raises(ValueError, match="cannot hold"):
            stream.request("GET", "/", headers={"a": "b\r\nc: d"})
        server.peers[0].sync()
        assert server.requests.empty()


@given(
    st.lists(st.tuples(st.sampled_from([1, 3]), st.binary(max_size=30), st.booleans())),
    st.integers(),
    st.sampled_from([-1, math.inf]),
)
def test_any_split_into_reads_or_turns_gives_the_same_bodies(pieces, seed, turn):
    machine = Machine(1000)
    wire = frames.SettingsFrame(0).serialize()
    request = [(b":method", b"GET"), (b":scheme", b"http"), (b":path", b"/")]
    expected = {machine.open_stream(request, end=True): b"" for _ in range(2)}
    for number in expected:
        head = Encoder().encode([(b":status", b"200")])
        wire += frames.HeadersFrame(number, head, flags=["END_HEADERS"]).serialize()
    for number, data, padded in pieces:
        flags = ["PADDED"] * padded
        wire += frames.DataFrame(number, data, flags=flags, pad_length=3 * padded).serialize()
        expected[number] += data
    rng = random.Random(seed)
    bodies = dict.fromkeys(expected, b"")
    while wire or machine.behind:
        size = rng.choice([1, 5, 9, 40, 1000])
        with mock.patch("greenpool.wire.http2.machine.TURN", turn):
            taken = list(machine.receive(wire[:size]))
        for event in taken:
            if type(event) is events.DataReceived:
                bodies[event.stream_id] += event.data
        wire = wire[size:]
    assert bodies == expected


def test_finished_streams_are_forgotten(client_to, nginx):
    client = client_to(nginx.h2c_url)
    for _ in range(300):
        client.get("/")
    with client.pool.borrow(nginx.h2c_url) as token:
        assert len(token.connection._session._machine.streams) <= 128
