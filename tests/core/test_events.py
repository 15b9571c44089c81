import gc
import logging
import weakref

import gevent
import pytest

from greenpool import BorrowTimeout, ConnectError, ConnectTimeout, Event, EventSource, PoolFull
from greenpool.testing import MockMaker
from tests.core.support import URI, connection_with, eventually, explode, fill, hang, settle

pytestmark = pytest.mark.usefixtures("simulated")


def test_the_listener_hears_every_kind_of_event_in_order(new_pool, maker, clock):
    events = []
    pool = new_pool(max_size=1, name="cache", listener=events.append)
    token = pool.borrow()
    with pytest.raises(BorrowTimeout):
        pool.borrow(timeout=0)
    clock.skip(30)
    pool.discard(token)
    maker.connect_time = 0.02
    with pytest.raises(ConnectTimeout):
        pool.borrow(connect_timeout=0.001)
    eventually(lambda: len(events) == 7)
    assert [(event.kind, event.reason, event.seconds >= 30) for event in events] == [
        ("connected", None, False),
        ("borrowed", None, False),
        ("timed_out", None, False),
        ("restored", None, True),
        ("retired", "discarded", True),
        ("connect_failed", "timed out after 0.001 s", False),
        ("late_closed", None, False),
    ]
    assert {(event.name, event.origin) for event in events} == {("cache", URI)}


def test_the_listener_hears_of_a_refusal_and_of_a_dropped_token(new_pool):
    events = []
    pool = new_pool(max_size=1, max_waiters=0, listener=events.append)
    token = pool.borrow()
    with pytest.raises(PoolFull):
        pool.borrow()
    del token
    eventually(lambda: len(events) == 5)
    assert all(isinstance(event, Event) for event in events)
    assert [(event.kind, event.reason) for event in events[2:]] == [
        ("rejected", None),
        ("reclaimed", None),
        ("retired", "token dropped"),
    ]


@pytest.mark.parametrize("connected", [False, True])
def test_a_deferred_connection_is_reported_only_once_it_is_connected(new_pool, connected):
    events = []
    pool = new_pool(MockMaker(connection_with(deferred=True)), listener=events.append)
    token = pool.borrow()
    token.connection.deferred = not connected
    pool.discard(token)
    settle()
    assert [event.kind for event in events] == ["borrowed", "restored"] + ["retired"] * connected
    assert (pool.stats().created, pool.stats().closed) == (0, connected)
    assert token.connection.closed


def test_an_event_says_which_pool_it_came_from(new_pool):
    events = []
    small, large = (new_pool(max_size=size, listener=events.append) for size in (1, 5))
    fill(small, 1)
    fill(large, 2)
    settle()
    first, second = dict.fromkeys(event.source for event in events)
    assert all(hasattr(first, name) for name in vars(EventSource) if name[0] != "_")
    large.resize(4)
    small.close()
    assert (first.max_size, first.closed, first.stats()) == (1, True, small.stats())
    assert (second.max_size, second.closed, second.stats().idle) == (4, False, 2)


def test_holding_a_source_does_not_keep_its_pool_open(new_pool, maker):
    events = []
    fill(new_pool(listener=events.append), 1)
    settle()
    source = weakref.ref(events[0].source)
    assert (source().closed, maker.open) == (True, [])
    events.clear()
    gc.collect()
    assert source() is None


def test_a_listener_that_raises_is_logged_and_hears_the_rest(new_pool, caplog):
    fill(new_pool(listener=explode), 1)
    eventually(lambda: "the listener failed on 'restored'" in caplog.text)
    assert "the listener failed on 'borrowed'" in caplog.text


def test_a_listener_that_hangs_holds_nobody_up(new_pool, caplog, monkeypatch):
    monkeypatch.setattr("greenpool.core.reporter.BACKLOG", 10)
    stuck = []
    pool = new_pool(listener=lambda event: stuck.append(gevent.getcurrent()) or hang())
    for _ in range(20):
        fill(pool, 1)
    settle()
    assert caplog.text.count("the listener is missing events") == len(stuck) == 1
    gevent.kill(stuck[0])
    settle()
    pool.close()
    eventually(lambda: len(stuck) == 2)
    gevent.kill(stuck[1])


def test_a_listener_may_borrow_and_does_not_hear_itself(new_pool):
    kinds = []

    def listener(event):
        kinds.append(event.kind)
        if event.kind == "restored" and len(kinds) < 100:
            fill(pool, 1)

    pool = new_pool(max_size=1, listener=listener)
    fill(pool, 1)
    settle()
    assert (kinds, pool.stats().borrows) == (["connected", "borrowed", "restored"], 2)


@pytest.mark.parametrize(
    "reason",
    [
        "dead",
        "discarded",
        "draining",
        "idle_timeout",
        "interrupted",
        "max_lifetime",
        "not reusable",
        "pool closed",
        "resize",
        "retire_all",
    ],
)
def test_each_close_is_logged_with_its_reason(new_pool, clock, logs, reason):
    pool = new_pool(max_size=2)
    other, token = pool.borrow(), pool.borrow()
    raw = token.raw
    {
        "dead": raw.die,
        "discarded": lambda: pool.discard(token),
        "draining": lambda: setattr(raw, "max_borrowers", 0),
        "idle_timeout": list,
        "interrupted": lambda: token.__exit__(KeyError, KeyError(), None),
        "max_lifetime": lambda: clock.skip(601),
        "not reusable": lambda: setattr(raw, "reset", lambda *_: False),
        "pool closed": pool.close,
        "resize": lambda: pool.resize(1),
        "retire_all": pool.retire_all,
    }[reason]()
    pool.restore(token)
    clock.skip(51, pool)
    line = f"{URI}: closed {raw.local_address}: {reason}"
    assert ("greenpool.pool", logging.DEBUG, line) in logs.record_tuples
    pool.restore(other)


def test_an_outage_is_one_warning(new_pool, maker, logs):
    maker.error = ConnectionRefusedError
    pool = new_pool(name="outage")
    for _ in range(3):
        with pytest.raises(ConnectError):
            pool.borrow()
    settle()
    levels = [record.levelname for record in logs.records if "outage" in record.getMessage()]
    assert levels == ["WARNING", "DEBUG", "DEBUG"]
