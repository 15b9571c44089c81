"""GreenpoolUser beside FastHttpUser, under Locust's own runner and statistics, against nginx."""

import gc
import itertools
import resource
import time
import tracemalloc

import gevent
from gevent.event import Event
from locust import FastHttpUser, constant, task
from locust.env import Environment

from benchmarks.harness import Row, compare, measure, scaled, settings, wanted
from greenpool.integrations.locust import GreenpoolUser
from tests.servers import Certificates, Nginx
from tests.servers.content import SMALL_BODY, file_content

BUSY_USERS = 50
CROWD = 5000
#: Seconds between the steps of a ramp.
STEP_PAUSE = 0.02
#: A pool goes dormant after a round with no borrow, which is within this many seconds.
UNTIL_DORMANT = 3
PATHS = [f"/items/{number * 7919}?page={number % 97}" for number in range(4999)]


class Swarm:
    """``users`` users of one class, until they have made ``total`` checked requests."""

    def __init__(self, base, url, context, users, total, pause, paths=PATHS, body=SMALL_BODY):
        self.users = users
        self.done = done = Event()
        self.total = total
        numbers = itertools.count()
        answered = itertools.count(1)

        class Visitor(base):
            host = url
            wait_time = constant(pause)
            # One context for all. By default FastHttpUser makes one a user, which costs it more.
            ssl_context_factory = staticmethod(lambda **_: context) if context else None

            @task
            def fetch(self):
                response = self.client.get(paths[next(numbers) % 4999], name="/items/[id]")
                if response.content != body:
                    done.set()
                    raise AssertionError(f"a wrong reply: {response.error!r}")
                if next(answered) == total:
                    done.set()

        self.runner = Environment(user_classes=[Visitor]).create_local_runner()

    def run(self, step=None):
        """Start the users, ``step`` at a time, and return how many requests Locust counted."""
        for started in range(0, self.users, step := step or self.users):
            if started:
                gevent.sleep(STEP_PAUSE)
            self.runner.spawn_users({"Visitor": min(step, self.users - started)})
        self.done.wait()
        stats = self.runner.stats.total
        if stats.num_failures or stats.num_requests < self.total:
            raise AssertionError(f"{stats.num_failures} failures in {stats.num_requests} requests")
        return stats.num_requests

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.runner.user_greenlets.kill()
        self.runner.quit()
        gevent.sleep(0.05)


def busy(base, url, context, total=20_000, **work):
    def contender():
        with Swarm(base, url, context, BUSY_USERS, scaled(total), pause=0, **work) as swarm:
            return swarm.run()

    return contender


def crowd_of(base, url):
    return Swarm(base, url, None, scaled(CROWD), scaled(CROWD), pause=3600)


def start_up(work, url, rounds, step=None, linger=0):
    """From nothing until ``linger`` seconds after the last user's first reply."""
    if not wanted(work):
        return None
    samples = {GreenpoolUser: [], FastHttpUser: []}
    for turn in range(3 if settings.quick else rounds):
        for base in list(samples)[:: -1 if turn % 2 else 1]:
            gc.collect()
            with crowd_of(base, url) as swarm:
                started = time.process_time()
                users = swarm.run(step)
                gevent.sleep(linger)
                samples[base].append((time.process_time() - started) * 1e6 / users)
    ours, theirs = (sorted(costs)[len(costs) // 2] for costs in samples.values())
    return Row(work, ours, "µs", {"FastHttpUser": theirs}, "FastHttpUser", target=1)


def idle_share(url):
    """The percentage of a core that the process uses once every user is waiting."""
    with crowd_of(GreenpoolUser, url) as swarm:
        swarm.run()
        gevent.sleep(UNTIL_DORMANT)
        wall, cpu = time.monotonic(), time.process_time()
        gevent.sleep(1 if settings.quick else 5)
        return 100 * (time.process_time() - cpu) / (time.monotonic() - wall)


def idle_memory(base, url):
    gc.collect()
    tracemalloc.start()
    try:
        with crowd_of(base, url) as swarm:
            users = swarm.run()
            gc.collect()
            return tracemalloc.get_traced_memory()[0] / users / 1024
    finally:
        tracemalloc.stop()


def run():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * CROWD), most))
    with Certificates() as certs, Nginx(certs) as nginx:
        context = certs.client_context()
        for work, url in (("small GET", nginx.url), ("small GET over TLS", nginx.https_h1_url)):
            yield compare(
                f"Locust user, {work}",
                busy(GreenpoolUser, url, context),
                {"FastHttpUser": busy(FastHttpUser, url, context)},
                target=2.5 if "TLS" in work else 4.5,
                headline="TLS" not in work,
                rounds=5,
            )
        large = {"paths": [f"/files/64k?v={n}" for n in range(4999)], "body": file_content("64k")}
        yield compare(
            "Locust user, 64 KiB GET",
            busy(GreenpoolUser, nginx.url, context, 5000, **large),
            {"FastHttpUser": busy(FastHttpUser, nginx.url, context, 5000, **large)},
            rounds=5,
        )
        yield start_up(f"Starting {CROWD:,} Locust users, each with a connection", nginx.url, 5)
        work = f"Ramping up to {CROWD:,} Locust users, 100 at a time, until all are idle"
        yield start_up(work, nginx.url, 3, step=100, linger=UNTIL_DORMANT)
        work = f"{CROWD:,} idle Locust users"
        yield measure(f"{work}: CPU", lambda: idle_share(nginx.url), "% of a core", limit=1)
        for base in (GreenpoolUser, FastHttpUser):
            yield measure(
                f"{work}: Python memory for each {base.__name__}",
                lambda base=base: idle_memory(base, nginx.url),
                "KiB",
            )
