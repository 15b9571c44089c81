"""redis-py on greenpool's pool, beside its own pool and valkey-py, both with hiredis.

Each comparison is followed by the CPU time that the server spent on it.
"""

import random
import statistics
from contextlib import ExitStack
from functools import partial

import gevent
import redis
import valkey
from django.conf import settings
from django.core.cache import caches, close_caches

from benchmarks.harness import Row, compare, concurrently, scaled
from greenpool.integrations.redis import ConnectionPool
from tests.servers import Certificates, Redis

OURS = "greenpool"
STOCK = f"redis-py {redis.__version__}"
POOL = "greenpool.integrations.redis.ConnectionPool"
KEYS = [f"user:{number}:profile" for number in range(1000)]
VALUES = [random.Random(key).randbytes(20 + number % 400) for number, key in enumerate(KEYS)]
LIST = [f"élément {number}" for number in range(1000)]
SIZES = {"100 kB": 100_000, "10 MB": 10_000_000}
BLOBS = {name: random.Random(size).randbytes(size) for name, size in SIZES.items()}


def check(reply, expected):
    if reply != expected:
        raise AssertionError("a wrong reply")


def get(client, number):
    check(client.get(KEYS[number % 1000]), VALUES[number % 1000])


def get_after_a_pause(client, number):
    gevent.sleep(0.001 + number * 7919 % 2001 / 100_000)
    get(client, number)


def set_(client, number):
    check(client.set(KEYS[number % 1000], VALUES[number % 1000], ex=3600), True)


def pipeline_of_ten(client, number):
    first = number % 990
    pipeline = client.pipeline()
    for key in KEYS[first : first + 10]:
        pipeline.get(key)
    check(pipeline.execute(), VALUES[first : first + 10])


def push_and_pop(client, number):
    client.rpush(f"queue{number}", number)
    check(int(client.blpop(f"queue{number}", 1)[1]), number)


def read_list(client, number):
    check(client.lrange("list", 0, -1), LIST)


def read_list_in_pipeline(client, number):
    check(client.pipeline().lrange("list", 0, -1).llen("list").execute(), [LIST, len(LIST)])


def set_and_get(name, client, number):
    client.set(name, BLOBS[name])
    check(client.get(name), BLOBS[name])


def serve_request(alias, number):
    """Each request has a greenlet of its own, and so its own cache object."""

    def view():
        check(caches[alias].get(KEYS[number % 1000]), VALUES[number % 1000])
        close_caches()

    gevent.spawn(view).get()


def race(admin, work, operation, clients, greenlets, total, target):
    """Yield the clients' row, and then the server's."""
    server_costs = {name: [] for name in clients}

    def server_cpu():
        figures = admin.info("cpu")
        return figures["used_cpu_sys"] + figures["used_cpu_user"]

    def batch(name):
        before = server_cpu()
        count = concurrently(greenlets, scaled(total), partial(operation, clients[name]))
        server_costs[name].append((server_cpu() - before) * 1e6 / count)
        return count

    peers = {name: partial(batch, name) for name in clients if name != OURS}
    row = compare(
        work,
        partial(batch, OURS),
        peers,
        target=target,
        against=STOCK,
        rounds=5,
        headline=target > 1,
    )
    if row is not None:
        yield row
        costs = {name: statistics.median(taken[1:]) for name, taken in server_costs.items()}
        yield Row(f"{work}: the server's CPU", costs.pop(OURS), "µs", costs, row.peer)


def make_clients(stack, url, **keywords):
    clients = {
        OURS: redis.Redis.from_pool(ConnectionPool.from_url(url, **keywords)),
        STOCK: redis.Redis.from_url(url, **keywords),
        f"valkey-py {valkey.__version__}": valkey.Valkey.from_url(url, **keywords),
    }
    return {name: stack.enter_context(client) for name, client in clients.items()}


def configure_django(url):
    own = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url}
    other = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}
    settings.configure(
        CACHES={
            "default": own,
            "ours": {**own, "OPTIONS": {"pool_class": POOL}},
            # django-redis has one pool for each URL, so these two spell it differently.
            "django-redis": {**other, "LOCATION": f"{url}/0"},
            "django-redis, ours": {**other, "OPTIONS": {"CONNECTION_POOL_CLASS": POOL}},
        }
    )
    caches["default"].set_many(dict(zip(KEYS, VALUES, strict=True)), None)


def run():
    with ExitStack() as stack:
        certs = stack.enter_context(Certificates())
        server = stack.enter_context(Redis(certs))
        admin = stack.enter_context(redis.Redis.from_url(server.url))
        admin.mset(dict(zip(KEYS, VALUES, strict=True)))
        admin.rpush("list", *LIST)
        configure_django(server.url)
        plain = make_clients(stack, server.url)
        text = make_clients(stack, server.url, decode_responses=True)
        tls = make_clients(stack, server.tls_url, ssl_ca_certs=certs.ca)
        django = {OURS: "ours", STOCK: "default"}
        django_redis = {OURS: "django-redis, ours", STOCK: "django-redis"}
        for work, *rest in [
            ("GET, 50 greenlets", get, plain, 50, 5000, 8),
            ("GET, 50 greenlets that pause 1 to 21 ms", get_after_a_pause, plain, 50, 1500, 3),
            ("GET, 1 greenlet", get, plain, 1, 2000, 2),
            ("GET over TLS, 50 greenlets", get, tls, 50, 3000, 1),
            ("SET with an expiry, 50 greenlets", set_, plain, 50, 3000, 1),
            ("transaction of 10 GETs, 50 greenlets", pipeline_of_ten, plain, 50, 1000, 1),
            ("RPUSH and BLPOP, 50 greenlets", push_and_pop, plain, 50, 1000, 1),
            ("LRANGE of 1,000 as text", read_list, text, 10, 300, 1),
            ("LRANGE of 1,000 as text in a pipeline", read_list_in_pipeline, text, 10, 300, 1),
            ("SET and GET of 100 kB", partial(set_and_get, "100 kB"), plain, 50, 500, 1),
            ("SET and GET of 10 MB", partial(set_and_get, "10 MB"), plain, 1, 4, 1),
            ("Django's cache, a get for each request", serve_request, django, 50, 500, 5),
            ("django-redis, a get for each request", serve_request, django_redis, 50, 1000, 1),
        ]:
            yield from race(admin, f"Redis: {work}", *rest)
