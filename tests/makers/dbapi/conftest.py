from contextlib import ExitStack

import pytest

from greenpool import URIPool
from greenpool.makers import DBAPIMaker


@pytest.fixture
def make_pool(driver):
    """Makes pools of one connection, by default, so that each borrower follows the last."""
    with ExitStack() as pools:

        def make(connect=driver.connect, *, read_timeout=60, reset_session=True, **options):
            maker = DBAPIMaker(connect, read_timeout=read_timeout, reset_session=reset_session)
            return pools.enter_context(URIPool("app", maker, **{"max_size": 1, **options}))

        yield make
