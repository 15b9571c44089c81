"""Each of a soak's checks fires, on a pool or a maker that is broken in that way."""

import math
import time
from dataclasses import replace
from itertools import count

import gevent
import pytest

from greenpool import URIPool
from greenpool.testing import MockConnection, MockMaker, Soak, audit, soak
from tests.support import ROOT


def pool_with(**methods):
    return {"pool_class": type("BrokenPool", (URIPool,), methods)}


def ignoring(**instead):
    """A pool that has these options, whatever it was told."""

    def init(self, uri, maker, **options):
        URIPool.__init__(self, uri, maker, **options | instead)

    return pool_with(__init__=init)


def calling(*hooks):
    """A pool that calls these hooks of a connection that it has just lent."""

    def borrow(self):
        token = URIPool.borrow(self)
        for hook in hooks:
            getattr(token.connection, hook)()
        return token

    return pool_with(borrow=borrow)


def reporting(**figures):
    """A pool whose statistics have what these functions return."""
    return pool_with(
        stats=lambda self: replace(URIPool.stats(self), **{k: f() for k, f in figures.items()})
    )


def dawdle_once(self):
    if not vars(self).get("dawdled"):
        self.dawdled = True
        gevent.sleep(60)
    return URIPool.borrow(self)


def swallow_kills(self, token):
    try:
        gevent.sleep(0.01)
    except BaseException:
        pass
    URIPool.restore(self, token)


def wrong_reply(raw):
    raise AssertionError("somebody else's reply")


class Yielding(MockConnection):
    def is_open(self):
        gevent.sleep(0.001)
        return True


def one_connection_for_all():
    connection = MockConnection()
    return MockMaker(lambda **settings: connection)


STUCK = {"hold": 60}
SLOW = {"maker": MockMaker(connect_time=1), "connect_timeout": 0.01}
WHILE_RUNNING = {
    "max_size was exceeded": ignoring(max_size=3),
    "a waiter was overtaken": pool_with(borrow=dawdle_once),
    "callers waited while a slot was free": ignoring(max_size=1) | STUCK,
    "callers waited while a connection was idle": reporting(idle=lambda: 1) | STUCK,
    "a borrow outlasted its timeout": (
        ignoring(borrow_timeout=60) | STUCK | {"options": {"borrow_timeout": 0.01}}
    ),
    "a connection had too many borrowers": calling("lend"),
    "a closed connection was lent": calling("close", "lend"),
    "a retired connection was lent": pool_with(discard=URIPool.restore) | {"discard_rate": 1},
    "an expired connection was lent": ignoring(max_lifetime=60) | {"max_lifetime": 0.01},
    "a late connection was lent": ignoring(connect_timeout=60) | SLOW,
    "a late connection was left open": ignoring(connect_timeout=60) | SLOW,
    "late connects piled up": ignoring(max_size=6) | {"maker": MockMaker(connect_time=math.inf)},
    "a connection was pinged during a loan": calling("ping"),
    "a connection was closed during a loan": calling("close"),
    "a connection was closed twice": calling("close", "close"),
    "a kill was swallowed": pool_with(restore=swallow_kills) | {"kill_rate": 1},
    "the pool raised a foreign error": pool_with(borrow=lambda self: {}["oops"]),
    "the statistics are wrong": reporting(borrowed=lambda: 99),
    "a counter fell": reporting(created=count(0, -1).__next__),
    "a reply was wrong": {"use": wrong_reply},
    "a hook yielded that must not": {"maker": Yielding},
    "the maker returned one connection twice": {"maker": one_connection_for_all()},
}
AT_THE_END = {
    "a connection was never closed": pool_with(close=lambda self: None),
    "a loan or a waiter was lost": pool_with(restore=lambda self, token: None),
}
UNKILLABLE = "a borrower could not be killed"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(audit, "_PATIENCE", 3)
    monkeypatch.setattr(soak, "_LAST_CONNECTS", 0.05)
    monkeypatch.setattr(soak, "_LAST_CLOSES", 0.05)


def build(**settings):
    return Soak(borrowers=6, max_size=2, start_jitter=0, duration=20, seed=1, **settings)


@pytest.mark.parametrize("kind", WHILE_RUNNING)
def test_a_broken_promise_is_caught_as_it_happens(kind, monkeypatch):
    trial, violate = build(**WHILE_RUNNING[kind]), audit.Audit.violate

    def stop_at_the_first(self, found, detail):
        violate(self, found, detail)
        if found == kind:
            trial.stop()

    monkeypatch.setattr(audit.Audit, "violate", stop_at_the_first)
    report = trial.run()
    assert kind in report.violations
    assert not report.ok
    assert kind in str(report)
    assert str(report).endswith("FAILED")


def test_overtaking_is_caught_on_shared_connections_too():
    trial = build(multiplexed=True, **pool_with(borrow=dawdle_once))
    report = trial.run(lambda sample: sample.violations and trial.stop())
    assert "a waiter was overtaken" in report.violations


def test_overtaking_that_the_pool_does_not_count_is_caught_under_overload():
    overload = {"rate": 1000, "hold": 0.02, "deadline": 0.1}
    trial = build(**overload, **reporting(passed_over=lambda: 0))
    report = trial.run(lambda sample: sample.violations and trial.stop())
    assert "did not count it" in report.violations["a waiter was overtaken"].first


@pytest.mark.parametrize("kind", AT_THE_END)
def test_what_is_left_behind_is_caught_at_the_end(kind):
    trial = build(pause=60, **AT_THE_END[kind])  # one loan each, so that none is cut short
    report = trial.run(lambda sample: (sample.borrows, sample.borrowed) == (6, 0) and trial.stop())
    assert kind in report.violations


def test_a_borrower_that_will_not_die_is_reported_and_not_waited_for():
    survivors = []

    def outlive_a_kill(raw):
        survivors.append(gevent.getcurrent())
        try:
            gevent.sleep(60)
        finally:
            gevent.sleep(60)

    trial = build(use=outlive_a_kill, connect_timeout=0.2)
    report = trial.run(lambda sample: survivors and trial.stop())
    gevent.killall(survivors)
    assert UNKILLABLE in report.violations


def test_every_check_is_documented():
    page = (ROOT / "docs" / "reference" / "soak.md").read_text()
    assert [kind for kind in (*WHILE_RUNNING, *AT_THE_END, UNKILLABLE) if kind not in page] == []


def test_a_connect_that_a_stalled_loop_held_up_is_not_late():
    def stall():
        gevent.sleep(0.001)
        time.sleep(0.7)
        return 0

    trial = build(maker=MockMaker(connect_time=stall), connect_timeout=0.6)
    report = trial.run(lambda sample: sample.completed and trial.stop())
    assert report.ok and report.stats.created
