import gc
import weakref

import pytest

from greenpool import PoolClosed, PoolGroup, Stats
from tests.core.support import URI, fill, settle

pytestmark = pytest.mark.usefixtures("simulated")


def test_a_new_pool_lives_only_while_it_is_held_and_its_counts_outlive_it(maker):
    group = PoolGroup(max_size=5)
    pool = group.new_pool(URI, maker, max_size=2)
    fill(pool, 2)
    assert (pool.max_size, group.new_pool(URI, maker).max_size) == (2, 5)
    del pool
    settle()
    assert (group.pools(), maker.open) == ([], [])
    assert group.stats() == Stats(borrows=2, created=2, closed=2)


def test_a_shared_pool_is_kept_while_it_has_connections(maker, clock):
    with PoolGroup() as group:
        fill(group.shared_pool("key", URI, maker, max_size=3), 1)
        gc.collect()
        pool = weakref.ref(group.shared_pool("key", URI, maker))
        assert pool().stats().idle == 1 and pool() is not group.shared_pool("other", URI, maker)
        clock.skip(51, pool(), pool())
        clock.skip(1, pool())
        assert pool() is None
    with pytest.raises(PoolClosed):
        group.new_pool(URI, maker)
