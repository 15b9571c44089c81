"""Soak the Redis pool with kills, timeouts and network faults, and check every reply.

It starts its own server, and fails if any caller gets a reply that is not its own, if a command
runs twice, or if a loan or a descriptor is left over.
"""

import argparse
import gc
import itertools
import logging
import random
import resource
import sys
from collections import Counter

import gevent
import redis

from greenpool.integrations.redis import ConnectionPool
from greenpool.testing import FaultProxy
from tests.servers import Certificates, Redis
from tests.support import eventually, open_descriptors


def echo(client, word):
    return client.echo(word), word


def count_once(client, word):
    """The count passes 1 only if the command is sent twice."""
    script = """
        local count = redis.call('incr', KEYS[1])
        redis.call('expire', KEYS[1], 30)
        if count > 1 then redis.call('incr', 'repeats') end
        return {KEYS[1], count}
    """
    return client.eval(script, 1, word), [word, 1]


def pipeline(client, word):
    return client.pipeline(False).echo(word).ping().echo(word).execute(), [word, True, word]


def transaction(client, word):
    return client.pipeline().set(word, word, ex=5).getdel(word).execute(), [True, word]


def blocking(client, word):
    batch = client.pipeline(False).rpush(word, word).expire(word, 5).blpop(word, 1)
    return batch.execute(), [1, True, (word, word)]


def watching(client, word):
    with client.pipeline() as batch:
        batch.watch(word)
        batch.multi()
        return batch.echo(word).execute(), [word]


def other_database(client, word):
    return client.pipeline(False).select(1).echo(word).execute(), [True, word]


def own_database(client, word):
    return client.client_info()["db"], 0


def large(client, word):
    return echo(client, word * 150_000)


CALLS = {echo: 500, count_once: 200, pipeline: 100, transaction: 100, blocking: 40, watching: 40}
CALLS |= {other_database: 5, own_database: 20, large: 0.5}


class Soak:
    def __init__(self, client, proxy, seed):
        self.client = client
        self.proxy = proxy
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.outcomes = Counter()
        self.faults = Counter()

    def call(self):
        (kind,) = self.random.choices(list(CALLS), list(CALLS.values()))
        patience = self.random.uniform(0.001, 0.003) if self.random.random() < 0.2 else None
        outcome = "killed"
        try:
            with gevent.Timeout(patience):
                got, expected = kind(self.client, b"word%d" % next(self.numbers))
            outcome = "right" if got == expected else "WRONG"
        except gevent.Timeout:
            outcome = "gave up"
        except (redis.ConnectionError, redis.TimeoutError, redis.WatchError) as error:
            outcome = type(error).__name__
        except Exception:
            logging.exception("%s failed", kind.__name__)
            outcome = "WRONG"
        finally:
            self.outcomes[outcome] += 1

    def call_in_bursts(self, rate):
        """Calls come twenty at a time, so that they share writes, and some are killed midway."""
        while True:
            jobs = [gevent.spawn(self.call) for _ in range(20)]
            for job in self.random.sample(jobs, 3):
                gevent.spawn_later(self.random.uniform(0, 0.002), job.kill)
            gevent.sleep(self.random.expovariate(rate / 20))

    def cause_faults(self):
        proxy = self.proxy
        faults = {
            "reset": proxy.reset,
            "silence": proxy.silence,
            "delay": lambda: proxy.delay(self.random.choice([0.002, 0.02, 0.3])),
            "outage": lambda: (proxy.refuse(), proxy.reset()),
        }
        while True:
            gevent.sleep(self.random.uniform(1, 4))
            name = self.random.choice(list(faults))
            self.faults[name] += 1
            faults[name]()
            gevent.sleep(self.random.uniform(0, 1))
            proxy.heal()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.redis_soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=1000, help="calls a second")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.getLogger("greenpool").setLevel(logging.ERROR)

    with Certificates() as certs, Redis(certs) as server, FaultProxy(*server.address) as proxy:
        descriptors = open_descriptors()
        limits = {"socket_timeout": 0.5, "max_connections": 20, "timeout": 2, "max_lifetime": 20}
        pool = ConnectionPool(host=proxy.host, port=proxy.port, **limits)
        soak = Soak(redis.Redis(connection_pool=pool), proxy, options.seed)
        jobs = [gevent.spawn(soak.call_in_bursts, options.rate), gevent.spawn(soak.cause_faults)]
        for _ in range(10):
            gevent.joinall(jobs, timeout=options.seconds / 10, raise_error=True)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            print(f"{dict(soak.outcomes)}, peak memory {peak} MiB", flush=True)
        gevent.killall(jobs)
        proxy.heal()
        eventually(lambda: not (pool.stats().borrowed or pool.stats().waiting), timeout=30)
        pool.close()
        eventually(lambda: not (pool.stats().size or pool.stats().connecting), timeout=30)
        gc.collect()
        eventually(lambda: open_descriptors() <= descriptors, timeout=30)
        with redis.Redis.from_url(server.url) as stock:
            repeats = int(stock.get("repeats") or 0)

    print(f"Faults: {dict(soak.faults)}\n{pool.stats()}")
    print(f"{soak.outcomes['WRONG']} wrong replies and {repeats} repeated commands", end=" ")
    print(f"in {soak.outcomes.total():,} calls. No loan or descriptor was left over.")
    sys.exit(bool(soak.outcomes["WRONG"] or repeats or not soak.outcomes["right"]))


if __name__ == "__main__":
    main()
