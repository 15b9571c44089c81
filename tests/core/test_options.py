import math
import re

import pytest

import greenpool
from greenpool import ConnectionPool, PoolOptions, URIPool
from greenpool.core.options import Options
from greenpool.testing import MockMaker
from tests.core.support import URI, fill

TIMES = ["borrow_timeout", "connect_timeout", "connect_grace", "max_lifetime", "idle_timeout"]
TIMES += ["ping_interval", "hold_warning"]
BAD = [(name, value, ValueError) for name in TIMES for value in (-1, math.nan)]
BAD += [(name, value, TypeError) for name in TIMES for value in ("5", True)]
BAD += [
    ("connect_timeout", 0, ValueError),
    ("borrow_timeout", None, TypeError),
    ("max_size", 0, ValueError),
    ("max_size", 2.5, TypeError),
    ("max_size", "10", TypeError),
    ("min_idle", -1, ValueError),
    ("min_idle", 11, ValueError),
    ("max_waiters", -1, ValueError),
    ("name", 7, TypeError),
    ("listener", "print", TypeError),
]


@pytest.mark.parametrize(("name", "value", "kind"), BAD)
def test_a_bad_option_is_named_with_its_value(maker, name, value, kind):
    message = f"{name}.*{re.escape(repr(value))}"
    with pytest.raises(kind, match=message):
        URIPool(URI, maker, **{name: value})
    with pytest.raises(kind, match=message):
        ConnectionPool(maker, **{name: value})


def test_the_typed_keywords_are_exactly_the_options():
    assert list(PoolOptions.__annotations__) == list(Options._fields)


def test_a_misspelt_option_gets_a_suggestion(new_pool):
    with pytest.raises(TypeError, match="'maxsize'; did you mean 'max_size'"):
        new_pool(maxsize=3)


def test_none_turns_off_what_is_off_by_default(new_pool):
    pool = new_pool(ping_interval=None, max_waiters=None, hold_warning=None, listener=None)
    assert len(fill(pool, 1)) == 1


def test_every_limit_can_be_infinite(new_pool):
    pool = new_pool(**dict.fromkeys([*TIMES, "max_size", "max_waiters"], math.inf))
    assert len(set(fill(pool, 30))) == 30


@pytest.mark.parametrize("name", ["timeout", "connect_timeout"])
@pytest.mark.parametrize("value", [-1.0, math.nan, "1"])
def test_a_bad_time_is_refused_even_by_a_warm_pool(new_pool, name, value):
    pool = new_pool()
    pool.warm()
    with pytest.raises((TypeError, ValueError), match=name):
        pool.borrow(**{name: value})
    assert pool.stats().idle == 1


def test_a_bad_resize_or_close_changes_nothing(new_pool, new_router):
    for pool in new_pool(min_idle=2), new_router(min_idle=2):
        with pytest.raises(ValueError, match="min_idle=2 exceeds max_size=1"):
            pool.resize(1)
        with pytest.raises(ValueError, match="timeout"):
            pool.close(-1)
        assert not pool.closed


@pytest.mark.parametrize("wrong", [MockMaker, None, "db://app:hunter2@host"])
def test_something_that_is_no_maker_is_refused(wrong):
    with pytest.raises(TypeError, match="make_connection") as caught:
        URIPool(URI, wrong)
    assert "hunter2" not in str(caught.value)


def test_a_uri_given_to_the_wrong_borrow_is_refused_without_its_password(new_pool):
    with pytest.raises(TypeError, match=r"timeout must be .* not 'db://host'"):
        new_pool().borrow("db://app:hunter2@host")


def test_a_uri_and_its_origin_must_be_strings(maker):
    with pytest.raises(TypeError, match="URI must be a string, not bytes"):
        URIPool(b"mock://", maker)
    maker.origin = lambda uri: None
    with pytest.raises(TypeError, match=r"origin\(\) returned a NoneType"):
        URIPool(URI, maker)


def test_the_errors_form_one_family():
    for name in "BorrowTimeout", "PoolFull", "PoolClosed", "ConnectError", "InvalidToken":
        assert issubclass(getattr(greenpool, name), greenpool.PoolError)
    assert issubclass(greenpool.ConnectTimeout, greenpool.ConnectError)
    assert issubclass(greenpool.ConnectTimeout, TimeoutError)
    assert issubclass(greenpool.BorrowTimeout, TimeoutError)
