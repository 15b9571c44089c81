"""What commands return, and which of them share a connection."""

import gevent
import pytest
import redis

from greenpool.integrations.redis import commands
from tests import servers
from tests.integrations.redis.support import await_blocked, echo_at_once, outcome, start, stats
from tests.support import eventually

BINARY = b"\xff\x00\r\n"


def exercise(client):
    """Return the results of many kinds of command, with errors as their type and text."""
    client.flushall()
    script = client.register_script("return {KEYS[1], tonumber(ARGV[1]), {'é'}}")

    def in_pipeline(transaction):
        pipeline = client.pipeline(transaction).get("text").incr("text").hgetall("hash")
        script(["key"], [3], pipeline)
        replies = pipeline.dump("binary").mget([]).execute(raise_on_error=False)
        return [repr(reply) for reply in replies]

    steps = [
        lambda: client.mset({"text": "žluť", "binary": BINARY, "number": 1.5, b"bytes": 7}),
        lambda: client.set("view", memoryview(b"seen")),
        lambda: client.mget("text", "number", "bytes", "view", "absent"),
        lambda: client.get("binary"),
        lambda: client.mget("text", "binary", "text"),
        lambda: client.dump("binary"),
        lambda: client.hset("hash", mapping={"é": 1, "b": ""}),
        lambda: client.hgetall("hash"),
        lambda: (client.sadd("set", "a"), client.smembers("set")),
        lambda: (client.zadd("scores", {"a": 0.1}), client.zrange("scores", 0, 1, withscores=True)),
        lambda: (client.xadd("log", {"a": 1}, id="1-1"), client.xread({"log": 0})),
        lambda: client.xread({"log": 0}, block=10),
        lambda: (client.rpush("list", "é"), client.blpop("list")),
        lambda: client.incr("text"),
        lambda: client.set("nothing", None),
        lambda: client.execute_command(b"get", "text"),
        lambda: client.execute_command("NONSENSE"),
        lambda: client.evalsha("0" * 40, 0),
        lambda: script(["key"], [2]),
        lambda: in_pipeline(True),
        lambda: in_pipeline(False),
        lambda: client.pipeline().set("a", 1).execute_command("GET").execute(),
        lambda: client.pipeline(False).set("a", 1).blpop("list", 0.01).get("a").execute(),
        lambda: list(client.scan_iter("te*")),
        lambda: client.get("text"),
    ]
    results = [outcome(step) for step in steps]
    return [(type(r), str(r)[:30]) if isinstance(r, redis.RedisError) else repr(r) for r in results]


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize(
    "settings",
    [{}, {"decode_responses": True}, {"decode_responses": True, "encoding": "cp1250"}],
    ids=["bytes", "text", "cp1250"],
)
def test_results_and_errors_are_those_of_redis_pys_own_pool(server, connect, protocol, settings):
    with redis.Redis.from_url(server.url, protocol=protocol, **settings) as stock:
        expected = exercise(stock)
    ours = exercise(connect(protocol=protocol, **settings))
    # A value of the wrong type is a DataError either way, but hiredis words it differently.
    assert ours[:14] + ours[15:] == expected[:14] + expected[15:]
    assert ours[14][0] is expected[14][0] is redis.DataError


def test_many_greenlets_commands_go_on_one_connection_in_few_writes(client, admin):
    client.ping()
    before = admin.info("stats")["total_reads_processed"]
    echo_at_once(client, 500)
    assert admin.info("stats")["total_reads_processed"] - before < 10
    assert stats(client).created == 1


def test_transactions_on_a_shared_connection_stay_whole(client):
    def add_twice():
        return client.pipeline().incr("count").incr("count").execute()

    jobs = [start(add_twice if number % 2 else client.ping) for number in range(100)]
    assert sorted(job.get() for job in jobs[1::2]) == [[n, n + 1] for n in range(1, 100, 2)]
    assert stats(client).created == 1


def test_the_server_agrees_that_no_shareable_command_blocks(admin):
    flags = {name.upper(): entry["flags"] for name, entry in admin.command().items()}
    blocking = {name for name in flags if "blocking" in flags[name]}
    assert "BLPOP" in blocking
    assert not blocking & commands.SHAREABLE


@pytest.mark.parametrize(
    "batch",
    [
        [("blpop", "a", 0)],
        [(b"XREAD", b"block", 0, "STREAMS", "a", "$")],
        [("XREADGROUP GROUP g c BLOCK 0",)],
        [("SCRIPT", "debug", "yes")],
        [("CLIENT REPLY", "OFF")],
        [("MULTI",), ("GET", "a")],
        [("MULTI",), ("SELECT", 1), ("EXEC",)],
        [("MULTI",), ("EXEC",), ("MULTI",)],
        [("GET", "a"), ("SOME.MODULE", "a")],
    ],
)
def test_what_blocks_or_changes_a_connection_is_not_shared(batch):
    assert not commands.can_share(batch)


def test_blocked_callers_fill_their_pool_without_stopping_ordinary_commands(connect, admin):
    client = connect(max_connections=3)
    jobs = [start(client.blpop, "jobs") for _ in range(5)]
    await_blocked(admin, 3)
    echo_at_once(client, 20)
    assert stats(client).waiting == 2
    client.rpush("jobs", *range(5))
    assert sorted(job.get()[1] for job in jobs) == [b"%d" % number for number in range(5)]
    assert stats(client).created == 4


def test_a_caller_that_waits_in_vain_gets_redis_pys_error(connect, admin):
    client = connect(max_connections=1, timeout=0.02)
    job = start(client.blpop, "jobs")
    await_blocked(admin, 1)
    with pytest.raises(redis.ConnectionError, match="No connection available"):
        client.blpop("jobs")
    job.kill()
    await_blocked(admin, 0)


@pytest.mark.parametrize(
    "change",
    [
        ["SELECT 1", "PING"],
        ["CLIENT SETNAME mine"],
        ["WATCH key"],
        ["WATCH key", "EXEC"],
        ["MULTI", "PING"],
        ["WATCH key", "MULTI", "UNWATCH"],
        ["CLIENT NO-EVICT on"],
        ["SUBSCRIBE news"],
    ],
    ids=", ".join,
)
def test_no_state_of_a_private_connection_reaches_the_next_caller(connect, change):
    client = connect(max_connections=1, protocol=2)
    with client.client() as own:
        first = own.client_id()
        for line in change:
            outcome(own.execute_command, *line.split())
    assert client.client_id() != first


def test_a_private_connection_that_is_as_it_was_is_used_again(client):
    def add_one(pipeline):
        count = int(pipeline.get("count") or 0)
        pipeline.multi()
        pipeline.set("count", count + 1)

    first = client.client_id()
    client.transaction(add_one, "count")
    with client.pipeline() as abandoned:
        abandoned.watch("count")
    client.blpop("empty", 0.01)
    assert client.client_id() == first
    gevent.joinall([start(client.transaction, add_one, "count") for _ in range(10)])
    assert client.get("count") == b"11"


def test_a_dedicated_client_keeps_its_state_to_itself(client):
    client.set("where", "zero")
    with client.client() as own:
        own.select(1)
        own.set("where", "one")
        assert (own.get("where"), client.get("where")) == (b"one", b"zero")


@pytest.mark.parametrize("command", [("SELECT", 1), ("MULTI",), ("WATCH", "key")])
def test_a_command_that_could_only_mislead_is_refused(client, command):
    with pytest.raises(redis.RedisError, match=f"{command[0]} would not apply to later commands"):
        client.execute_command(*command)
    assert client.select(0)
    assert stats(client).borrowed == 0


def test_a_lone_auth_does_not_seem_to_take_rights_away(client):
    client.acl_setuser("reader", enabled=True, passwords=["+secret"], commands=["+get"])
    with pytest.raises(redis.RedisError, match="AUTH would not apply") as caught:
        client.auth("secret", "reader")
    assert "secret" not in str(caught.value)
    assert client.auth("any password", "default")
    for command in (
        ["HELLO", 3, "auth", "reader", "secret"],
        ["HELLO 3 SETNAME a AUTH", "reader", "secret"],
    ):
        with pytest.raises(redis.RedisError, match="AUTH would not apply"):
            client.execute_command(*command)
    assert client.execute_command("HELLO 3 SETNAME auth AUTH default any")


def test_a_dedicated_client_may_end_after_its_select(client):
    with pytest.raises(LookupError), client.client() as own:
        own.select(1)
        raise LookupError


def test_commands_that_are_sent_ahead_keep_their_order(client):
    connection = client.connection_pool.get_connection("_")
    for command in ("RPUSH list a", "LLEN list", "BLPOP list 1", "LLEN list"):
        connection.send_command(*command.split())
    assert connection.can_read()
    assert [connection.read_response() for _ in range(4)] == [1, 1, [b"list", b"a"], 0]
    client.connection_pool.release(connection)


def test_bytes_that_a_caller_has_packed_together_are_not_shared(client):
    connection = client.connection_pool.get_connection("_")
    packed = connection.pack_command("ECHO", "first")
    packed += connection.pack_command("ECHO", "second")
    other = start(client.echo, "other")
    connection.send_packed_command(packed)
    assert [connection.read_response() for _ in range(2)] == [b"first", b"second"]
    assert other.get() == b"other"
    client.connection_pool.release(connection)


@pytest.mark.parametrize("rights", ["+@all", "-function"])
def test_wait_covers_the_write_that_came_before_it(certs, connect, cleanup, rights):
    master = cleanup.enter_context(servers.Redis(certs))
    replica = cleanup.enter_context(servers.Redis(certs, f"replicaof {master.host} {master.port}"))
    client, held = connect(master.url), connect(replica.url)
    eventually(lambda: held.info("replication")["master_link_status"] == "up")
    assert client.pipeline(False).set("a", 0).wait(1, 0).execute() == [True, 1]
    client.execute_command("ACL SETUSER default", rights)
    held.client_pause(60_000, all=False)

    def write_and_wait(number):
        client.set("a", number)
        return client.wait(1, 10)

    assert [job.get() for job in [start(write_and_wait, n) for n in range(3)]] == [0, 0, 0]
    held.client_unpause()
    client.set("a", 1)
    assert client.wait(1, 0) == 1
    assert stats(client).closed == 0
    client.execute_command("ACL SETUSER default -function -publish")
    with pytest.raises(redis.ResponseError, match="send it in a pipeline"):
        client.wait(1, 0)


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_subscriber_hears_messages_and_resubscribes_after_a_cut(connect, admin, protocol):
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 1)
    client = connect(protocol=protocol, retry=retry, retry_on_error=[redis.ConnectionError])
    with client.pubsub() as subscriber:
        subscriber.subscribe("news")
        for cut in range(2):
            assert eventually(subscriber.get_message)["type"] == "subscribe"
            assert subscriber.get_message(timeout=0.01) is None
            gevent.spawn_later(0.01, client.publish, "news", cut)
            assert subscriber.get_message(timeout=10)["data"] == b"%d" % cut
            admin.client_kill_filter(_type="pubsub")
    eventually(lambda: stats(client).borrowed == 0)


def test_closing_a_subscriber_ends_the_greenlet_that_listens(client):
    subscriber = client.pubsub(ignore_subscribe_messages=True)
    subscriber.subscribe("news")
    heard = []
    job = start(lambda: heard.extend(subscriber.listen()))
    client.publish("news", "first")
    eventually(lambda: heard)
    subscriber.close()
    assert isinstance(job.get(timeout=10), redis.ConnectionError)
    eventually(lambda: stats(client).borrowed == 0)


def test_monitor_and_locks_work(client):
    with client.monitor() as monitor, client.lock("lock", timeout=10):
        assert not client.lock("lock").acquire(blocking=False)
        assert any(entry["command"].startswith("SET lock") for entry in monitor.listen())
    assert not client.exists("lock")
