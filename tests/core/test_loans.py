import gc
import traceback

import gevent
import pytest

from greenpool import BorrowTimeout, InvalidToken, PoolError, UncommittedWrites
from greenpool.locking import lock
from greenpool.testing import MockConnection, MockMaker
from tests.core.support import (
    assert_whole,
    connection_with,
    explode,
    fill,
    name_of,
    result,
    settle,
    spawn,
)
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


@pytest.fixture
def collections(monkeypatch):
    """The full collections that the pool has asked for."""
    calls, collect = [], gc.collect
    monkeypatch.setattr(gc, "collect", lambda *args: calls.append(args) or collect(*args))
    return calls


@pytest.mark.parametrize(("holder", "within"), [("ended", 3), ("waiting", 3), ("busy", 10)])
def test_a_stalled_pool_finds_a_token_dropped_in_a_cycle(simulated, new_pool, holder, within):
    def drop():
        cycle = [pool.borrow()]
        cycle.append(cycle)
        gc.collect(1)  # so that only a full collection finds it

    pool, began = new_pool(max_size=1), simulated.time
    spawn(drop).join() if holder == "ended" else drop()
    assert result(spawn(fill, pool, 1)) if holder == "busy" else fill(pool, 1)
    assert (pool.stats().reclaimed, simulated.time - began < within) == (1, True)


def test_a_pool_that_is_merely_busy_forces_no_collection(simulated, new_pool, collections):
    def call():
        with pool.connection(timeout=30):
            gevent.sleep(5)

    pool = new_pool(max_size=1)
    gevent.joinall([gevent.spawn(call) for _ in range(4)], raise_error=True)
    assert not collections


def test_one_stall_costs_one_collection_however_many_it_fails(simulated, new_pool, collections):
    pool = new_pool(max_size=1)
    with pool.connection():
        for _ in range(40):
            assert isinstance(result(spawn(pool.borrow, timeout=0.5)), BorrowTimeout)
    assert len(collections) == 1


@pytest.mark.allow_hub_errors
def test_a_token_comes_back_from_a_greenlet_that_died(simulated, new_pool):
    pool = new_pool(max_size=1)

    def crash():
        token = pool.borrow()
        raise KeyError(token.raw)

    corpse = gevent.spawn(crash)
    corpse.join()
    assert fill(pool, 1) and pool.stats().reclaimed == 1
    frames = [frame for frame, _ in traceback.walk_tb(corpse.exception.__traceback__)]
    pool.restore(frames[-1].f_locals["token"])  # the traceback is as it was
    assert (pool.stats().size, pool.stats().borrowed) == (1, 0)


def test_discard_soon_never_yields(new_pool, maker):
    pool = new_pool(max_size=1)
    token, bystander = pool.borrow(), gevent.spawn(list)
    pool.discard_soon(token)
    assert token.connection.alive and not bystander.ready()
    assert fill(pool, 1) != [token.connection]
    assert_whole(pool, maker)


def test_a_slow_close_holds_its_slot_but_not_its_caller(simulated, new_pool):
    def close(self):
        gevent.sleep(2)
        self.closes += 1

    pool = new_pool(MockMaker(connection_with(slow_close=True, close=close)), max_size=1)
    token, began = pool.borrow(), simulated.time
    pool.discard(token)
    assert simulated.time - began < 0.1
    with pool.connection():
        assert token.connection.closed


@pytest.mark.parametrize("outcome", [True, False, RuntimeError])
def test_the_next_borrower_finishes_a_reset(new_pool, outcome):
    def get_ready(self):
        gevent.sleep(0)
        return explode() if outcome is RuntimeError else outcome

    pool = new_pool(MockMaker(connection_with(get_ready=get_ready)))
    [first] = fill(pool, 1)
    first.ready = False
    assert (fill(pool, 1) == [first]) == (outcome is True)


def test_lost_writes_reach_the_caller_and_cost_no_connection(new_pool):
    def reset(self, raw, error):
        raise UncommittedWrites

    pool = new_pool(MockMaker(connection_with(reset=reset)))
    with pytest.raises(UncommittedWrites), pool.connection():
        pass
    assert pool.stats().idle == 1
    pool.discard(pool.borrow())
    assert pool.stats().closed == 1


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
        kept = kept or pool._coordinator.loans.oldest()
        cycle = [holder]
        cycle.append(cycle)
        del cycle, holder
        gc.collect()
        assert not resets
    eventually(lambda: pool.stats().idle)
    assert resets == [GeneratorExit if place == "generator" else type(None)]
    assert (pool.stats().created, pool.stats().reclaimed) == (1, 0)
    assert_whole(pool, maker)


@pytest.mark.allow_hub_errors
@pytest.mark.parametrize("wrapping", ["bare", "in a cycle"])
@pytest.mark.parametrize("handed_on", [True, False])
def test_a_failed_greenlets_token_is_lost_only_if_nobody_else_has_it(
    simulated, new_pool, handed_on, wrapping
):
    def crash(inbox):
        parcel = pool.borrow()
        if wrapping == "in a cycle":
            parcel = [parcel]
            parcel.append(parcel)
        if handed_on:
            inbox.append(parcel)
        raise KeyError

    pool, inbox = new_pool(max_size=1), []
    corpse = gevent.spawn(crash, inbox)
    corpse.join()
    assert isinstance(spawn(fill, pool, 1).get(), BorrowTimeout if handed_on else list)
    assert pool.stats().reclaimed == (not handed_on)


def test_a_restore_that_cuts_into_the_bookkeeping_is_put_off(new_pool):
    pool = new_pool(maker := MockMaker(), max_size=2)
    token = pool.borrow()
    with lock:  # as when a signal handler runs, or the pool drops the last reference to something
        pool.restore(token)
        assert pool.stats().idle == 0
    eventually(lambda: pool.stats().idle)
    assert_whole(pool, maker)


def test_a_dropped_token_is_noticed_while_an_earlier_borrows_error_is_kept(new_pool):
    pool = new_pool(maker := MockMaker(connection_with(lend=explode)))
    with pytest.raises(PoolError) as kept:
        pool.borrow()
    maker.connection_class = MockConnection
    pool.borrow()
    eventually(lambda: pool.stats().reclaimed, timeout=2)
    assert kept.value.__traceback__


def test_an_error_given_to_restore_counts_in_place_of_the_one_in_flight(new_router, maker):
    router = new_router()
    token = router.borrow("mock://origin")
    try:
        raise OSError
    except OSError:
        router.restore(token, None)
    assert maker.open == [token.connection]
    router.restore(router.borrow("mock://origin"), OSError())
    assert maker.attempts == 1 and not maker.open
