"""examples/gunicorn_app.py under real gunicorn with two workers, and under its own tests."""

import itertools
import os
import re
import signal
from collections import Counter, defaultdict

import gevent
import pytest
from gevent import socket
from gevent.event import Event
from gevent.pool import Group
from prometheus_client.parser import text_string_to_metric_families

from tests.recorder import Recorder, echo, reply
from tests.servers.gunicorn import Gunicorn
from tests.support import ROOT, eventually, run_python

MAX_SIZE = 4
POOLS = ("new", "legacy")


class Example(Gunicorn):
    def __init__(self, upstream, flags):
        super().__init__("gunicorn_app:app", *flags, UPSTREAM=upstream)

    def get(self, path):
        """Return the status and body. Each call is a new connection, so it is never resent."""
        with socket.socket() as sock:
            sock.connect((self.host, self.port))
            sock.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head, _, body = b"".join(iter(lambda: sock.recv(65536), b"")).partition(b"\r\n\r\n")
        return head[9:12].decode(), body.decode()

    def metrics(self):
        status, text = self.get("/metrics")
        assert status == "200", text
        totals = Counter()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name.removeprefix("greenpool_"), sample.labels.get("pool")] += (
                    sample.value
                )
        return totals


class Upstream(Recorder):
    """Echoes each path once ``gate`` is open, and notes who asked on which connection."""

    def __init__(self):
        super().__init__(self._echo)
        self.gate = Event()
        self.gate.set()
        self.held = 0
        self.paths = Counter()
        self.by_worker = defaultdict(set)

    @property
    def workers(self):
        return {worker for worker, _ in self.by_worker}

    def _echo(self, request):
        path = request.split()[1].decode()
        if path == "/token":
            return reply(b'{"access_token": "t"}', b"Connection: close")
        assert (b"Bearer t" in request) == path.startswith("/new/")
        worker = int(re.search(rb"X-Worker: (\d+)", request)[1])
        self.paths[path] += 1
        self.by_worker[worker, path.split("/")[1]].add(self.requests[-1][0])
        self.held += 1
        self.gate.wait()
        gevent.sleep(0.02)
        self.held -= 1
        return echo(request)


class Load:
    """Callers who go on until they are stopped."""

    def __init__(self, server):
        self.served = []
        self.failed = {}
        self._server = server
        self._numbers = itertools.count()
        self._callers = Group()

    def start(self):
        self._running = True
        for pool in POOLS * MAX_SIZE * 4:
            self._callers.spawn(self._call, pool)

    def stop(self):
        self._running = False
        self._callers.join(raise_error=True)

    def _call(self, pool):
        while self._running:
            path = f"/{pool}/{next(self._numbers)}"
            try:
                answer = self._server.get(f"/{pool}{path}")
            except OSError as error:
                answer = error
            if answer != ("200", path):
                self.failed[path] = answer
                gevent.sleep(0.05)
                continue
            self.served.append(path)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("flags", [[], ["--preload"]], ids=["plain", "preload"])
def test_two_workers_serve_through_a_reload_and_a_stop(flags):
    def metrics_are_right():
        expected = Counter()
        for path in load.served:
            expected["borrows_total", path.split("/")[1]] += 1
            expected["hold_seconds_count", path.split("/")[1]] += 1
        for (worker, pool), connections in upstream.by_worker.items():
            expected["created_total", pool] += len(connections)
            if worker not in retired:
                expected["size", pool] += len(connections)
                expected["idle", pool] += len(connections)
                expected["max_size", pool] += MAX_SIZE
        found = server.metrics()
        wrong = {key: (found[key], count) for key, count in expected.items() if found[key] != count}
        mismatches[:] = [wrong]
        return not wrong or gevent.sleep(0.1)

    def full_pools():
        """Any other may have a connection that it never used, which the upstream cannot place."""
        return sum(len(connections) >= MAX_SIZE for connections in upstream.by_worker.values())

    def load_until(workers):
        eventually(lambda: len(load.failed) > 9 or full_pools() == workers * len(POOLS), 40)
        load.stop()
        # gunicorn itself drops a connection that it accepts as it closes its listener, so no
        # scrape may meet an old worker.
        eventually(lambda: not any(map(is_running, retired)), 40)
        assert len(load.failed) <= server.log().count("listener.getsockname()"), server.log()
        try:
            eventually(metrics_are_right, 20)
        finally:
            assert mismatches == [{}]

    retired, mismatches = set(), []
    with Upstream() as upstream, Example(upstream.url, flags) as server:
        load = Load(server)
        load.start()
        load_until(workers=2)

        retired = upstream.workers
        count = len(load.served)
        load.start()
        eventually(lambda: len(load.served) > count + 20)
        os.kill(server.pid, signal.SIGHUP)
        load_until(workers=4)

        upstream.gate.clear()
        load.start()
        eventually(lambda: upstream.held >= MAX_SIZE * len(POOLS), 40)
        os.kill(server.pid, signal.SIGTERM)
        eventually(lambda: "Handling signal: term" in server.log())
        upstream.gate.set()
        eventually(lambda: "Shutting down: Master" in server.log(), 40)
        load.stop()
        eventually(lambda: not upstream.open)
        assert not re.search(
            r'File ".*/(gunicorn_app.py|greenpool/(core|http|wire|int))', server.log()
        )

    # Every request that reached the app got its own reply, and none was sent twice.
    assert upstream.paths == Counter(load.served)
    assert all(isinstance(each, OSError) or each == ("", "") for each in load.failed.values())
    assert max(map(len, upstream.by_worker.values())) == MAX_SIZE
    owners = Counter(number for numbers in upstream.by_worker.values() for number in numbers)
    assert set(owners.values()) == {1}, "two workers used one connection"


def test_the_examples_own_tests_pass():
    """In a process of their own, because importing the app patches urllib3."""
    source = "import pytest, sys; sys.exit(pytest.main(['-p', 'no:cacheprovider', sys.argv[1]]))"
    assert "3 passed" in run_python(source, ROOT / "examples" / "test_gunicorn_app.py")
