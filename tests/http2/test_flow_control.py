"""Windows in both directions, against a scripted server."""

import random

from jh2.hyperframe.frame import DataFrame

from tests.http2.peer import CANCEL, INITIAL_WINDOW_SIZE, NO_ERROR
from tests.support import eventually


def test_uploads_survive_a_window_that_shrinks_below_zero(client, server, start):
    server.settings[INITIAL_WINDOW_SIZE] = 1000
    bodies = [random.Random(n).randbytes(40_000) for n in range(3)]
    jobs = [start(client.post, "/", data=body) for body in bodies]
    streams = server.take(3)
    peer = streams[0].peer
    eventually(lambda: all(len(s.body) == 1000 for s in streams))
    peer.change({INITIAL_WINDOW_SIZE: 100})
    for stream in streams:
        stream.allow(500)
    peer.sync()
    assert [(s.window, len(s.body)) for s in streams] == [(-400, 1000)] * 3
    peer.change({INITIAL_WINDOW_SIZE: 40_000})
    eventually(lambda: all(s.ended for s in streams))
    for stream in streams:
        stream.answer()
    assert [s.body for s in streams] == bodies
    assert all(job.get().ok for job in jobs)


def test_a_stalled_reader_is_sent_one_window_and_holds_nobody_up(client, server, start):
    job = start(client.get, "/large", stream=True)
    stalled = server.take()
    stalled.head()
    window = stalled.peer.client_settings[INITIAL_WINDOW_SIZE]
    for _ in range(window // 16384):
        stalled.data(bytes(16384))
    start(lambda: server.take().answer())
    assert client.get("/other").text == "/other"
    stalled.peer.sync()
    assert stalled.credit == 0
    reader = start(lambda: job.get().content)
    eventually(lambda: stalled.credit == window)
    stalled.data(b"end", end=True)
    assert reader.get() == bytes(window) + b"end"


def test_a_server_that_overruns_the_window_is_cut_off(client, server, start):
    start(client.get, "/", stream=True)
    stream = server.take()
    stream.head()
    frame = DataFrame(stream.id, bytes(16384)).serialize()
    start(stream.peer.send, frame * (stream.peer.client_settings[INITIAL_WINDOW_SIZE] // 16000))
    eventually(lambda: stream.peer.closed)


def test_a_kill_while_the_socket_is_full_leaves_frames_whole(client, server, start):
    server.settings[INITIAL_WINDOW_SIZE] = 2**30
    client.pool.pool_for(server.url).warm()
    peer = server.peers[0]
    peer.sync()
    peer.reading.clear()
    taken = []

    def endless():
        while True:
            taken.append(None)
            yield b"v" * 100_003

    body = random.Random(1).randbytes(1_000_000)
    victim = start(client.post, "/victim", data=endless())
    other = start(client.post, "/other", data=body)
    with client.pool.borrow(server.url) as token:
        eventually(lambda: token.connection._session._pump.backlog)
    assert len(taken) < 500
    victim.kill()
    peer.reading.set()
    first, second = server.take(2)
    eventually(lambda: first.reset_code == CANCEL and second.ended)
    assert (set(first.body), second.body) == ({ord("v")}, body)
    second.answer()
    assert other.get().text == "/other"


def test_an_early_refusal_stops_the_upload(client, server, start):
    job = start(client.post, "/", data=bytes(1_000_000))
    stream = server.take()
    stream.head(status=413, end=True)
    assert job.get().status_code == 413
    eventually(lambda: stream.reset_code is not None)


def test_a_whole_reply_stands_when_the_server_then_stops_the_upload(client, server, start):
    job = start(client.post, "/enough", data=bytes(1_000_000))
    stream = server.take()
    stream.answer()
    stream.reset(NO_ERROR)
    assert job.get().text == "/enough"


def test_a_server_that_answers_while_it_reads_is_given_room(client, server, start):
    job = start(client.post, "/", data=bytes(100_000))
    stream = server.take()
    stream.head()
    window = stream.peer.client_settings[INITIAL_WINDOW_SIZE]
    for _ in range(window // 16384):
        stream.data(bytes(16384))
    eventually(lambda: stream.credit)
    stream.allow(100_000)
    eventually(lambda: stream.ended)
    stream.data(b"", end=True)
    assert len(job.get().content) == window
