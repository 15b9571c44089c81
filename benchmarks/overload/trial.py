"""One contender under one load, in a process of its own. It prints its figures as JSON."""

import json
import logging
import math
import os
import random
import statistics
import sys
import time
from contextlib import ExitStack

import gevent

from benchmarks.overload.clients import CLIENTS, HTTP2
from benchmarks.overload.server import SLOTS, Server

SERVICE = 0.1
#: Calls a second that the slots can serve.
CAPACITY = SLOTS / SERVICE
#: Seconds of load before counting begins: enough for the queue to reach the longest deadline.
WARM_UP = 6
PAUSE = 2
HANDSHAKE = 0.3

#: Each gives a call's service time, whose mean is ``SERVICE``, and its deadline.
WORK = {
    "even": lambda rng: (SERVICE, 1),
    "long-tailed": lambda rng: (rng.lognormvariate(math.log(SERVICE) - 0.5, 1), 1),
    "two-speed": lambda rng: (SERVICE * (5.5 if rng.random() < 0.1 else 0.5), 1),
    "mixed deadlines": lambda rng: (SERVICE, rng.choice((0.3, 1, 5))),
}


def offer(get, work, load, seconds):
    """Call at random for ``seconds``. Return each ended call's start, end and success.

    Also return the mean time by which calls began late, which is high if the CPU was short.
    """
    rng, outcomes = random.Random(1), []

    def call(start, service, deadline):
        path = f"/{service:.6f}{rng.randrange(10**6):06}"
        try:
            body = get(path, deadline)
        except Exception:
            body = None
        end = time.monotonic()
        if body is not None and body != path.encode():
            print(f"a wrong reply: {body!r} for {path}", file=sys.stderr, flush=True)
            os._exit(1)
        outcomes.append((start - began, end - began, body is not None and end - start <= deadline))

    due = began = time.monotonic()
    lags = []
    while (due := due + rng.expovariate(CAPACITY * load)) < began + seconds:
        gevent.sleep(max(due - time.monotonic(), 0))
        if due > began + WARM_UP:
            lags.append(time.monotonic() - due)
        gevent.spawn(call, time.monotonic(), *WORK[work](rng))
    return outcomes, statistics.mean(lags)


def steady(client, work, load, seconds):
    """Return the calls a second that met their deadlines, and the connects for 100 calls."""
    server = Server(client == HTTP2)
    get = CLIENTS[client]("http://{}:{}".format(*server.address), None)
    warm = gevent.spawn_later(WARM_UP, lambda: server.accepted)
    outcomes, lag = offer(get, work, load, WARM_UP + seconds)
    good = sum(ok and WARM_UP <= end < WARM_UP + seconds for _, end, ok in outcomes)
    calls = CAPACITY * load * seconds
    connects = 100 * (server.accepted - warm.get()) / calls
    return {"goodput": good / seconds, "connects": connects, "lag": lag}


def recovery(client, seconds):
    """Return how long after a pause's end a call could still fail, at 80% load.

    Connects are slow, which is what keeps a pool from recovering.
    """
    from tests.servers import Certificates

    with ExitStack() as stack:
        if client == HTTP2:
            server, ca = Server(http2=True), None
        else:
            certs = stack.enter_context(Certificates())
            server, ca = Server(False, certs.server_context(), HANDSHAKE), str(certs.ca)
        get = CLIENTS[client]("{}://{}:{}".format("https" if ca else "http", *server.address), ca)
        resumed = time.monotonic() + WARM_UP + PAUSE
        gevent.spawn_later(WARM_UP, setattr, server, "paused_until", resumed)
        outcomes, lag = offer(get, "even", 0.8, WARM_UP + PAUSE + seconds)
    last_failure = max(start for start, _, ok in outcomes if not ok)
    return {"seconds": max(last_failure - WARM_UP - PAUSE, 0), "lag": lag}


if __name__ == "__main__":
    logging.disable()
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps({"steady": steady, "recovery": recovery}[name](*arguments)), flush=True)
    os._exit(0)  # without waiting for the calls that are still queued
