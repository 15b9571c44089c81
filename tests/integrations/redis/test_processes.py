"""Forks, native threads, patching, and Django's caches."""

import textwrap

import pytest

from tests.servers.namespace import namespace_programs
from tests.support import run_python

PRELUDE = """
import os, sys, threading, time
import gevent, redis
from greenpool.integrations.redis import ConnectionPool
from tests.integrations.redis.support import echo_at_once, outcome, start, stats
from tests.support import eventually, open_descriptors

client = redis.Redis(connection_pool=ConnectionPool.from_url(sys.argv[1], max_connections=4))

def on_threads(count, function):
    results = []
    threads = [threading.Thread(target=lambda: results.append(function())) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == count
"""
PATCH = "from gevent import monkey; monkey.patch_all()\n"


def run(script, url, before=""):
    return run_python(before + PRELUDE + textwrap.dedent(script), url)


def test_a_forked_child_leaves_its_parents_connections_alone(server, admin):
    script = """
        import subprocess
        echo_at_once(client, 5)
        blocked = start(client.blpop, "jobs")
        eventually(lambda: client.info("clients")["blocked_clients"])
        unread = client.connection_pool.get_connection("_")
        unread.send_command("INCR", "count")
        if (child := os.fork()) == 0:
            assert isinstance(outcome(unread.read_response), redis.ConnectionError)
            client.connection_pool.release(unread)
            echo_at_once(client, 50)
            client.client_id()
            client.close()
            os._exit(0)
        assert unread.read_response() == 1
        echo_at_once(client, 50)
        assert os.waitpid(child, 0)[1] == 0
        subprocess.run(["true"], check=True)
        client.rpush("jobs", "mine")
        assert blocked.get() == (b"jobs", b"mine")
        assert (client.get("count"), stats(client).created) == (b"1", 2)
    """
    run(script, server.url, PATCH)


@pytest.mark.parametrize("loop", ["libev-cext", "libuv"])
def test_native_threads_reuse_connections_and_leave_nothing_behind(server, admin, loop):
    script = """
        from greenpool.core import dispatcher

        def request():
            client.incr("count")
            client.client_id()

        for number in range(150):
            on_threads(1, request)
            if number == 20:
                descriptors = open_descriptors()
        assert stats(client).created == 2, client.connection_pool.describe()
        assert open_descriptors() <= descriptors + 10

        def work():
            for number in range(50):
                word = b"%d %d" % (threading.get_ident(), number)
                assert client.echo(word) == word

        dispatcher.MAX_OVERTAKING = 60  # or a stall of the machine would reopen connections
        on_threads(12, work)
        assert stats(client).created <= 5, stats(client)

        def work_in_greenlets():
            for count in (1, 1, 5, 2, 1) * 10:
                echo_at_once(client, count)

        on_threads(3, work_in_greenlets)

        heard = []
        subscriber = client.pubsub()
        subscriber.subscribe(first=heard.append)
        listener = subscriber.run_in_thread(sleep_time=0.01)
        subscriber.subscribe(second=heard.append)
        while not client.publish("second", "hello"):
            pass
        while not heard:
            time.sleep(0.01)
        listener.stop()
        listener.join()
    """
    run(script, server.url, f"import gevent; gevent.config.loop = {loop!r}\n")


def test_patching_later_and_high_descriptors_work_and_an_idle_pool_holds_nothing_up(
    server, admin, certs, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", certs.ca)
    script = """
        import resource
        from gevent import monkey
        monkey.patch_all()
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        held = [os.dup(0) for _ in range(1100)]
        job = start(client.blpop, "jobs")
        eventually(lambda: client.info("clients")["blocked_clients"])
        client.rpush("jobs", "mine")
        assert job.get() == (b"jobs", b"mine")
        assert gevent.wait(timeout=20)
    """
    run(script, server.tls_url)


BLACK_HOLE = """
    import os, subprocess, sys

    unshare, ip, nft, *inside = sys.argv[1:]
    if not inside:
        os.execv(unshare, [unshare, "-rn", sys.executable, *sys.argv, "inside"])

    import redis
    from greenpool.integrations.redis import ConnectionPool, maker
    from tests.integrations.redis.support import await_blocked, start, stats
    from tests.servers import Certificates, Redis
    from tests.support import eventually

    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    maker.READ_TIMEOUT = 1
    with Certificates() as certs, Redis(certs) as server:
        pools = [ConnectionPool.from_url(server.url, socket_timeout=None) for _ in range(2)]
        idle, busy = (redis.Redis(connection_pool=pool) for pool in pools)
        blocked = start(busy.blpop, "jobs")
        await_blocked(idle, 1)
        busy.ping()
        rules = "table inet hole { chain in { type filter hook input priority 0; policy drop; }; }"
        subprocess.run([nft, rules], check=True)
        for job in (start(busy.ping), blocked):
            assert isinstance(job.get(timeout=20), redis.RedisError)
        eventually(lambda: stats(idle).size == 0)
        subprocess.run([nft, "delete table inet hole"], check=True)
        assert busy.ping() and idle.ping()
"""


@pytest.mark.linux
def test_connections_whose_packets_vanish_are_found_dead_with_no_timeout_set(server):
    run_python(BLACK_HOLE, *namespace_programs())


DJANGO = """
    from django.conf import settings

    POOL = "greenpool.integrations.redis.ConnectionPool"
    settings.configure(CACHES={
        "default": {
            "BACKEND": "django.core.cache.backends.redis.RedisCache",
            "LOCATION": sys.argv[1],
            "OPTIONS": {"pool_class": POOL},
        },
        "other": {
            "BACKEND": "django_redis.cache.RedisCache",
            "LOCATION": sys.argv[1],
            "OPTIONS": {"CONNECTION_POOL_CLASS": POOL},
        },
    })
    from django.core.cache import caches, close_caches

    def request():
        for alias in caches:
            cache, key = caches[alias], f"{alias}{id(gevent.getcurrent())}"
            cache.set_many({key: [key], f"{key}n": 1}, 60)
            assert (cache.get(key), cache.incr(f"{key}n")) == ([key], 2)
            assert cache.delete(key) and cache.get(key, "gone") == "gone"
        with caches["other"].lock(key):
            close_caches()

    for _ in range(30):
        on_threads(AT_ONCE, request)
"""


@pytest.mark.parametrize("patched", [True, False], ids=["greenlets", "threads"])
def test_djangos_cache_and_django_redis_share_one_connection(server, admin, patched):
    run(DJANGO, server.url, f"{PATCH * patched}AT_ONCE = {10 if patched else 1}\n")
    # django-redis resets a pool when it first gets it.
    assert admin.info("stats")["total_connections_received"] <= 2


def test_djangos_caches_with_other_databases_or_users_share_no_pool(server, admin):
    script = """
        from django.core.cache.backends.redis import RedisCacheClient

        def connect(**options):
            cache = RedisCacheClient([sys.argv[1]], pool_class=ConnectionPool, **options)
            return cache.get_client()

        client.execute_command("ACL SETUSER reader reset on >secret +@all")
        choices = [{}, {"db": 1}, {"username": "reader", "password": "secret"}]
        seen = [connect(**options).client_info() for options in choices * 2]
        assert isinstance(outcome(connect(username="reader", password="no").ping), redis.RedisError)
        client.acl_deluser("reader")
        assert [(each["db"], each["user"]) for each in seen[:3]] == [
            (0, "default"), (1, "default"), (0, "reader")
        ]
        assert [each["id"] for each in seen[:3]] == [each["id"] for each in seen[3:]]
    """
    run(script, server.url)
