"""The faults. Each returns a verdict on the client, and what was seen."""

import gc
import json
import os
import random
import sys
from collections import Counter
from itertools import count
from pathlib import Path
from time import monotonic

import gevent
from gevent.os import tp_read
from gevent.pool import Pool

from greenpool.testing import FaultProxy

#: The last is for a client that comes through only by opening more connections than its size.
PASSED, FAILED, UNCAPPED = "✓", "✗", "○"
SCENARIOS = {}
LARGE = "/files/10m"
_serials = count()


def scenario(title, option=None):
    """Register a fault, with the option to try on a client that does not come through it."""

    def register(function):
        function.title, function.option = title, option
        SCENARIOS[function.__name__] = function
        return function

    return register


def call(client):
    """Make a request that is unlike any other, and say how it went."""
    path = f"/echo-uri/{os.getpid()}-{next(_serials)}"
    try:
        return "right" if client.get(path) == path.encode() else "wrong replies"
    except Exception as error:
        return type(error).__name__


def insist(client):
    while call(client) != "right":
        gevent.sleep(0.01)


def in_parallel(copies, function, *args, timeout=None):
    """Return the results of the copies that finished in time. The others are killed."""
    jobs = [gevent.spawn(function, *args) for _ in range(copies)]
    results = [job.get() for job in gevent.joinall(jobs, timeout=timeout)]
    gevent.killall(jobs)
    return results


def hold(client, most):
    """Return as many unread responses as the client will give at once, up to ``most``."""
    responses = []
    with gevent.Timeout(3, False):
        while len(responses) < most:
            responses.append(client.begin(LARGE))
    return responses


def fill(client, size):
    """Leave ``size`` idle connections in the pool."""
    in_parallel(size, client.get, "/files/1m")


def sockets_to(port):
    """How many sockets to ``port`` some process has not closed, by the kernel's account."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(row[2].endswith(f":{port:04X}") and row[9] != "0" for row in rows)


def watch_connects():
    """Return a list that grows by one for each new socket that this process tries to connect."""
    new, made = set(), []

    def hook(event, args):
        if event == "socket.__new__":
            new.add(id(args[0]))
        elif event == "socket.connect" and id(args[0]) in new:  # gevent calls it again to finish
            new.remove(id(args[0]))
            made.append(args[1])

    sys.addaudithook(hook)
    return made


def failures(outcomes):
    return [f"{number:,} {kind}" for kind, number in (+outcomes).items() if kind != "right"]


def verdict(passed, uncapped=False):
    return FAILED if not passed else UNCAPPED if uncapped else PASSED


def judge_slots(client, size, problems=()):
    slots = len(hold(client, size + 1))
    text = "no cap" if slots > size else f"{slots} of {size} slots left"
    return verdict(slots >= size and not problems, slots > size), [text, *problems]


@scenario("5,000 calls on a pool of 5, under tiny timeouts or killed", option="cap")
def storm(connect, server):
    client, rng, outcomes = connect(server.url, 5), random.Random(1), Counter()

    def victim(limit):
        with gevent.Timeout(limit, False):
            outcomes[call(client)] += 1

    callers = Pool(10)
    for number in range(5000):
        delay = rng.uniform(0, 0.004)
        job = callers.spawn(victim, None if number % 2 else delay)
        if number % 2:
            gevent.spawn_later(delay, job.kill, block=False)
    callers.join()
    return judge_slots(client, 5, failures(outcomes))


@scenario("50 greenlets make 2,000 calls on a pool of 2, with no pause", option="cap")
def fairness(connect, server):
    client, turns, made = connect(server.url, 2), iter(range(2000)), watch_connects()
    counts = in_parallel(50, lambda: sum(call(client) == "right" for _ in turns))
    seen = [f"{min(counts):,} to {max(counts):,} calls each", f"{len(made):,} connects"]
    return verdict(min(counts) >= max(counts) / 2, uncapped=len(made) > 2), seen


@scenario("TLS handshakes go unanswered for 1 s; 20 callers, pool of 5", option="timeout")
def silence(connect, server):
    with FaultProxy(server.host, server.https_h1_port) as proxy:
        client = connect(f"https://{proxy.host}:{proxy.port}", 5)
        proxy.silence()
        healing = gevent.spawn_later(1, lambda: proxy.heal() or monotonic())
        if stuck := 20 - len(in_parallel(20, insist, client, timeout=16)):
            return FAILED, [f"{stuck} callers still stuck after 15 s"]
        return PASSED, [f"all served {monotonic() - healing.get():.0f} s later"]


@scenario("The server closes 20 idle connections, and 8 s pass", option="expiry")
def restart(connect, server):
    client = connect(server.url, 20)
    fill(client, 20)
    before = sockets_to(server.port)
    server.restart()
    gevent.sleep(8)
    left = sockets_to(server.port)
    errors = failures(Counter(in_parallel(20, call, client)))
    seen = [f"{left} of {before} sockets open", *(errors or ["no error"])]
    return verdict(not (left or errors)), seen


@scenario("The server is down for 2 s; 200 callers retry every 10 ms", option="backoff")
def outage(connect, server):
    client = connect(server.url, 10)
    server.stop()
    made = watch_connects()
    callers = [gevent.spawn(insist, client) for _ in range(200)]
    gevent.sleep(2)
    attempts = len(made)
    server.start()
    began = monotonic()
    back = gevent.wait(callers, timeout=10, count=1)
    recovery = f"back in {monotonic() - began:.1f} s" if back else "not back in 10 s"
    gevent.killall(callers)
    return verdict(back and attempts < 50), [f"{attempts:,} connects", recovery]


@scenario("5 forks, each with 5 idle connections and 100 calls a side")
def fork(connect, server):
    def work(client):
        outcomes, turns = Counter(), iter(range(100))

        def loop():
            for _ in turns:
                outcomes[call(client)] += 1

        outcomes["callers hung"] = 5 - len(in_parallel(5, loop, timeout=6))
        return outcomes

    total = Counter()
    for _ in range(5):
        client = connect(server.url, 5)
        fill(client, 5)
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, json.dumps(work(client)).encode())
            finally:
                os._exit(0)
        os.close(writer)
        total += work(client) + Counter(json.loads(tp_read(reader, 4096)))
        os.close(reader)
        os.waitpid(child, 0)
    problems = failures(total)
    return verdict(not problems), problems or [f"{total['right']:,} right replies"]


@scenario("20 unread responses are dropped in cycles; pool of 5", option="cap")
def dropped(connect, server):
    client = connect(server.url, 5)
    for number in range(20):
        if not (cycle := hold(client, 1)):
            return FAILED, [f"stuck after {number}"]
        cycle.append(cycle)
        del cycle
        gc.collect()
    return judge_slots(client, 5)
