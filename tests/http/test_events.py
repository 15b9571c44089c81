"""Server-sent events, and the ``Link`` header."""

import re

import gevent.event
import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenpool.http import Event, HTTPError, LimitExceeded, Response, TransferError
from tests.http.support import CHUNKED, LAST_CHUNK, chunk, reply, stall
from tests.support import ROOT

STREAM = (
    "\ufeffdata: one\r\ndata:  two é\r\n\r\n"
    ": a comment\nevent: add\nid: 7\nretry: 250\ndata\n\n"
    "event: unsent\nid: a\0b\nretry: 1.5\nother: x\n\n"
    "data:a:b\u2028c\r\r"
    "id\ndata\ndata\n\n"
    "data: cut off\n"
).encode()
EVENTS = [
    Event("one\n two é"),
    Event("", "add", "7", 250),
    Event("a:b\u2028c", "message", "7", 250),
    Event("\n", "message", "", 250),
]


@given(st.lists(st.integers(0, len(STREAM))))
def test_events_are_the_same_however_the_stream_is_cut(cuts):
    ends = sorted([*cuts, len(STREAM)])
    pieces = [STREAM[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    assert list(Response(content=pieces).iter_events()) == EVENTS


def test_an_event_is_given_as_soon_as_it_is_whole(client, app):
    go_on = gevent.event.Event()
    rest = [chunk(b"\ndata: \xff\n\n"), LAST_CHUNK]
    app.answer([CHUNKED, chunk(b"data: [1]\r\r"), lambda _: go_on.wait(), *rest])
    events = client.get("/app", stream=True, timeout=5).iter_events()
    assert next(events).json() == [1]
    go_on.set()
    assert list(events) == [Event("\ufffd")]


@pytest.mark.parametrize("endless", [b"data\n" * 300, b"x" * 2000])
def test_an_endless_event_is_refused(new_client, serve, endless):
    client = new_client(serve([CHUNKED, chunk(endless), stall]).url, max_body_size=1000)
    with pytest.raises(LimitExceeded, match="max_body_size"):
        list(client.get("/", stream=True).iter_events())


def test_links_are_found_by_relation():
    header = [
        ("Link", '<https://a.test/?p=2,3;x>; rel="next last"; title="a, <b>; \\"c\\""'),
        ("Link", "</first>;REL=first, </bare>"),
    ]
    onward = {"url": "https://a.test/?p=2,3;x", "rel": "next last", "title": 'a, <b>; "c"'}
    assert Response(headers=header).links == {
        "next": onward,
        "last": onward,
        "first": {"url": "/first", "rel": "first"},
        "/bare": {"url": "/bare"},
    }
    assert Response().links == {}


@pytest.mark.parametrize(("status", "error"), [(401, HTTPError), (200, TransferError)])
def test_another_kind_of_reply_does_not_pass_for_a_quiet_stream(client, app, status, error):
    app.answer(reply(b'{"error": 1}', status, {"Content-Type": "application/json"}))
    with pytest.raises(error, match=str(status)):
        list(client.get("/app", stream=True).iter_events())


def test_a_stream_may_have_no_events():
    quiet = Response(headers={"Content-Type": "Text/Event-Stream; charset=utf-8"}, content=":\n")
    assert list(quiet.iter_events()) == list(Response(204).iter_events()) == []


def test_the_manuals_example_resumes_a_stream(direct, server, capsys):
    page = (ROOT / "docs" / "guides" / "http.md").read_text("utf-8")
    server.answer(reply(b"id: 8\ndata: more\n\n"))
    example = re.search(r"(?s)def print_events.*?(?=```)", page)[0]
    exec(f"{example}print_events('7')", {"client": direct})
    assert server.last.headers["last-event-id"] == "7"
    assert capsys.readouterr().out == "message 8 more\n"
