import logging
from weakref import WeakSet

import pytest

from greenpool import ConnectionPool, URIPool
from greenpool.core import state
from greenpool.testing import MockMaker
from tests.core.simulation import patch_core, simulation
from tests.core.support import URI, settle


@pytest.fixture
def simulated():
    """Run the test in simulated time. Ask for it first, so that pools close before it ends."""
    with simulation() as loop:
        yield loop


@pytest.fixture
def maker():
    return MockMaker()


@pytest.fixture
def pools():
    made = WeakSet()
    yield made
    for pool in list(made):
        pool.close()
    settle()


@pytest.fixture
def new_pool(maker, pools):
    def new(maker=maker, uri=URI, **options):
        pools.add(pool := URIPool(uri, maker, **{"borrow_timeout": 10, **options}))
        return pool

    return new


@pytest.fixture
def new_router(maker, pools):
    def new(maker=maker, **options):
        pools.add(router := ConnectionPool(maker, **{"borrow_timeout": 10, **options}))
        return router

    return new


@pytest.fixture
def logs(caplog):
    caplog.set_level(logging.DEBUG, "greenpool")
    return caplog


class Clock:
    """The pool's clock, plus what has been skipped. The event loop's timers do not skip."""

    def __init__(self):
        self.skipped = 0.0
        self._base = state.monotonic

    def __call__(self):
        return self._base() + self.skipped

    def skip(self, seconds, *pools):
        """Jump ahead, and have ``pools`` do the background work that has come due."""
        self.skipped += seconds
        for pool in pools:
            pool.resize(pool.max_size)
        settle()


@pytest.fixture
def clock():
    with pytest.MonkeyPatch.context() as patch:
        patch_core(patch, "monotonic", clock := Clock())
        yield clock
