"""One client against replicas of which one falls sick and heals, in a monkey-patched process."""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import json
import logging
import random
import socket
import sys
from contextlib import ExitStack
from itertools import count
from time import monotonic

import gevent
import gevent.socket
import requests

from benchmarks.faults.haproxy import HAProxy
from greenpool.http import Client
from tests.servers import Certificates
from tests.servers.replicas import Replicas

#: Seconds that a call may take, that the client has to notice the fault, and to notice its end.
TIMEOUT = 2
GRACE = 2
HEALING = 30
#: Calls before anything is counted. At a low rate, they outlast the start of the other trials.
WARM_UP = 300


def rotate_dns(replicas):
    """Have ``localhost`` give every replica's address, starting one further on each time."""
    turns, real = count(), socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        if host != "localhost":
            return real(host, *args, **kwargs)
        turn = next(turns) % len(replicas)
        hosts = [replica.host for replica in replicas[turn:] + replicas[:turn]]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (h, replicas.port)) for h in hosts]

    socket.getaddrinfo = gevent.socket.getaddrinfo = getaddrinfo


def make_get(client, replicas, ca, stack):
    url = f"https://localhost:{replicas.port}"
    if client == "greenpool":
        session = Client(verify=ca, trust_env=False)
    else:
        session = requests.Session()
        session.trust_env, session.verify = False, ca
        if client == "haproxy":
            url = stack.enter_context(HAProxy([each.address for each in replicas], ca)).url
        session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=100))
    return lambda path: session.get(url + path, timeout=TIMEOUT)


class Load:
    """Calls at random moments, at a given mean rate, whatever becomes of earlier calls."""

    def __init__(self, get, rate):
        self.started = 0
        self.failed = set()
        self._get = get
        gevent.spawn(self._run, rate, random.Random(1))

    def during(self, seconds):
        """Wait, and return the paths of the calls that began meanwhile."""
        first = self.started
        gevent.sleep(seconds)
        return {f"/{number}" for number in range(first, self.started)}

    def _run(self, rate, rng):
        due = monotonic()
        while True:
            due += rng.expovariate(rate)
            gevent.sleep(max(due - monotonic(), 0))
            gevent.spawn(self._call, f"/{self.started}")
            self.started += 1

    def _call(self, path):
        try:
            self._get(path).raise_for_status()
        except Exception:
            self.failed.add(path)


def seen_by(replica):
    return {request.split()[1] for request in replica.requests}


def seconds_until_used(replica, load, window, share):
    """Return when ``replica`` first had ``share`` of the last ``window`` seconds' calls."""
    history = []
    while len(history) < HEALING:
        history.append(load.during(1))
        calls = set().union(*history[-window:])
        if len(history) >= window and len(calls & seen_by(replica)) >= share * len(calls):
            return len(history)
    return None


def trial(client, fault, rate, size, seconds):
    rng = random.Random(2)
    with ExitStack() as stack:
        certs = stack.enter_context(Certificates())
        replicas = Replicas(size, certs.server_context(), lambda: 0.02 * rng.lognormvariate(0, 0.3))
        sick = stack.enter_context(replicas)[0]
        rotate_dns(replicas)
        load = Load(make_get(client, replicas, certs.ca, stack), rate)
        # Long enough for each replica's fair share to be several calls.
        window = max(1, 4 * size / rate, 40 / rate)
        load.during(max(window, WARM_UP / rate))
        calls = load.during(window)
        before = len(calls & seen_by(sick)) / len(calls)
        sick.sicken(fault)
        load.during(GRACE)
        calls = load.during(seconds)
        sick.heal()
        back = seconds_until_used(sick, load, round(window), 0.5 / size)
        load.during(max(TIMEOUT - (back or HEALING), 0))  # for the last of the calls to end
        return {
            "before": before,
            "lost": len(calls & (load.failed | seen_by(sick))) / len(calls),
            "failed": len(calls & load.failed) / len(calls),
            "back": back,
        }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(json.dumps(trial(*sys.argv[1:3], *map(int, sys.argv[3:]))), flush=True)
