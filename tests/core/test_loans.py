import gc

import gevent
import pytest

from greenpool import InvalidToken
from greenpool.testing import MockMaker
from tests.core.support import assert_whole, connection_with, fill, name_of, result, settle, spawn
from tests.support import eventually


def by_finally(pool, work):
    token = None
    try:
        token = pool.borrow()
        work()
    finally:
        pool.restore(token)


def by_connection(pool, work):
    with pool.connection():
        work()


def by_token(pool, work):
    with pool.borrow():
        work()


every_style = pytest.mark.parametrize("use", [by_finally, by_connection, by_token])


@every_style
@pytest.mark.parametrize(
    "error", [KeyError(), gevent.Timeout(), gevent.GreenletExit()], ids=name_of
)
def test_an_interrupted_connection_is_never_lent_again(new_pool, use, error):
    seen = []

    def reset(self, raw, error):
        seen.append(error)
        return super(type(self), self).reset(raw, error)

    def work():
        raise error

    maker = MockMaker(connection_with(reset=reset))
    pool = new_pool(maker, max_size=1)
    assert result(spawn(use, pool, work)) is error
    assert (seen, maker.open) == ([error], [])
    assert_whole(pool, maker)


@every_style
def test_an_error_that_was_being_handled_at_borrow_is_not_the_loans(new_pool, use):
    pool = new_pool()
    try:
        raise KeyError
    except KeyError:
        use(pool, list)
    assert pool.stats().idle == 1


@pytest.mark.parametrize("verdict", [True, False])
def test_the_connection_has_the_last_word(new_pool, verdict):
    pool = new_pool(MockMaker(connection_with(reset=lambda *_: verdict)))
    by_finally(pool, list)
    assert pool.stats().idle == verdict
    spawn(by_finally, pool, {}.popitem).join()
    assert pool.stats().idle == verdict


def test_each_loan_has_the_raw_object_that_lend_gave(new_pool):
    ended = []
    kind = connection_with(lend=lambda _: object(), reset=lambda _, raw, e: not ended.append(raw))
    pool = new_pool(MockMaker(kind))
    with pool.connection() as first:
        pass
    with pool.connection() as second:
        assert second is not first
    assert ended == [first, second]


def test_a_stale_token_cannot_touch_the_next_loan(new_pool, maker):
    pool = new_pool(max_size=1)
    stale = pool.borrow()
    pool.restore(stale)
    with pool.connection() as raw:
        pool.restore(None)
        pool.restore(stale)
        pool.discard(stale)
        with pytest.raises(InvalidToken, match="restored"):
            _ = stale.raw
        assert pool.stats().borrowed == 1
    assert raw.alive
    assert_whole(pool, maker)


@pytest.mark.parametrize("method", ["restore", "discard"])
def test_only_the_pools_own_tokens_are_taken(new_pool, new_router, method):
    with new_pool().borrow() as token:
        for other in new_pool(), new_router():
            with pytest.raises(InvalidToken, match="another pool"):
                getattr(other, method)(token)
            with pytest.raises(TypeError, match="not a MockConnection"):
                getattr(other, method)(token.raw)
    assert token.connection.alive


def test_one_block_cannot_hold_two_loans(new_pool):
    pool = new_pool()
    block = pool.connection()
    with block, pytest.raises(InvalidToken, match="entered already"), block:
        pass
    assert pool.stats().borrowed == 0


def test_a_token_may_outlive_the_greenlet_that_borrowed_it(new_pool, clock):
    pool = new_pool()
    token = result(spawn(pool.borrow))
    clock.skip(10, pool)
    pool.restore(token)
    assert (pool.stats().idle, pool.stats().reclaimed) == (1, 0)


def test_a_dropped_token_frees_its_slot_and_abandons_its_connection(new_pool, caplog):
    pool = new_pool(max_size=1)
    fill(pool, 1)
    raw = pool.borrow().raw
    with pool.connection() as other:
        assert other is not raw
    pool.close()
    assert (raw.alive, pool.stats().reclaimed) == (True, 1)
    assert "dropped without being restored" in caplog.text


def test_a_stalled_pool_finds_a_token_that_was_dropped_in_a_cycle(new_pool, clock, monkeypatch):
    monkeypatch.setattr("greenpool.core.housekeeper._collector._not_before", 0)
    pool = new_pool(max_size=1)
    cycle = [pool.borrow()]
    cycle.append(cycle)
    gc.collect(1)  # so that only a full collection finds it
    del cycle
    waiter = spawn(pool.borrow)
    clock.skip(2, pool, pool)
    pool.restore(result(waiter))
    assert pool.stats().reclaimed == 1


@pytest.mark.allow_hub_errors
def test_a_token_comes_back_from_a_greenlet_that_died(new_pool):
    pool = new_pool(max_size=1, connect_timeout=0.2)

    def crash():
        token = pool.borrow()
        raise KeyError(token.raw)

    corpse = gevent.spawn(crash)
    corpse.join()
    eventually(lambda: pool.stats().reclaimed == 1)
    assert fill(pool, 1)


def test_collection_inside_borrow_and_restore_gives_each_slot_back_once(new_pool):
    def collect(*args):
        gc.collect(0)
        return True

    class Owner:
        def __init__(self, tidy):
            self.token, self.tidy, self.cycle = pool.borrow(), tidy, self

        def __del__(self):
            if self.tidy:
                pool.restore(self.token)

    pool = new_pool(MockMaker(connection_with(is_open=collect, reset=collect)), max_size=30)
    for number in range(20):
        Owner(tidy=number % 2)
        fill(pool, 1)
    gc.collect()
    settle()
    assert (pool.stats().reclaimed, pool.stats().borrowed) == (20, 0)
    assert len(set(fill(pool, 30))) == pool.stats().size == 30


@pytest.mark.parametrize("place", ["generator", "finalizer", "hub"])
def test_a_loan_that_ends_where_nothing_may_yield_is_reset_afterwards(new_pool, place):
    resets = []

    def reset(self, raw, error):
        gevent.sleep(0)
        resets.append(type(error))
        return True

    def rows():
        with pool.connection():
            yield

    class Owner:
        def __del__(self):
            pool.restore(self.token)

    pool = new_pool(maker := MockMaker(connection_with(reset=reset)), max_size=1)
    if place == "hub":
        gevent.get_hub().loop.run_callback(pool.restore, pool.borrow())
    else:
        if place == "generator":
            next(holder := rows())
            kept = None
        else:
            holder = Owner()
            kept = holder.token = pool.borrow()
        # Something else holds the loan's record, as an older generation does in a real program.
        kept = kept or pool._recent.loans.oldest()
        cycle = [holder]
        cycle.append(cycle)
        del cycle, holder
        gc.collect()
        assert not resets
    eventually(lambda: pool.stats().idle)
    assert resets == [GeneratorExit if place == "generator" else type(None)]
    assert (pool.stats().created, pool.stats().reclaimed) == (1, 0)
    assert_whole(pool, maker)
