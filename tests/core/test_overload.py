"""More callers than the pool can serve, in simulated time."""

import math
from contextlib import suppress
from random import Random
from statistics import fmean

import gevent
import pytest

from greenpool import BorrowTimeout, ConnectError
from greenpool.testing import MockMaker
from tests.core.support import fill, result, spawn
from tests.core.traffic import CAPACITY, WORK, Call, Traffic

pytestmark = pytest.mark.usefixtures("simulated")
told_or_not = pytest.mark.parametrize("told", [True, False], ids=["told", "hidden"])


def goodput(traffic, load):
    """Return the share of capacity that ends well once overload has set in, and the connects."""
    traffic.run(CAPACITY * load, 8 / load)
    began, created = traffic.loop.time, traffic.pool.stats().created
    traffic.run(CAPACITY * load, 10 / load)
    ended, created = traffic.loop.time, traffic.pool.stats().created - created
    traffic.finish()
    window = [call for call in traffic.calls if call.served and began < call.ended <= ended]
    done = sum(call.ok for call in window)
    # By the calls that were drawn, since a short run's are not of the average length.
    capacity = 10 * (ended - began) / fmean(call.work for call in window)
    return done / capacity, created / done


@told_or_not
@pytest.mark.parametrize("load", [1.2, 2, 5])
@pytest.mark.parametrize("work", WORK)
def test_overload_costs_only_the_excess(simulated, new_pool, work, load, told):
    pool = new_pool(MockMaker(connect_time=0.02))
    share, connects = goodput(Traffic(simulated, pool, told=told, work=work), load)
    assert share > 0.9 and connects < 1 / 20


@told_or_not
@pytest.mark.parametrize("load", [1.2, 2, 5])
@pytest.mark.parametrize(
    "patience",
    [lambda rng: rng.choice([0.5, 1, 3]), lambda rng: rng.uniform(0.5, 1.5)],
    ids=["three", "any"],
)
def test_so_it_does_with_mixed_deadlines(simulated, new_pool, patience, load, told):
    pool = new_pool(MockMaker(connect_time=0.02))
    share, connects = goodput(Traffic(simulated, pool, told=told, patience=patience), load)
    assert share > 0.9 and connects < 1 / 20


def test_so_it_does_when_a_deadline_raises_the_callers_own_error(simulated, new_pool):
    traffic = Traffic(simulated, new_pool(), told=False)
    traffic.error = KeyError
    assert goodput(traffic, 1.2)[0] > 0.9


@told_or_not
@pytest.mark.parametrize("work", WORK)
def test_service_is_normal_soon_after_a_pause(simulated, new_pool, work, told):
    traffic = Traffic(simulated, new_pool(MockMaker(connect_time=0.3)), told=told, work=work)
    traffic.run(80, 2)
    traffic.paused_until = simulated.time + 2
    traffic.run(80, 2 + 3)
    calls = traffic.run(80, 3)
    traffic.finish()
    assert sum(call.ok for call in calls) > 0.97 * len(calls)


@told_or_not
def test_impatient_callers_never_starve_patient_ones(simulated, new_pool, told):
    def patience(rng):
        return math.inf if rng.random() < 0.1 else 1

    traffic = Traffic(simulated, new_pool(), told=told, patience=patience)
    patient = [call for call in traffic.run(CAPACITY * 5, 4) if call.patience == math.inf]
    traffic.finish()
    assert all(call.ok and call.served - call.began < 1.5 for call in patient)


@pytest.mark.parametrize("after_overload", [False, True])
def test_a_batch_with_no_deadlines_is_served_whole_and_in_order(
    simulated, new_pool, after_overload
):
    traffic = Traffic(simulated, new_pool(), told=False, work="long-tailed")
    if after_overload:
        traffic.run(CAPACITY * 3, 2)
        traffic.finish()
    batch = [Call(simulated.time, math.inf, traffic.work(traffic.rng)) for _ in range(500)]
    gevent.joinall([gevent.spawn(traffic.make, call) for call in batch], raise_error=True)
    assert all(call.ok for call in batch)
    assert sorted(batch, key=lambda call: call.served) == batch


@told_or_not
def test_nobody_is_passed_over_below_capacity(simulated, new_pool, told):
    traffic = Traffic(simulated, pool := new_pool(), told=told)
    calls = traffic.run(CAPACITY * 0.9, 10)
    traffic.finish()
    assert all(call.ok for call in calls) and not pool.stats().passed_over


@told_or_not
def test_a_load_test_is_served_strictly_in_order(simulated, new_pool, told):
    traffic = Traffic(simulated, pool := new_pool(load_test=True), told=told)
    served = [call.served for call in traffic.run(CAPACITY * 2, 3) if call.served]
    traffic.finish()
    assert served == sorted(served) and not pool.stats().passed_over


def test_a_caller_who_is_passed_over_is_reported_and_times_out(simulated, new_pool):
    def call(patience):
        with pool.connection(deadline=simulated.time + patience):
            gevent.sleep(1)

    events = []
    pool = new_pool(max_size=1, listener=events.append)
    first, hasty, patient = (spawn(call, patience) for patience in (9, 1.5, 9))
    gevent.sleep(1.2)
    assert "overloaded: 1 passed over" in pool.describe()
    assert (result(first), type(result(hasty)), result(patient)) == (None, BorrowTimeout, None)
    assert [round(event.seconds) for event in events if event.kind == "passed_over"] == [1]
    assert pool.stats().passed_over == 1 and "overloaded" not in pool.describe()


def test_no_connection_stands_idle_while_even_a_hopeless_caller_waits(simulated, new_pool):
    pool = new_pool(max_size=1)
    with pool.connection():
        waiter = spawn(lambda: pool.restore(pool.borrow(deadline=simulated.time + 5.1)))
        gevent.sleep(5)
    assert result(waiter) is None and fill(pool, 1)


def test_ordinary_errors_are_not_taken_for_deadlines(simulated, new_pool):
    def calls(number):
        for _ in range(30):
            asked.append(number)
            with suppress(KeyError), pool.connection():
                served.append(number)
                gevent.sleep(0.01)
                if rng.random() < 0.1:
                    raise KeyError

    pool, rng, asked, served = new_pool(max_size=2), Random(0), [], []
    gevent.joinall([gevent.spawn(calls, number) for number in range(30)], raise_error=True)
    assert served == asked and not pool.stats().passed_over


@pytest.mark.parametrize("latecomers", [[], ["late"]])
def test_a_batch_that_is_all_at_risk_keeps_its_order(simulated, new_pool, latecomers):
    def call(name, deadline):
        with pool.connection(deadline=deadline):
            served.append(name)

    pool, served, deadline = new_pool(max_size=1), [], simulated.time + 1.5
    with pool.connection():
        jobs = [spawn(call, number, deadline) for number in range(5)]
        gevent.sleep(1)
        jobs += [spawn(call, name, None) for name in latecomers]
    gevent.joinall(jobs)
    assert served == [*latecomers, *range(5)]
    assert pool.stats().passed_over == 5 * len(latecomers)


def test_in_a_load_test_each_failed_connect_fails_one_caller_at_once(simulated, new_pool):
    pool = new_pool(maker := MockMaker(error=ConnectionRefusedError), max_size=3, load_test=True)
    began, callers = simulated.time, [spawn(pool.borrow) for _ in range(9)]
    assert {type(result(caller)) for caller in callers} == {ConnectError}
    assert maker.attempts == 9 and simulated.time - began < 0.01
