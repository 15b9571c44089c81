"""Connections that are given up: floods, misdirected requests, and servers that want HTTP/1.1."""

import gevent
import pytest
from jh2.hyperframe import frame as frames

from greenpool.wire.http2 import flood, machine
from tests.http2.peer import Http2Server, Peer
from tests.recorder import OK
from tests.support import ScriptedServer, eventually

HTTP_1_1_REQUIRED = 13
POINTLESS = {
    "ping": frames.PingFrame(0, bytes(8), flags=["ACK"]).serialize(),
    "window": frames.WindowUpdateFrame(0, 1).serialize(),
    "empty data": frames.DataFrame(1).serialize(),
    "unknown": b"\0\0\0\x77\0\0\0\0\0",
}


@pytest.mark.parametrize("kind", POINTLESS)
def test_a_pointless_flood_ends_its_connection(client, server, start, monkeypatch, kind):
    monkeypatch.setattr(flood, "FREE_FRAMES", 100)
    job = start(client.get, "/")
    (stream := server.take()).head()
    stream.peer.send(POINTLESS[kind] * 2000)
    assert "a flood of frames" in str(job.get())
    eventually(lambda: stream.peer.closed)


def test_many_tiny_frames_of_a_body_are_taken_a_turn_at_a_time(client, server, start, monkeypatch):
    monkeypatch.setattr(flood, "FREE_FRAMES", 20)
    monkeypatch.setattr(machine, "TURN", -1)  # each frame uses a turn up
    job, turns = start(client.get, "/"), []
    (stream := server.take()).head()
    with gevent.get_hub().loop.check(ref=False) as after_each_poll:
        after_each_poll.start(turns.append, None)
        stream.peer.send(*[frames.DataFrame(1, b"x")] * 500)
        stream.data(b"", end=True)
        stream.peer.hang_up()
        assert job.get().content == b"x" * 500
        after_each_poll.stop()
    assert len(turns) >= 200


def test_what_was_on_its_way_to_a_reset_stream_is_no_flood(client, server, start, monkeypatch):
    monkeypatch.setattr(flood, "FREE_FRAMES", 20)
    job = start(client.get, "/")
    (stream := server.take()).head()
    job.kill()
    stream.peer.send(*[frames.DataFrame(1, b"x")] * 500)
    stream.peer.sync()
    job = start(client.get, "/next")
    server.take().answer()
    assert (job.get().text, server.accepted) == ("/next", 1)


def test_a_421_retires_the_connection_once_its_streams_have_ended(client, server, start):
    jobs = [start(client.get, "/") for _ in range(2)]
    misdirected, other = server.take(2)
    misdirected.head(status=421, end=True)
    misdirected.peer.sync()
    jobs.append(start(client.get, "/"))
    later = server.take()
    assert later.peer is not other.peer
    later.answer(), other.answer()
    assert sorted(job.get().status_code for job in jobs) == [200, 200, 421]
    eventually(lambda: other.peer.closed)


@pytest.mark.parametrize("how", ["reset", "goaway", "greeting"])
def test_a_server_that_requires_http1_gets_it_from_then_on(client_to, cleanup, certs, how):
    class Refusals:
        def put(self, stream):
            if how == "reset":
                stream.reset(HTTP_1_1_REQUIRED)
            else:
                stream.peer.go_away(0, HTTP_1_1_REQUIRED)

    def serve(sock):
        protocols.append(sock.selected_alpn_protocol())
        if protocols[-1] != "h2":
            while sock.recv(65536):
                sock.sendall(OK)
        elif how == "greeting":
            Peer(sock, None).send(
                frames.SettingsFrame(0), frames.GoAwayFrame(0, 0, HTTP_1_1_REQUIRED)
            )
            while sock.recv(65536):
                pass
        else:
            Peer(sock, Refusals()).serve(Http2Server().settings)

    protocols = []
    server = ScriptedServer(serve, certs.server_context(alpn=["h2", "http/1.1"]))
    client = client_to(f"https://{server.host}:{cleanup.enter_context(server).port}")
    assert [client.post("/", b"x").http_version for _ in range(2)] == ["HTTP/1.1"] * 2
    assert protocols == ["h2", "http/1.1"]
