"""Kills, timeouts, sick servers and very large values."""

import array
import gc
import random
import socket
import time
import tracemalloc

import gevent
import pytest
import redis
from gevent.event import Event
from gevent.exceptions import ConcurrentObjectUseError

from greenpool.integrations.redis import shared
from greenpool.wire.channel import Channel
from tests import servers
from tests.integrations.redis.support import (
    await_blocked,
    calls,
    echo_at_once,
    outcome,
    start,
    stats,
)
from tests.support import ScriptedServer, eventually, open_descriptors

#: With these, redis-py sends nothing to log in.
NO_LOGIN = {"protocol": 2, "lib_name": None, "lib_version": None}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def scripted(connect, cleanup):
    """Make a client of a server that runs ``handler`` for each connection."""

    def scripted(handler, **keywords):
        server = cleanup.enter_context(ScriptedServer(handler))
        return connect(f"redis://{server.host}:{server.port}", **NO_LOGIN, **keywords)

    return scripted


def test_a_burst_on_a_slow_server_opens_one_connection(connect, proxy, monkeypatch):
    monkeypatch.setattr("greenpool.core.connect_policy.PATIENCE", 10)
    proxy.delay(0.02)
    client = connect(proxy.url, max_connections=4)
    for count in (50, 200, 200):
        echo_at_once(client, count)
    assert proxy.accepted == 1


@pytest.mark.parametrize("how", ["kill", "gevent.Timeout", "socket_timeout"])
def test_an_interrupted_callers_reply_is_dropped_and_the_connection_lives_on(scripted, how):
    asked = Event()

    def answer_both_at_once(sock):
        received = sock.recv(1024)
        asked.set()
        while b"second" not in received:
            received += sock.recv(1024)
        sock.sendall(b"+first\r\n+second\r\n")
        sock.recv(1)

    client = scripted(answer_both_at_once, socket_timeout=0.3 if how == "socket_timeout" else 10)
    if how == "socket_timeout":
        with pytest.raises(redis.TimeoutError):
            client.get("first")
    else:
        job = gevent.spawn(pytest.raises, BaseException, client.get, "first")
        asked.wait()
        job.kill(gevent.GreenletExit if how == "kill" else gevent.Timeout())
    assert client.get("second") == b"second"
    assert stats(client).created == 1


def test_a_command_whose_caller_left_before_it_was_sent_is_not_sent(client, admin):
    echo_at_once(client, 2)
    echo_at_once(client, 2)  # after a caller on its own, the next command would go at once
    connection = client.connection_pool.get_connection("_")
    connection.send_command("INCR", "count")
    client.connection_pool.release(connection)
    gevent.sleep(0)
    assert client.get("count") is None


def test_random_kills_and_timeouts_cross_no_reply_and_lose_no_slot(connect, admin):
    client = connect(max_connections=5)
    rng = random.Random(7)
    finished = []

    def call(number):
        word = b"%d" % number
        with gevent.Timeout(rng.uniform(0.001, 0.01), False):
            if number % 10 == 0:
                replies = client.pipeline(False).echo(word).client_id().echo(word).execute()[::2]
            elif number % 3 == 0:
                replies = client.pipeline().echo(word).echo(word).execute()
            else:
                replies = [client.echo(word), client.echo(word)]
            assert replies == [word, word]
            finished.append(number)

    for first in range(0, 3000, 30):
        jobs = [gevent.spawn(call, number) for number in range(first, first + 30)]
        for victim in rng.choices(jobs, k=10):
            gevent.sleep(0)
            victim.kill(block=False)
        gevent.joinall(jobs, raise_error=True)
    assert 0 < len(finished) < 3000
    echo_at_once(client, 10)
    blocked = [start(client.blpop, "none") for _ in range(6)]
    await_blocked(admin, 5)
    gevent.killall(blocked)
    assert stats(client).borrowed == 0


def test_callers_that_never_pause_are_served_evenly(client):
    counts = [0] * 50

    def call_often(number):
        while sum(counts) < 2000:
            client.ping()
            counts[number] += 1

    client.ping()
    gevent.joinall([gevent.spawn(call_often, number) for number in range(50)], raise_error=True)
    assert max(counts) - min(counts) <= 2


def test_when_a_connection_dies_each_caller_gets_an_error_and_nothing_is_resent(
    connect, proxy, admin
):
    client = connect(proxy.url)
    client.ping()
    proxy.delay(0.2)
    jobs = [start(client.incr, "count") for _ in range(100)]
    eventually(lambda: calls(admin, "incrby") == 100)
    proxy.reset()
    errors = [job.get(timeout=10) for job in jobs]
    assert {type(error) for error in errors} == {redis.ConnectionError}
    assert len(set(map(id, errors))) == 100
    proxy.heal()
    assert client.get("count") == b"100"


@pytest.mark.parametrize("socket_timeout", [0.1, None])
def test_a_silent_connection_is_replaced(connect, proxy, monkeypatch, socket_timeout):
    monkeypatch.setattr(shared, "LATE", 0.2)
    client = connect(proxy.url, socket_timeout=socket_timeout)
    client.ping()
    proxy.silence()
    proxy.heal()

    def ping_impatiently():
        with gevent.Timeout(0.15, False):
            return outcome(client.ping)

    assert ping_impatiently() is not True
    eventually(lambda: ping_impatiently() is True)
    eventually(lambda: proxy.open == stats(client).size)


def test_silence_ends_a_wait_at_socket_timeout(connect, proxy):
    client = connect(proxy.url, socket_timeout=0.2)
    client.ping()
    proxy.silence()
    with pytest.raises(redis.TimeoutError, match="Timeout reading"):
        client.ping()
    with pytest.raises(redis.TimeoutError):
        client.client_id()  # a new connection, whose login gets no answer


def test_a_stalled_event_loop_times_nobody_out(connect, proxy):
    client = connect(proxy.url, socket_timeout=0.3)
    client.ping()
    job = start(client.echo, "late")
    gevent.spawn(time.sleep, 0.4)
    assert job.get() == b"late"


def test_a_restart_costs_no_later_caller_anything(connect, certs):
    with servers.Redis(certs) as server:
        client = connect(server.url)
        gc.collect()
        before = open_descriptors()
        for _ in range(2):
            echo_at_once(client, 5)
            assert client.client_id()
            server.restart()
        eventually(lambda: open_descriptors() <= before)


def test_an_outage_is_met_with_few_attempts_and_redis_pys_error(connect, proxy):
    client = connect(proxy.url)
    proxy.refuse()
    with pytest.raises(redis.ConnectionError, match="refused"):
        client.connection_pool.warm()

    def call_until_served():
        while isinstance(result := outcome(client.ping), redis.ConnectionError):
            gevent.sleep(0.02)
        return result

    jobs = [gevent.spawn(call_until_served) for _ in range(100)]
    gevent.sleep(0.5)
    proxy.heal()
    assert {job.get(timeout=10) for job in jobs} == {True}
    assert 0 < stats(client).connect_failures < 20
    proxy.refuse()
    echo_at_once(client, 100)  # the connection that it has goes on working


def test_a_dropped_subscriber_or_connection_gives_its_slot_back(connect):
    client = connect(max_connections=1)
    subscriber = client.pubsub()
    subscriber.subscribe("news")
    subscriber.cycle = subscriber
    client.connection_pool.get_connection("_").send_command("PING")
    del subscriber
    gc.collect()
    assert client.client_id()
    assert client.echo("mine") == b"mine"
    eventually(lambda: stats(client).borrowed == 0)


def test_a_long_wait_outlives_the_lifetime_and_the_closing_of_its_pool(connect, admin):
    client = connect(max_lifetime=0.1)
    job = start(client.blpop, "jobs")
    await_blocked(admin, 1)
    while stats(client).closed < 2:
        echo_at_once(client, 5)
        gevent.sleep(0.005)
    client.connection_pool.resize(1)
    client.close()
    admin.rpush("jobs", "last")
    assert job.get() == (b"jobs", b"last")
    eventually(lambda: stats(client).size == 0)


def test_thousands_of_callers_at_once_are_all_served(client):
    echo_at_once(client, 3000)


def test_others_do_not_queue_behind_a_very_large_reply(scripted):
    finish = Event()

    def serve(sock):
        while command := sock.recv(1024):
            if b"large" in command:
                sock.sendall(b"$3000000\r\n" + b"x" * 2_999_999)
                finish.wait()
                sock.sendall(b"x\r\n")
            else:
                sock.sendall(b"+small\r\n")

    client = scripted(serve)
    job = start(client.get, "large")
    lender = client.connection_pool._lender
    eventually(lambda: lender._latest and not lender._latest.connection.max_borrowers)
    assert client.get("other") == b"small"
    finish.set()
    assert len(job.get()) == 3_000_000


def test_a_server_that_stops_reading_gets_a_bounded_backlog(scripted):
    client = scripted(lambda sock: Event().wait(), max_connections=2, borrow_timeout=0.05)
    jobs, value = [], b"x" * 8_000_000
    while not any(job.ready() for job in jobs):
        assert len(jobs) < 20
        jobs.append(start(client.set, "key", value))
        gevent.sleep(0.02)
    assert "No connection available" in str(next(job.value for job in jobs if job.ready()))
    gevent.killall(jobs)
    eventually(lambda: stats(client).size == 0)


def test_a_value_larger_than_every_buffer_arrives_whole(client):
    value = random.Random(1).randbytes(1000) * 20_000
    job = start(client.set, "large", value)
    echo_at_once(client, 5)
    assert job.get() is True
    assert client.get("large") == value


def test_a_slow_reply_is_not_cut_while_it_is_coming(scripted):
    def drip(sock):
        sock.recv(1024)
        for byte in b"$20\r\n" + b"x" * 20 + b"\r\n":
            sock.sendall(bytes([byte]))
            gevent.sleep(0.02)

    assert scripted(drip, socket_timeout=0.3).get("key") == b"x" * 20


@pytest.mark.parametrize("extra", [b"+stray\r\n", b"$5\r\nst"])
def test_a_reply_that_nobody_asked_for_ends_the_connection(scripted, extra):
    def serve(sock):
        while sock.recv(1024):
            sock.sendall(b"+mine\r\n" + extra)

    client = scripted(serve)
    assert [client.get("key") for _ in range(2)] == [b"mine", b"mine"]


def test_rubbish_is_an_error_and_a_push_is_not_a_reply(scripted):
    def serve(sock):
        for reply in (b">2\r\n+invalidate\r\n_\r\n+mine\r\n", b"HTTP/1.1 400 Bad Request\r\n"):
            sock.recv(1024)
            sock.sendall(reply)
        sock.recv(1)

    client = scripted(serve)
    assert client.get("key") == b"mine"
    with pytest.raises(redis.ConnectionError, match="Protocol error"):
        client.get("key")


@pytest.mark.parametrize("hook", ["raises", "hangs"])
def test_a_login_hook_that_fails_gives_a_clear_error_and_the_pool_goes_on(connect, hook):
    broken = True

    def log_in(connection):
        if broken and hook == "raises":
            raise LookupError("no such secret")
        while broken:
            gevent.sleep(0.01)
        connection.on_connect()

    client = connect(redis_connect_func=log_in, connect_timeout=0.2)
    kind, text = {
        "raises": (redis.ConnectionError, "no such secret"),
        "hangs": (redis.TimeoutError, "Timeout connecting"),
    }[hook]
    with pytest.raises(kind, match=text):
        client.ping()
    broken = False
    eventually(lambda: outcome(client.ping) is True)


def test_a_flood_of_pushes_holds_up_neither_the_loop_nor_the_timeout(scripted, monkeypatch):
    def flood(sock):
        sock.recv(1024)
        while True:
            sock.sendall(b">1\r\n-E\r\n" * 50_000)
            gevent.sleep(0.001)

    def parse_error(text):
        parsed[-1] += 1

    def count_turns():
        while True:
            parsed.append(0)
            gevent.sleep(0.001)

    parsed = [0]
    monkeypatch.setattr(shared, "TURN", 0.001)
    monkeypatch.setattr(redis.connection.DefaultParser, "parse_error", staticmethod(parse_error))
    ticker = gevent.spawn(count_turns)
    with pytest.raises(redis.TimeoutError):
        scripted(flood, socket_timeout=0.2).get("key")
    ticker.kill()
    assert 0 < max(parsed) < 25_000


def test_two_greenlets_on_one_dedicated_client_never_get_each_others_replies(client):
    client.ping()
    with client.client() as own:
        jobs = [start(own.echo, word) for word in ("first", "second")]
        first, second = (job.get(timeout=10) for job in jobs)
    assert isinstance(first, redis.ConnectionError)
    assert isinstance(second, ConcurrentObjectUseError)
    assert stats(client).borrowed == 0


def test_traffic_follows_a_name_to_its_next_address(connect, proxy, server, monkeypatch):
    addresses = [(socket.AF_INET, (proxy.host, proxy.port))]
    monkeypatch.setattr("greenpool.wire.tcp.resolve", lambda host, port: addresses)
    client = connect(proxy.url, max_lifetime=0.1)
    client.ping()
    addresses.append((socket.AF_INET, server.address))
    proxy.refuse()
    while proxy.open:
        echo_at_once(client, 5)
    echo_at_once(client, 5)
    assert stats(client).connect_failures == 0


def test_a_transaction_that_the_server_leaves_open_swallows_nobodys_commands(connect, certs):
    with servers.Redis(certs, 'rename-command EXEC ""') as server:
        client = connect(server.url)
        client.ping()
        jobs = [start(client.pipeline().set("a", 1).execute), start(client.get, "a")]
        assert [type(job.get()) for job in jobs] == [redis.ResponseError, redis.ConnectionError]
        assert client.get("a") is None


def test_a_transaction_that_fails_in_the_usual_way_keeps_its_connection(client):
    with pytest.raises(redis.ResponseError, match="wrong number"):
        client.pipeline().execute_command("GET").execute()
    assert client.ping()
    assert stats(client).created == 1


@pytest.mark.parametrize("size", [2, 100_000])
def test_a_view_of_wide_items_is_one_value_and_shifts_no_reply(client, size):
    numbers = array.array("q", range(size))
    job = start(client.set, "numbers", memoryview(numbers))
    echo_at_once(client, 5)
    assert job.get() is True
    assert client.get("numbers") == numbers.tobytes()


@pytest.mark.parametrize("way", ["alone", "in a pipeline", "privately"])
def test_a_large_value_is_sent_without_being_copied(client, admin, way):
    value = random.Random(2).randbytes(1000) * 8000
    pipeline = client.pipeline().set("large", value)
    if way == "privately":
        pipeline.client_id()
    tracemalloc.start()
    try:
        client.set("large", value) if way == "alone" else pipeline.execute()
        assert tracemalloc.get_traced_memory()[1] < len(value) / 2
    finally:
        tracemalloc.stop()
    assert client.get("large") == value


@pytest.mark.parametrize("step", ["recv_nowait", "send_nowait"])
@pytest.mark.parametrize("callers", [1, 2])
def test_an_exception_from_a_signal_handler_neither_shifts_nor_repeats_anything(
    client, admin, monkeypatch, step, callers
):
    original = getattr(Channel, step)

    def interrupted(*args):
        monkeypatch.setattr(Channel, step, original)
        original(*args)
        raise RuntimeError("time limit")

    for _ in range(2):
        echo_at_once(client, callers)
    monkeypatch.setattr(gevent.get_hub(), "handle_error", lambda *args: None)
    monkeypatch.setattr(Channel, step, interrupted)
    for job in [start(client.incr, "count") for _ in range(callers)]:
        assert isinstance(job.get(timeout=3), (redis.ConnectionError, RuntimeError))
    echo_at_once(client, 3)
    assert calls(admin, "incrby") == callers


def test_a_command_that_the_socket_takes_in_part_is_finished_later(client, monkeypatch):
    send = Channel.send_nowait
    client.ping()
    monkeypatch.setattr(Channel, "send_nowait", lambda self, data: send(self, data[:5]))
    echo_at_once(client, 3)


def test_a_listener_that_retries_after_it_was_closed_leaves_other_callers_alone(connect):
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 1)
    client = connect(retry=retry, retry_on_error=[redis.ConnectionError])
    subscriber = client.pubsub(ignore_subscribe_messages=True)
    subscriber.subscribe("news")
    heard = []
    job = start(lambda: heard.extend(subscriber.listen()))
    client.publish("news", "first")
    eventually(lambda: heard)
    subscriber.close()
    other = client.connection_pool.get_connection("_")
    other.send_command("ECHO", "mine")
    job.join(timeout=10)
    assert other.read_response() == b"mine"
    client.connection_pool.release(other)
