"""Stream limits, cancellation and the ends of connections, against a scripted server."""

import gc
import socket
import time
from contextlib import suppress

import gevent
import pytest
from jh2.hyperframe.frame import GoAwayFrame

from greenpool import ConnectTimeout, URIPool
from greenpool.http import RequestTimeout, TransferError
from greenpool.makers import Http2Maker
from greenpool.testing import FaultProxy
from tests.http2.peer import CANCEL, INTERNAL_ERROR, MAX_CONCURRENT_STREAMS, REFUSED_STREAM
from tests.support import ScriptedServer, eventually


def texts(jobs):
    return [job.get().text for job in jobs]


def test_goaway_lets_accepted_streams_finish_and_resends_the_others(client, server, start):
    jobs = [start(client.post, f"/{n}", data=b"body") for n in range(4)]
    streams = server.take(4)
    streams[0].peer.go_away(streams[1].id)
    resent = server.take(2)
    assert {s.path for s in resent} == {s.path for s in streams[2:]}
    eventually(lambda: all(s.body == b"body" for s in resent))
    for stream in streams[:2] + resent:
        stream.answer()
    assert texts(jobs) == ["/0", "/1", "/2", "/3"]
    eventually(lambda: [peer.closed for peer in server.peers[:2]] == [True, False])


def test_a_refused_stream_is_resent(client, server, start):
    job = start(client.post, "/order", data=b"once")
    server.take().reset(REFUSED_STREAM)
    server.take().answer()
    assert job.get().text == "/order"


def test_a_refused_body_that_cannot_be_replayed_is_an_error(client, server, start):
    job = start(client.post, "/order", data=iter([b"once"]))
    stream = server.take()
    eventually(lambda: stream.ended)
    stream.reset(REFUSED_STREAM)
    assert isinstance(job.get(), TransferError)
    assert server.requests.empty()


def test_a_server_that_refuses_everything_is_given_up_on(client, server, start):
    start(lambda: [stream.reset(REFUSED_STREAM) for stream in server.requests])
    with pytest.raises(TransferError, match="REFUSED_STREAM"):
        client.get("/")


def test_a_server_that_shuts_every_connection_down_is_given_up_on(client, server, start):
    notice, last_word = GoAwayFrame(0, 2**31 - 1), GoAwayFrame(0, 0)
    start(lambda: [stream.peer.send(notice, last_word) for stream in server.requests])
    with pytest.raises(TransferError, match="closing"):
        client.get("/", timeout=10)
    assert server.accepted < 30


@pytest.mark.parametrize(("last_stream_id", "body"), [(1, None), (0, iter([b"once"]))])
def test_the_servers_reason_for_going_away_is_given(client, server, start, last_stream_id, body):
    job = start(client.post, "/", data=body)
    stream = server.take()
    eventually(lambda: stream.ended)
    stream.peer.go_away(last_stream_id, INTERNAL_ERROR)
    stream.peer.hang_up()
    assert "INTERNAL_ERROR" in str(job.get())


def test_a_server_that_allows_no_streams_at_first_is_waited_for(client_to, server, start):
    server.settings = {MAX_CONCURRENT_STREAMS: 0}
    job = start(client_to(server.url, max_size=1).get, "/at-last")
    peer = eventually(lambda: server.peers)[0]
    peer.sync()
    peer.change({MAX_CONCURRENT_STREAMS: 1})
    server.take().answer()
    assert (job.get().text, server.accepted) == ("/at-last", 1)


def test_a_limit_of_no_streams_sends_new_ones_elsewhere(client, server, start):
    jobs = [start(client.get, "/before")]
    first = server.take()
    first.peer.change({MAX_CONCURRENT_STREAMS: 0})
    jobs.append(start(client.get, "/after"))
    second = server.take()
    assert second.peer is not first.peer
    first.answer()
    second.answer()
    assert texts(jobs) == ["/before", "/after"]


def test_a_reply_that_came_while_the_hub_was_held_up_beats_the_timeout(server, start):
    with URIPool(server.url, Http2Maker()) as pool, pool.connection() as loan:
        loan.request("GET", "/")
        stream = server.take()
        loan.timeout = 0.05
        job = start(loan.getresponse)
        start(lambda: (stream.head(status=204, end=True), time.sleep(0.1)))
        assert job.get().status == 204


@pytest.mark.linux
def test_the_kernel_is_as_patient_as_the_most_patient_stream(server):
    pool = URIPool(server.url, Http2Maker(read_timeout=20))
    with pool, pool.borrow() as token, pool.connection() as hasty:
        token.raw.timeout, hasty.timeout = 300, 5
        token.raw.request("GET", "/")
        hasty.request("GET", "/")
        sock = token.connection._session.channel.sock
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 300_000


def test_a_connection_that_is_dropped_unclosed_says_goodbye(server):
    Http2Maker().make_connection(server.url)
    gc.collect()
    eventually(lambda: server.peers[0].said_goodbye)


def test_a_reset_fails_one_stream_and_is_not_resent(client, server, start):
    jobs = [start(client.get, "/reset"), start(client.get, "/fine")]
    first, second = server.take(2)
    first.reset(INTERNAL_ERROR)
    second.answer()
    assert "INTERNAL_ERROR" in str(jobs[0].get())
    assert jobs[1].get().text == "/fine"
    assert server.requests.empty()


def test_the_stream_limit_is_kept_and_used_as_it_changes(client_to, server, start):
    server.settings = {MAX_CONCURRENT_STREAMS: 2}
    client = client_to(server.url, max_size=1)
    jobs = [start(client.get, f"/{n}") for n in range(13)]
    first, second = server.take(2)
    peer = first.peer
    peer.change({MAX_CONCURRENT_STREAMS: 1})
    first.answer()
    jobs[0].get()
    peer.sync()
    assert len(peer.streams) == 2
    second.answer()
    third = server.take()
    peer.sync()
    assert len(peer.streams) == 3
    peer.change({MAX_CONCURRENT_STREAMS: 10})
    more = server.take(9)
    peer.sync()
    assert len(peer.streams) == 12
    for stream in [third, *more]:
        stream.answer()
    server.take().answer()
    assert texts(jobs) == [f"/{n}" for n in range(13)]


def test_a_loan_from_before_the_limit_fell_waits_its_turn(server, start):
    with (
        URIPool(server.url, Http2Maker()) as pool,
        pool.connection() as first,
        pool.connection() as second,
    ):
        server.peers[0].change({MAX_CONCURRENT_STREAMS: 1})
        first.request("GET", "/first")
        waiting = start(second.request, "GET", "/second")
        stream = server.take()
        stream.peer.sync()
        assert not waiting.ready()
        stream.answer()
        server.take().answer()
        waiting.get()
        assert (first.getresponse().data, second.getresponse().data) == (b"/first", b"/second")


def test_only_abandoned_streams_are_reset(client, server, start):
    jobs = [start(client.get, f"/{n}") for n in range(6)]
    streams = server.take(6)
    jobs[0].kill()
    jobs[1].kill(ValueError)
    jobs[2].kill(TimeoutError)
    eventually(lambda: [s.reset_code for s in streams] == [CANCEL] * 3 + [None] * 3)
    for stream in streams:  # replies to the first three cross their resets
        stream.head(status=103)
        stream.answer()
    assert texts(jobs[3:]) == ["/3", "/4", "/5"]
    assert (server.accepted, client.pool.stats().closed) == (1, 0)


def test_a_timeout_resets_its_stream_and_keeps_the_connection(client, server, start):
    client.pool.pool_for(server.url).warm()
    with pytest.raises(RequestTimeout):
        client.get("/slow", timeout=0.3)
    stream = server.take()
    eventually(lambda: stream.reset_code == CANCEL)
    assert not stream.peer.closed


def test_a_dropped_response_resets_its_stream(client, server, start):
    start(lambda: server.take().head())
    assert client.get("/", stream=True).status_code == 200
    gc.collect()
    eventually(lambda: server.peers[0].streams[1].reset_code == CANCEL)
    eventually(lambda: client.pool.stats().borrowed == 0)


def test_every_caller_hears_at_once_when_the_connection_dies(client, server, start):
    jobs = [start(client.post, f"/{n}", timeout=100) for n in range(100)]
    streams = server.take(100)
    streams[0].answer()
    streams[1].head()
    streams[1].data(b"half")
    streams[0].peer.hang_up()
    assert len(gevent.joinall(jobs, timeout=20)) == 100
    assert jobs[0].get().text == "/0"
    assert {type(job.get()) for job in jobs[1:]} == {TransferError}
    assert server.requests.empty()


def test_a_get_that_an_old_connection_dropped_is_resent(client, server, start):
    client.pool.pool_for(server.url).warm()
    job = start(client.get, "/again")
    server.take().peer.hang_up()
    server.take().answer()
    assert job.get().text == "/again"


@pytest.mark.parametrize("end", ["retire_all", "close"])
def test_a_retired_connection_finishes_its_streams_then_says_goodbye(client, server, start, end):
    job = start(client.get, "/long")
    stream = server.take()
    getattr(client.pool, end)()
    stream.peer.sync()
    stream.answer()
    assert job.get().text == "/long"
    eventually(lambda: stream.peer.closed)
    assert stream.peer.said_goodbye


@pytest.mark.parametrize("ending", [lambda peer: peer.hang_up(), lambda peer: peer.go_away(0)])
def test_an_idle_connection_that_the_server_ends_is_closed(server, ending):
    with URIPool(server.url, Http2Maker()) as pool:
        pool.warm()
        server.peers[0].sync()
        ending(server.peers[0])
        eventually(lambda: pool.stats().closed == 1)


def test_a_connection_that_runs_out_of_stream_ids_makes_way(client, server, start):
    with client.pool.borrow(server.url) as token:
        token.connection._session._machine.highest_outbound_stream_id = 2**31 - 5
    start(lambda: [stream.answer() for stream in server.requests])
    assert [client.get(f"/{n}").text for n in range(4)] == ["/0", "/1", "/2", "/3"]
    assert [list(peer.streams) for peer in server.peers] == [[2**31 - 3, 2**31 - 1], [1, 3]]


def test_the_pools_ping_is_a_ping_frame(server):
    with URIPool(server.url, Http2Maker(), ping_interval=0.02) as pool:
        pool.warm()
        eventually(lambda: server.peers[0].pings >= 3)
        assert pool.stats().closed == 0


def test_a_silent_connection_is_left_for_a_new_one(client_to, nginx, monkeypatch, start):
    monkeypatch.setattr("greenpool.wire.http2.probe.SILENCE", 0.1)
    with FaultProxy(nginx.host, nginx.h2c_port) as proxy:
        client = client_to(f"http://{proxy.host}:{proxy.port}")
        first = client.get("/connection").text
        proxy.silence()
        stuck = start(client.get, "/")
        with pytest.raises(RequestTimeout):
            client.get("/", timeout=0.1)
        proxy.heal()

        def answered():
            with suppress(RequestTimeout):
                return client.get("/connection", timeout=0.3).text

        assert eventually(answered) != first
        stuck.kill()
        eventually(lambda: client.pool.stats().closed >= 1)


def test_a_slow_connection_keeps_its_streams_and_is_used_again(client, server, monkeypatch, start):
    job = start(client.get, "/slow")
    slow = server.take()
    with client.pool.borrow(server.url) as token:
        connection = token.connection
    slow.peer.sync()
    slow.peer.reading.clear()
    monkeypatch.setattr("greenpool.wire.http2.probe.SILENCE", 0.01)
    gevent.sleep(0.02)
    start(client.get, "/next")
    eventually(lambda: connection.max_borrowers == 0)
    slow.peer.reading.set()
    eventually(lambda: connection.max_borrowers == 100)
    server.take()
    start(client.get, "/later")
    assert server.take().peer is slow.peer
    slow.answer()
    assert job.get().text == "/slow"


def test_a_server_that_sends_no_settings_times_the_connect_out():
    with ScriptedServer(lambda sock: sock.makefile("rb").read()) as server:
        uri = f"http://{server.host}:{server.port}"
        with URIPool(uri, Http2Maker(), connect_timeout=0.1, connect_grace=0.1) as pool:
            with pytest.raises(ConnectTimeout):
                pool.borrow()
            eventually(lambda: server.accepted and not server.open)
