"""The long-poll example, against a scripted Consul."""

import itertools
import runpy
from urllib.parse import parse_qs, urlsplit

import gevent

from tests.http.support import reply
from tests.support import ROOT

watch = runpy.run_path(str(ROOT / "examples" / "long_poll.py"))["watch"]


def at(index, value, status=200):
    return reply(value, status, {"X-Consul-Index": index})


def indexes(server):
    return [int(parse_qs(urlsplit(r.target).query)["index"][0]) for r in server.requests]


def test_polls_that_outlive_their_connections_are_never_cut(new_client, server):
    def hold(_):
        gevent.sleep(0.3)

    server.answer([hold, at(5, b"a")], [hold, at(6, b"b")], [hold, at(9, b"c")])
    client = new_client(server.url, max_lifetime=0.1, idle_timeout=0.1, timeout=0.1)
    assert list(itertools.islice(watch(client, "key"), 3)) == [b"a", b"b", b"c"]
    assert indexes(server) == [0, 5, 6]
    assert len({request.connection for request in server.requests}) == 3


def test_the_watcher_rides_out_errors_quiet_polls_and_a_restore(direct, server, caplog):
    quiet = at(7, b"a")
    server.answer(at(1, b"", 404), reply(status=500), quiet, quiet, at(3, b"a"), at(4, b"b"))
    assert list(itertools.islice(watch(direct, "key", pause=0), 3)) == [None, b"a", b"b"]
    assert indexes(server) == [0, 1, 1, 7, 7, 0]
    assert "500" in caplog.text
