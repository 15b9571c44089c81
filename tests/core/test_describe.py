import re

import gevent
import pytest

from greenpool import BorrowTimeout, ConnectError
from greenpool.testing import MockMaker
from tests.core.support import GatedMaker, result, settle, spawn

pytestmark = pytest.mark.usefixtures("simulated")


def test_describe_shows_connections_loans_connects_and_the_queue(new_pool):
    maker = GatedMaker()
    pool = new_pool(maker, max_size=2)
    callers = [spawn(pool.borrow) for _ in range(3)]
    maker.succeed()
    assert re.sub(r"\d+\.\d s|mock:\d+", "_", pool.describe()).splitlines() == [
        "mock://origin: size 1/2, idle 0, borrowed 1, waiting 2, connecting 1",
        "  BORROWED_VALID, age _, local address _",
        "    held for _ by a greenlet that has ended",
        "  connecting for _",
        "  queue: 2 waiting, the oldest for _",
    ]
    gevent.killall(callers)
    maker.fail()
    pool.restore(result(callers[0]))
    assert "NOT_BORROWED_VALID" in pool.describe()
    assert "last connect error: ConnectionRefusedError: refused" in pool.describe()


def test_a_long_hold_is_logged_once_with_the_place_that_borrowed(new_pool, clock, caplog):
    pool = new_pool(max_size=1, hold_warning=20)
    place = rf"{re.escape(__file__)}:\d+ in test_a_long_hold"
    for loans in 1, 2:
        with pool.connection():  # the source line may hold a password: hunter2
            clock.skip(15, pool)
            assert len(caplog.records) == loans - 1
            clock.skip(15, pool, pool)
            assert len(caplog.records) == loans
            with pytest.raises(BorrowTimeout, match=f"borrowed at {place}"):
                pool.borrow(timeout=0)
    assert re.search(place, caplog.text)
    assert "hunter2" not in caplog.text


def test_a_borrow_with_no_caller_has_a_stack_too(new_pool):
    pool = new_pool(hold_warning=20)
    with gevent.spawn(pool.borrow).get():
        assert "held for" in pool.describe()


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("db://app:hunter2@host:5432/app", "db://host:5432/app"),
        ("db://app:p@ss/hunter2@host/app", "db://host/app"),
        ("db://app:key=hunter2@host/app", "db://***"),
        ("redis://:hunter2%21@host", "redis://host"),
        ("jdbc:db://app:hunter2@host", "jdbc:db://host"),
        ("app:hunter2@host", "host"),
        ("db://host/app?password=hunter2&ssl=1", "db://host/app?password=***&ssl=1"),
        ("db://host:5432/app?password=me@hunter2", "db://***"),
        ("https://host/?api_key=hunter2", "https://host/?api_key=***"),
        ("host=db password='my hunter2' user=app", "host=db password=*** user=app"),
        ("Server=db;Pwd={a;hunter2};Uid=app", "Server=db;Pwd=***;Uid=app"),
        ("tcp://[::1]:6379", "tcp://[::1]:6379"),
        ("line\nbreak", "line\\nbreak"),
    ],
)
def test_no_text_holds_a_password(new_pool, logs, uri, shown):
    events = []
    maker = MockMaker(error=lambda: OSError(f"{uri!r} by way of http://me:hunter2@proxy"))
    pool = new_pool(maker, uri, listener=events.append)
    with pytest.raises(ConnectError) as caught:
        pool.borrow()
    settle()
    assert pool.origin == shown
    for text in caught.value, pool, pool.describe(), events, logs.text:
        assert "hunter2" not in str(text)
