import gc
import math
import weakref
from contextvars import ContextVar

import gevent
import pytest

from greenpool import BorrowTimeout, ConnectError, ConnectTimeout, Stats
from greenpool.testing import MockMaker
from tests.core.support import (
    GatedMaker,
    assert_whole,
    connection_with,
    eventually,
    fill,
    result,
    spawn,
)

pytestmark = pytest.mark.usefixtures("simulated")


def test_a_failed_connect_raises_with_its_cause_and_frees_its_slot(new_pool):
    maker = MockMaker(error=lambda: OSError("no route"))
    pool = new_pool(maker, max_size=1)
    with pytest.raises(ConnectError, match="last connect error: OSError: no route") as caught:
        pool.borrow()
    assert isinstance(caught.value.__cause__, OSError)
    assert pool.stats() == Stats(connect_failures=1)
    maker.error = None
    assert_whole(pool, maker)


def test_a_connect_that_is_in_time_runs_in_its_own_greenlet_and_is_lent(new_pool):
    runners = []
    maker = MockMaker(connect_time=lambda: runners.append(gevent.getcurrent()) or 0.005)
    with new_pool(maker).connection() as raw:
        assert maker.open == [raw]
    assert runners != [gevent.getcurrent()]


@pytest.mark.parametrize("then", ["nothing", "close", "forget"])
def test_a_late_connection_is_closed_and_never_lent(new_pool, then):
    maker = GatedMaker()
    pool = new_pool(maker, connect_timeout=0.01)
    with pytest.raises(ConnectTimeout, match=r"timed out after 0\.01 s"):
        pool.borrow()
    assert pool.stats() == Stats(connect_failures=1, connect_timeouts=1)
    if then == "close":
        pool.close()
    elif then == "forget":
        del pool
        gc.collect()
    maker.succeed()
    assert maker.connections[0].closes == 1
    if then != "forget":
        assert pool.stats() == Stats(connect_failures=1, connect_timeouts=1, late_closed=1)


@pytest.mark.parametrize("connect_timeout", [0.2, 5])
def test_a_stall_of_the_loop_does_not_make_a_connect_late(new_pool, simulated, connect_timeout):
    def steps():
        gevent.sleep(0.01)
        simulated.time += 6
        gevent.sleep(0.01)
        return 0.01

    pool = new_pool(MockMaker(connect_time=steps), connect_timeout=connect_timeout)
    fill(pool, 1)
    assert pool.stats() == Stats(size=1, idle=1, borrows=1, created=1)


def test_a_connect_times_out_on_a_loop_that_is_always_behind(new_pool, simulated):
    def hog():
        while True:
            gevent.sleep(0.001)
            simulated.time += 0.4

    job = gevent.spawn(hog)
    with pytest.raises(ConnectTimeout):
        new_pool(MockMaker(connect_time=math.inf), connect_timeout=1).borrow()
    job.kill()


@pytest.mark.parametrize(("multiplexed", "most"), [(False, 1), (True, 4)])
def test_one_failure_does_not_make_a_lone_caller_open_many(new_pool, multiplexed, most):
    maker = MockMaker(error=ConnectionRefusedError, multiplexed=multiplexed)
    pool = new_pool(maker, max_size=100)
    with pytest.raises(ConnectError):
        pool.borrow()
    maker.error, maker.connect_time, maker.attempts = None, 3, 0
    fill(pool, 1)
    assert maker.attempts <= most


@pytest.mark.parametrize("fault", [{"error": ConnectionRefusedError}, {"connect_time": math.inf}])
@pytest.mark.parametrize("draining", [False, True])
def test_a_loan_that_is_not_ending_hides_no_failure(new_pool, maker, simulated, fault, draining):
    pool = new_pool(borrow_timeout=60)
    with pool.connection() as raw:
        raw.max_borrowers = 0 if draining else 1
        vars(maker).update(fault)
        began = simulated.time
        with pytest.raises(ConnectError):
            pool.borrow()
        assert simulated.time - began < (0.1 if draining and "error" in fault else 5.01)


@pytest.mark.parametrize("fault", [{"error": ConnectionRefusedError}, {"connect_time": math.inf}])
def test_a_long_queue_outlives_failed_connects_while_loans_end(new_pool, maker, fault):
    def call():
        with pool.connection(timeout=60):
            gevent.sleep(2)

    pool = new_pool(max_size=2)
    pool.warm()
    vars(maker).update(fault)
    gevent.joinall([gevent.spawn(call) for _ in range(12)], raise_error=True)
    assert pool.stats().connect_failures > 3


def test_a_connect_sees_the_context_variables_of_its_caller(new_pool):
    tenant, seen = ContextVar("tenant"), []
    pool = new_pool(MockMaker(connect_time=lambda: seen.append(tenant.get()) or 0.1))
    gevent.joinall([gevent.spawn(lambda n: tenant.set(n) and fill(pool, 1), n) for n in "ab"])
    assert seen == ["a", "b"]


def test_a_deferred_maker_is_called_without_yielding(new_pool, maker):
    maker.deferred, maker.connection_class = True, connection_with(deferred=True)
    pool = new_pool()
    bystander = gevent.spawn(list)
    with pool.borrow() as token:
        assert not bystander.ready()
        assert not token.connect_failed(TimeoutError("slow"), 2.0)
        token.connected(0.1)
    assert pool.stats() == Stats(1, 1, borrows=1, created=1, connect_failures=1, connect_timeouts=1)
    assert "last connect error: TimeoutError: slow" in pool.describe()


def test_a_late_connect_is_ended_after_connect_grace(new_pool):
    maker = GatedMaker()
    with pytest.raises(ConnectTimeout):
        new_pool(maker, connect_timeout=0.01, connect_grace=0.02).borrow()
    assert maker.gates
    eventually(lambda: not maker.gates, timeout=0.05)
    assert not maker.connections


def test_at_most_max_size_late_connects_run_on(new_pool):
    maker = GatedMaker()
    pool = new_pool(maker, max_size=2)
    for _ in range(6):
        with pytest.raises(ConnectTimeout):
            pool.borrow(connect_timeout=0.002)
    eventually(lambda: len(maker.gates) == 2, timeout=2)
    maker.succeed()
    maker.succeed()
    assert pool.stats().late_closed == 2


@pytest.mark.parametrize("how", ["timeout", "kill"])
def test_a_connection_whose_caller_left_joins_the_pool(new_pool, how):
    maker = GatedMaker()
    pool = new_pool(maker)
    caller = spawn(pool.borrow, timeout=0.005 if how == "timeout" else 10)
    if how == "kill":
        caller.kill()
    assert isinstance(result(caller), (BorrowTimeout, gevent.GreenletExit))
    maker.succeed()
    assert pool.stats().idle == 1


def test_service_returns_after_every_slot_was_stuck_on_a_silent_server(new_pool):
    maker = MockMaker(connect_time=math.inf)
    pool = new_pool(maker, max_size=3, connect_timeout=0.2, connect_grace=0.05)
    victims = [gevent.spawn(spawn, pool.borrow) for _ in range(9)]
    eventually(lambda: maker.attempts == 3)
    maker.connect_time = 0
    assert fill(pool, 1)
    assert {type(result(victim.get())) for victim in victims} == {ConnectTimeout}
    assert_whole(pool, maker)


def test_a_stuck_connect_does_not_hold_up_a_later_caller(new_pool):
    maker = MockMaker(connect_time=math.inf)
    pool = new_pool(maker, connect_timeout=30)
    with pytest.raises(BorrowTimeout):
        pool.borrow(timeout=0.01)
    maker.connect_time = 0
    pool.restore(pool.borrow(timeout=5))
    assert pool.stats().connecting == 1


def test_an_outage_costs_few_connects_however_many_retry(new_pool):
    maker = MockMaker(error=ConnectionRefusedError)
    pool = new_pool(maker)

    def insist():
        while True:
            try:
                return fill(pool, 1)
            except ConnectError:
                pass

    callers = [gevent.spawn(insist) for _ in range(200)]
    gevent.sleep(2)
    assert 4 <= maker.attempts < 30
    maker.error = None
    assert len(gevent.joinall(callers, timeout=0.6, raise_error=True)) == 200


def test_callers_are_served_by_live_connections_while_new_ones_are_refused(new_pool, maker):
    pool = new_pool()
    with pool.connection() as raw:
        maker.error = ConnectionRefusedError
        callers = [spawn(fill, pool, 1) for _ in range(5)]
        eventually(lambda: pool.stats().connect_failures >= 2)
    assert [result(caller) for caller in callers] == [[raw]] * 5


def test_a_failure_reaches_only_those_who_were_waiting_when_it_began(new_pool):
    maker = GatedMaker()
    pool = new_pool(maker, max_size=1)
    early, late = spawn(pool.borrow), spawn(pool.borrow)
    maker.fail()
    assert isinstance(result(early), ConnectError)
    maker.succeed()
    pool.restore(result(late))
    assert pool.stats().borrows == 1


def test_each_caller_gets_its_own_error_and_the_pool_keeps_none(new_pool):
    class Refusal(Exception):
        pass

    pool = new_pool(MockMaker(error=Refusal), max_size=1)

    def fail():
        try:
            pool.borrow()
        except ConnectError as error:
            return error

    errors = [job.value for job in gevent.joinall([gevent.spawn(fail) for _ in range(3)])]
    assert len({id(error) for error in errors}) == 3
    cause = weakref.ref(errors[0].__cause__)
    del errors
    gevent.sleep(0)
    gc.collect()
    assert cause() is None


def test_one_callers_short_connect_timeout_fails_nobody_else(new_pool):
    maker = GatedMaker()
    pool = new_pool(maker, max_size=1)
    hasty, patient = spawn(pool.borrow, connect_timeout=0.01), spawn(pool.borrow)
    assert isinstance(result(hasty), ConnectTimeout)
    eventually(lambda: len(maker.gates) == 2)
    maker.succeed(1)
    pool.restore(result(patient))
    maker.succeed()
    assert (pool.stats().borrows, pool.stats().late_closed) == (1, 1)


def test_a_hasty_caller_who_waits_on_does_not_cut_every_connect_short(new_pool, maker):
    pool = new_pool(max_size=2)
    with pool.connection():
        maker.connect_time = 0.03
        pool.restore(pool.borrow(timeout=2, connect_timeout=0.002))
    assert maker.attempts == 3


@pytest.mark.parametrize("looks", [0, 1])
def test_a_server_that_drops_each_new_connection_is_not_flooded(new_pool, looks):
    def is_open(self):
        self.pings += 1
        return self.pings <= looks

    maker = MockMaker(connection_with(is_open=is_open))
    with pytest.raises((BorrowTimeout, ConnectError)):
        new_pool(maker).borrow(timeout=0.1)
    assert maker.attempts <= 12
    eventually(lambda: not maker.open)


@pytest.mark.allow_hub_errors
@pytest.mark.parametrize("signal", [KeyboardInterrupt, SystemExit])
def test_a_signal_that_lands_in_a_connect_is_no_failure_of_the_servers(new_pool, signal):
    pool = new_pool(maker := MockMaker(error=signal, connect_time=0.1), max_size=1)
    waiter = spawn(pool.borrow)
    maker.error = None
    with pytest.raises(signal):
        gevent.sleep(1)
    pool.restore(result(waiter))
    assert pool.stats().connect_failures == 0
    assert_whole(pool, maker)
