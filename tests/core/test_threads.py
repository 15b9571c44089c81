import gc
import math
import threading
import time
import weakref

import gevent
import pytest
from gevent.threadpool import ThreadPool
from greenlet import greenlet

from greenpool import (
    BorrowTimeout,
    ConnectTimeout,
    PoolClosed,
    PoolFull,
    UncommittedWrites,
    URIPool,
)
from greenpool.core import connects
from greenpool.hubs import has_ended, post
from greenpool.hubs import spawn as spawn_in_background
from greenpool.testing import MockConnection, MockMaker
from greenpool.threads import thread_of
from tests.core.support import (
    GatedMaker,
    assert_whole,
    connection_with,
    fill,
    hang,
    result,
    settle,
    spawn,
)
from tests.support import eventually, run_python


def in_threads(count, function, *, block=False):
    """Return what ``function`` returned or raised on each thread. ``block`` stops this hub."""
    outcomes = []

    def run():
        try:
            outcomes.append(function())
        except BaseException as error:
            outcomes.append(error)

    threads = [threading.Thread(target=run, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    if not block:
        eventually(lambda: len(outcomes) == count, timeout=30)
    for thread in threads:
        thread.join(30)
    return outcomes


class Bound(MockConnection):
    """It knows which hub it may be used on."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.move()

    def move(self):
        self.hub = gevent.get_hub()


class Immovable(Bound):
    movable = False


@pytest.mark.parametrize("kind", [Bound, Immovable])
@pytest.mark.parametrize("max_borrowers", [1, 3])
def test_threads_share_the_cap_and_each_loan_is_on_its_own_hub(new_pool, max_borrowers, kind):
    maker = MockMaker(kind, max_borrowers=max_borrowers)
    pool = new_pool(maker, max_size=2)

    def calls():
        for _ in range(15):
            with pool.connection() as raw:
                gevent.sleep(0.001)
                assert raw.alive and raw.hub is gevent.get_hub()
                # Newest first, so that a connection and its replacement are not both counted.
                assert sum(not made.closed for made in maker.connections[::-1]) <= 2

    def work():
        gevent.joinall([gevent.spawn(calls) for _ in range(3)], raise_error=True)

    here = gevent.spawn(work)
    assert in_threads(4, work) == [None] * 4
    here.get()
    assert pool.stats().borrows == 225
    assert_whole(pool, maker)


def test_a_shared_connection_that_is_in_use_stays_on_its_thread(new_pool):
    pool = new_pool(MockMaker(Bound, max_borrowers=3))
    with pool.connection() as ours:
        [[theirs]] = in_threads(1, lambda: fill(pool, 1))
        assert theirs is not ours and ours.hub is gevent.get_hub()


def test_an_ended_threads_main_greenlet_is_not_freed_while_it_is_held():
    """Freezing hides the holder from greenlet's search, as a collection on another thread does."""
    source = """
        import gc, os, threading, time, weakref
        import gevent
        from greenpool import URIPool
        from greenpool.testing import MockMaker

        def run(function):
            thread = threading.Thread(target=function)
            thread.start()
            thread.join()
            time.sleep(0.05)  # greenlet cleans up after it on the main thread, a moment later

        def be_held():
            held.append(gevent.getcurrent())
            watches.append(weakref.ref(held[0]))

        run(URIPool("mock://a", MockMaker()).warm)
        held, watches = [], []
        gc.freeze()
        run(be_held)
        print(watches[0]() is not None, flush=True)
        os._exit(0)
    """
    assert run_python(source) == "True\n"


def test_gevents_threadpool_can_borrow(new_pool, maker):
    pool = new_pool(max_size=2)
    workers = ThreadPool(3)
    try:
        assert len(workers.map(lambda _: fill(pool, 1), range(12))) == 12
        assert_whole(pool, maker)
    finally:
        workers.kill()


def test_a_hub_that_is_not_running_gives_up_its_idle_connection(new_pool):
    pool = new_pool(MockMaker(Immovable), max_size=1)
    [ours] = fill(pool, 1)
    [[theirs]] = in_threads(1, lambda: fill(pool, 1), block=True)
    assert ours.closed and theirs is not ours


@pytest.mark.parametrize("block", [True, False])
@pytest.mark.parametrize("ending", ["restored", "dropped"])
def test_a_loan_that_ends_on_another_thread_frees_its_slot(new_pool, ending, block):
    pool = new_pool(MockMaker(Immovable), max_size=1)
    tokens = [pool.borrow()]
    raw = tokens[0].raw

    def elsewhere():
        pool.restore(tokens[0]) if ending == "restored" else tokens.clear()
        return fill(pool, 1)

    [[theirs]] = in_threads(1, elsewhere, block=block)
    assert theirs is not raw
    assert len(fill(pool, 1)) == 1
    assert (raw.closes, pool.stats().reclaimed) == ((1, 0) if ending == "restored" else (0, 1))


def test_what_an_ended_thread_left_is_closed_if_it_cannot_move(new_pool):
    pool = new_pool(maker := MockMaker(Immovable))
    in_threads(1, lambda: fill(pool, 3))
    assert (maker.open, pool.stats().borrows) == ([], 3)
    assert_whole(pool, maker)


def test_a_thread_that_ends_in_mid_connect_loses_no_slot(new_pool, maker):
    maker.connect_time = 3600
    pool = new_pool(max_size=1, connect_timeout=60, hold_warning=0.1)
    [error] = in_threads(1, lambda: pool.borrow(timeout=0.01))
    assert isinstance(error, BorrowTimeout)
    maker.connect_time = 0
    assert len(fill(pool, 1)) == 1
    assert_whole(pool, maker)


def test_a_thread_that_ends_in_mid_ping_loses_no_slot(new_pool):
    pinging = []
    maker = MockMaker(connection_with(ping=lambda self: pinging.append(self) or hang()))
    pool = new_pool(maker, max_size=1, connect_timeout=60, ping_interval=0.01)
    assert in_threads(1, lambda: fill(pool, 1) and eventually(lambda: pinging)) == [pinging]
    with pool.connection() as raw:
        assert maker.open == [raw] != pinging


def test_a_hub_that_stops_running_in_mid_connect_loses_its_slot(new_pool):
    maker = GatedMaker()
    pool = new_pool(maker, max_size=1)
    caller = gevent.spawn(pool.borrow, connect_timeout=60)
    eventually(lambda: maker.gates)
    caller.kill()
    maker.make_connection = MockMaker().make_connection
    [[theirs]] = in_threads(1, lambda: fill(pool, 1), block=True)
    maker.succeed()
    eventually(lambda: pool.stats().late_closed == 1)
    assert maker.connections[0].closed and theirs is not maker.connections[0]
    assert not pool.stats().connect_failures


def test_the_connect_of_a_caller_whose_hub_has_stopped_is_timed_out_by_another(new_pool):
    def watch():
        return eventually(lambda: pool.resize(1) or pool.stats().connect_timeouts)

    pool = new_pool(maker := GatedMaker(), max_size=1, connect_timeout=0.3)
    caller = spawn(pool.borrow)
    assert maker.gates and in_threads(1, watch, block=True) == [1]
    assert isinstance(caller.get(), ConnectTimeout)
    maker.fail()


def test_a_lone_greenlet_that_borrows_twice_times_out(new_pool):
    pool = new_pool(max_size=1)

    def twice():
        with pool.connection():
            pool.borrow(timeout=0.02)

    assert [type(error) for error in in_threads(1, twice)] == [BorrowTimeout]


def test_a_full_pool_is_full_for_every_thread(new_pool):
    pool = new_pool(max_size=1, max_waiters=0)
    with pool.connection():
        assert [type(error) for error in in_threads(1, pool.borrow)] == [PoolFull]


def test_any_thread_can_close_the_pool(new_pool, maker):
    pool = new_pool()
    fill(pool, 3)
    assert in_threads(1, pool.close, block=True) == [None]
    assert not maker.open


def test_reset_is_told_of_the_error_that_ended_a_loan_on_another_thread(new_pool):
    seen = []
    pool = new_pool(MockMaker(connection_with(reset=lambda self, raw, error: seen.append(error))))
    token = pool.borrow()

    def fail():
        with token:
            raise KeyError

    errors = in_threads(1, fail, block=True)
    assert eventually(lambda: seen) == errors


def test_a_pool_that_a_thread_dropped_as_it_ended_is_closed_by_another(new_pool, maker):
    def use_and_drop():
        fill(URIPool("mock://brief", maker), 1)

    in_threads(1, use_and_drop, block=True)
    gc.collect()
    eventually(lambda: fill(new_pool(MockMaker()), 1) and not maker.open)


def test_a_shared_connection_that_an_ended_thread_dropped_is_let_go(new_pool):
    pool = new_pool(maker := MockMaker(Immovable, max_borrowers=5), max_size=1)
    in_threads(1, lambda: bool(pool.borrow()), block=True)
    abandoned = weakref.ref(maker.connections.pop())
    eventually(lambda: fill(pool, 1) and gc.collect() >= 0 and abandoned() is None)


@pytest.mark.parametrize("block", [True, False])
def test_an_idle_connection_goes_to_whichever_thread_needs_it(new_pool, block):
    def use():
        with pool.connection() as raw:
            return raw.hub is gevent.get_hub()

    pool = new_pool(maker := MockMaker(Bound))
    for _ in range(3):
        assert use() and in_threads(1, use, block=block) == [True]
    assert maker.attempts == 1


def test_a_loan_outlives_its_thread_and_is_reset_where_it_ends(new_pool):
    def reset(self, raw, error):
        seen.append(self.hub)
        return True

    seen = []
    pool = new_pool(MockMaker(type("Custom", (Bound,), {"reset": reset})))
    [token] = in_threads(1, pool.borrow, block=True)
    pool.restore(token)
    assert (seen, pool.stats().idle) == ([gevent.get_hub()], 1)


def test_threads_are_served_in_the_order_that_they_asked(new_pool, maker):
    def call(number):
        with pool.connection():
            served.append(number)

    pool, served = new_pool(max_size=1), []
    threads = [threading.Thread(target=call, args=(number,)) for number in range(12)]
    with pool.connection():
        for number, thread in enumerate(threads, 1):
            thread.start()
            eventually(lambda count=number: pool.stats().waiting == count)
    call("the one who restored it")
    for thread in threads:
        thread.join()
    assert served == [*range(12), "the one who restored it"]
    assert maker.attempts == 1


def test_a_thread_gets_its_own_idle_connection_before_a_newer_one(new_pool):
    pool = new_pool()
    own = pool.borrow()
    other = pool.borrow()
    pool.restore(own)
    in_threads(1, lambda: pool.restore(other))
    with pool.borrow() as token:
        assert pool.stats().idle == 1 and token.connection is own.connection


def test_a_hub_resumes_its_rounds_though_a_resting_one_woke_the_pool(new_pool, maker):
    pool = new_pool(idle_timeout=0.05)
    fill(pool, 1)
    eventually(lambda: not maker.open and pool._coordinator.schedule.next_round == math.inf)
    borrowed, finished = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (fill(pool, 1), borrowed.set(), finished.wait(30)))
    thread.start()
    try:
        assert borrowed.wait(30)
        fill(pool, 1)
        eventually(lambda: not maker.open)
    finally:
        finished.set()
        thread.join(30)


def test_waking_a_waiter_from_another_thread_leaves_the_count_of_its_loop_alone(new_pool):
    """The loop changes that count without the GIL, so a second writer would corrupt it."""
    pool = new_pool(max_size=1)
    token, waiter = pool.borrow(), spawn(pool.borrow)
    eventually(lambda: pool.stats().waiting)
    loop = gevent.get_hub().loop
    watchers = loop.activecnt
    assert in_threads(1, lambda: pool.restore(token), block=True) == [None]
    assert (loop.activecnt, pool.stats().waiting) == (watchers, 0)
    pool.restore(result(waiter))


def test_what_is_posted_to_an_ending_thread_is_either_done_or_refused():
    def post_from_elsewhere(hub, name):
        [accepted[name]] = in_threads(1, lambda: post(hub, done.append, name), block=True)

    def run():
        def destroy(destroy_loop):
            post_from_elsewhere(hub, "too late")
            type(hub).destroy(hub, destroy_loop)

        thread_of(hub := gevent.get_hub())
        hub.destroy = destroy
        post_from_elsewhere(hub, "in time")

    accepted, done = {}, []
    assert in_threads(1, run, block=True) == [None]
    assert (accepted, done) == ({"in time": True, "too late": False}, ["in time"])


def test_a_thread_that_destroyed_its_own_hub_is_still_wound_up():
    class User:
        def leave_hub(self, hub, *, for_good):
            if not for_good:
                spawn_in_background(done.append, True)

    def run():
        thread_of(gevent.get_hub()).users.add(user)
        gevent.sleep(0.001)
        gevent.get_hub().destroy(destroy_loop=True)

    user, done = User(), []
    assert in_threads(1, run, block=True) == [None]
    assert done == [True]


@pytest.mark.parametrize("loop", ["libev-cext", "libuv"])
def test_greenlets_that_never_finish_do_not_keep_their_thread_from_ending(loop):
    source = """
        import os, sys, threading
        os.environ["GEVENT_LOOP"] = sys.argv[1]
        import gevent, gevent.socket
        from greenpool import URIPool
        from greenpool.testing import MockMaker

        def poll(seconds):
            while True:
                gevent.sleep(seconds)

        def listen():
            ours, theirs = gevent.socket.socketpair()
            ours.recv(1)

        def work():
            for chore, *args in (poll, 0), (poll, 0.001), (poll, 3600), (listen,):
                gevent.spawn(chore, *args)
            with pool.connection():
                gevent.sleep(0.005)

        pool = URIPool("mock://a", MockMaker())
        for _ in range(10):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
        print(pool.stats().borrows)
    """
    assert run_python(source, loop, timeout=30) == "10\n"


@pytest.mark.parametrize("loop", ["libev-cext", "libuv"])
def test_a_worker_of_gevents_that_ends_kills_its_borrowers(loop):
    source = """
        import os, sys
        os.environ["GEVENT_LOOP"] = sys.argv[1]
        import gevent
        from gevent.event import Event
        from gevent.threadpool import ThreadPool
        from greenpool import URIPool
        from greenpool.testing import MockMaker

        def hold(holding):
            with pool.borrow():
                holding.set()
                gevent.sleep(3600)

        def work():
            gevent.spawn(hold, holding := Event())
            holding.wait()

        pool = URIPool("mock://a", MockMaker(), max_size=1, borrow_timeout=10)
        workers = ThreadPool(1)
        workers.apply(work)
        workers.kill()
        with pool.borrow():
            print(pool.stats().reclaimed)
    """
    assert run_python(source, loop, timeout=30) == "0\n"


def test_a_thread_on_libuv_ends_quietly_at_any_point_of_its_loops_turn():
    source = """
        import os, sys, threading
        os.environ["GEVENT_LOOP"] = "libuv"
        import gevent
        from greenpool import URIPool
        from greenpool.testing import MockMaker

        def poll():
            while True:
                gevent.sleep(0)

        def work(turns):
            pool.restore(pool.borrow())
            for _ in range(30):
                gevent.spawn(poll)
            for _ in range(turns):
                gevent.sleep(0)

        sys.stderr = sys.stdout
        sys.setswitchinterval(1e-6)  # which is also how long the loop runs callbacks at a stretch
        pool = URIPool("mock://a", MockMaker())
        for turns in range(100):
            thread = threading.Thread(target=work, args=[turns])
            thread.start()
            thread.join()
    """
    assert run_python(source) == ""


def test_a_waiting_thread_is_woken_as_soon_as_it_is_served(new_pool):
    pool = new_pool(max_size=1, borrow_timeout=60)
    token = pool.borrow()
    # With no alarm left to stir its hub, only the wake-up itself can.
    waiter = threading.Thread(target=fill, args=(pool, 1), daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("greenpool.hubs.Alarm.ring_within", lambda *_: None)
        waiter.start()
        eventually(lambda: pool.stats().waiting)
        gevent.sleep(0.05)
        pool.restore(token)
        waiter.join(10)
    assert not waiter.is_alive()


def test_a_thread_sees_its_own_connect_through(new_pool, monkeypatch):
    monkeypatch.setattr("greenpool.core.waiters.OWN_CONNECT_TIME", 60)
    maker, gate = MockMaker(), threading.Event()
    pool = new_pool(maker)
    token = pool.borrow()
    maker.connect_time = lambda: eventually(gate.is_set) and 0
    job = gevent.spawn(in_threads, 1, lambda: fill(pool, 1))
    eventually(lambda: maker.attempts == 2)
    pool.restore(token)
    gate.set()
    assert job.get() == [maker.connections[1:]]


@pytest.mark.parametrize("max_borrowers", [1, 100])
def test_a_busy_hub_cannot_keep_an_immovable_connection_from_another(new_pool, max_borrowers):
    def hog():
        while not done:
            with pool.connection():
                gevent.sleep(0.003)

    done = False
    pool = new_pool(MockMaker(Immovable, max_borrowers=max_borrowers), max_size=1)
    hogs = [gevent.spawn_later(number / 1000, hog) for number in range(5)]
    eventually(lambda: pool.stats().borrows > 10)
    [outcome] = in_threads(1, lambda: fill(pool, 1))
    done = True
    gevent.joinall(hogs, raise_error=True)
    assert isinstance(outcome, list)


def test_a_connection_is_not_lent_after_its_idle_timeout_though_no_hub_ran(new_pool, clock):
    pool = new_pool()
    [stale] = fill(pool, 1)
    clock.skipped += 51
    with pool.connection() as raw:
        assert raw is not stale


def test_greenlets_that_an_ended_thread_left_unfinished_give_their_loans_back(new_pool, maker):
    def hold():
        with pool.connection():
            hang()

    def leave_them():
        for _ in range(3):
            gevent.spawn(hold)
        eventually(lambda: pool.stats().borrowed == pool.stats().waiting * 2 == 2)

    pool = new_pool(max_size=2)
    assert in_threads(1, leave_them, block=True) == [None]
    assert_whole(pool, maker)


def test_the_listener_hears_of_a_thread_that_never_ran_its_hub(new_pool):
    kinds = []
    pool = new_pool(listener=lambda event: kinds.append(event.kind))
    pool.warm()
    eventually(lambda: kinds)
    in_threads(1, lambda: fill(pool, 1), block=True)
    assert kinds == ["connected", "borrowed", "restored"]


THREAD_FOR_EACH_CALL = """
    import gc, os, sys, threading
    import gevent
    from greenpool import URIPool
    from greenpool.testing import MockMaker

    pool = URIPool("mock://a", maker := MockMaker(connect_time=0.001), listener=id)
    errors = []

    local = threading.local()

    class Tidy:
        def __del__(self):
            pool.resize(10)

    def call():
        with pool.connection():
            gevent.sleep(0.001)
        if sys.argv[1] == "finalizer":  # which needs a hub when the thread's own has gone
            local.tidy = Tidy()
        if sys.argv[1] == "traceback":  # which holds the thread's frames until after its end
            try:
                raise KeyError
            except KeyError as error:
                errors[:] = [error]

    def after(count):
        for _ in range(count):
            thread = threading.Thread(target=call)
            thread.start()
            thread.join()
        gc.collect()
        hubs = sum(isinstance(thing, gevent.hub.Hub) for thing in gc.get_objects())
        return len(os.listdir("/dev/fd")), hubs, sys.getallocatedblocks()

    before, now = after(50), after(200)
    assert now[0] <= before[0] + (15 if sys.argv[1] == "finalizer" else 3), (before, now)
    assert sys.argv[1] == "finalizer" or now[1] <= 3, (before, now)
    assert sys.argv[1] != "plain" or now[2] < before[2] + 150, (before, now)
    assert maker.attempts == 1
"""


@pytest.mark.parametrize("ending", ["plain", "traceback", "finalizer"])
def test_a_thread_that_ends_leaves_no_descriptor_and_no_memory(ending):
    run_python(THREAD_FOR_EACH_CALL, ending)


@pytest.mark.parametrize("errand", ["restore", "retire_all", "borrow when closed"])
def test_a_thread_that_gets_no_loan_has_its_hub_destroyed_too(new_pool, errand):
    def run():
        if errand == "restore":
            pool.restore(token)
        elif errand == "retire_all":
            pool.retire_all()
        else:
            with pytest.raises(PoolClosed):
                pool.borrow()
        return gevent.get_hub()

    pool = new_pool()
    with pool.borrow() as token:
        if errand == "borrow when closed":
            pool.close()
        [hub] = in_threads(1, run, block=True)
    assert hub.loop is None


def test_a_collection_on_another_thread_does_not_put_off_a_restore(new_pool):
    def reset(self, raw, error):
        raise UncommittedWrites

    class Slow:
        def __del__(self):
            began.set()
            finish.wait(10)

    def collect():
        cycle = [Slow()]
        cycle.append(cycle)
        del cycle
        gc.collect(1)

    pool = new_pool(MockMaker(connection_with(reset=reset)))
    token, began, finish = pool.borrow(), threading.Event(), threading.Event()
    (thread := threading.Thread(target=collect)).start()
    try:
        assert began.wait(10)
        with pytest.raises(UncommittedWrites):
            pool.restore(token)
    finally:
        finish.set()
        thread.join()


def test_a_thread_whose_connect_is_stuck_takes_an_idle_connection_in_time(new_pool, monkeypatch):
    monkeypatch.setattr("greenpool.core.waiters.OWN_CONNECT_TIME", 60)
    monkeypatch.setattr("greenpool.threads.TIME_TO_FINISH", 0)
    pool = new_pool(maker := MockMaker(), connect_timeout=60, borrow_timeout=0.8)
    with pool.connection() as raw:
        maker.connect_time = 3600
        job = gevent.spawn(in_threads, 1, lambda: fill(pool, 1))
        eventually(lambda: maker.attempts == 2)
    assert job.get() == [[raw]]


def test_each_running_hub_pings_the_connections_that_cannot_leave_it(new_pool, clock):
    pool = new_pool(MockMaker(Immovable), ping_interval=10)
    [ours] = fill(pool, 1)

    def make_the_rounds():
        fill(pool, 1)
        clock.skip(11, pool)

    in_threads(1, make_the_rounds, block=True)
    clock.skipped -= 0.5  # so that this hub's own round is not yet due
    gevent.sleep(0.001)  # the loop takes in other threads' calls only when it polls
    settle()
    assert ours.pings == 1


@pytest.mark.parametrize("hook", ["ping", "close"])
def test_a_hub_that_stops_running_in_mid_hook_loses_its_slot(new_pool, clock, hook):
    def stall(self):
        if not stalled:
            stalled.append(self)
            gevent.sleep(0.01)
        return True

    def elsewhere():
        for _ in range(8):
            clock.skip(1, pool)
        return fill(pool, 1)

    stalled = []
    maker = MockMaker(connection_with(slow_close=True, **{hook: stall}))
    pool = new_pool(maker, max_size=1, connect_timeout=5, ping_interval=10, borrow_timeout=2)
    pool.discard(pool.borrow()) if hook == "close" else fill(pool, 1)
    clock.skip(11 if hook == "ping" else 0, pool)
    [[theirs]] = in_threads(1, elsewhere, block=True)
    assert stalled == maker.connections[:1] != [theirs]


def test_a_stall_of_the_whole_process_does_not_make_another_threads_connect_late(new_pool, clock):
    pool = new_pool(maker := GatedMaker(), connect_timeout=5)
    caller = gevent.spawn(fill, pool, 1)
    eventually(lambda: maker.gates)
    in_threads(1, lambda: clock.skip(6, pool), block=True)
    maker.succeed()
    assert caller.get() == maker.connections


def test_a_connect_may_begin_before_the_thread_that_started_it_goes_on(new_pool, monkeypatch):
    def post_and_dawdle(*args):
        post(*args)
        time.sleep(0.1)

    monkeypatch.setattr(connects, "post", post_and_dawdle)
    pool = new_pool(maker := MockMaker(), max_size=1, borrow_timeout=3)
    token = pool.borrow()
    job = gevent.spawn(in_threads, 1, lambda: fill(pool, 1))
    eventually(lambda: pool.stats().waiting)
    pool.discard(token)
    assert job.get() == [maker.connections[1:]]


def test_a_greenlet_that_borrows_while_its_thread_is_ending_keeps_no_loan(new_pool, maker):
    def hold(turns):
        for _ in range(turns):
            gevent.sleep(0)
        with pool.connection():
            hang()

    def leave_them():
        gevent.spawn(hold, 0)
        eventually(lambda: pool.stats().borrowed)
        for turns in range(8):
            gevent.spawn(hold, turns)

    pool = new_pool(max_size=9)
    fill(pool, 9)
    assert in_threads(1, leave_them, block=True) == [None]
    assert_whole(pool, maker)


def test_threads_that_have_waited_long_take_turns_on_one_shared_connection(new_pool, monkeypatch):
    monkeypatch.setattr("greenpool.core.dispatcher.MAX_OVERTAKING", 0)
    pool = new_pool(maker := MockMaker(Immovable, max_borrowers=5), max_size=1, borrow_timeout=3)
    with pool.connection():
        pool.retire_all()
        job = gevent.spawn(in_threads, 3, lambda: len(fill(pool, 1)))
        eventually(lambda: pool.stats().waiting == 3)
    assert (job.get(), maker.attempts) == ([1, 1, 1], 4)


def test_a_hub_outlives_the_greenlet_that_made_it(new_pool):
    def run():
        greenlet(fill).switch(pool, 1)
        in_threads(1, lambda: fill(pool, 1), block=True)
        return bool(gevent.get_hub().loop.ptr) and not has_ended(gevent.get_hub())

    pool = new_pool()
    fill(pool, 1)
    assert in_threads(1, run) == [True]


CLOSED_WHILE_WATCHED = """
    import socket, sys, threading
    import gevent
    from greenpool import URIPool
    from greenpool.testing import MockConnection, MockMaker

    ours, theirs = socket.socketpair()

    class Watchable(MockConnection):
        reports_death = False
        fileno, close = ours.fileno, ours.close

    def close_when_told():
        gevent.sleep(0)  # so that its hub does not take the descriptor's number afterwards
        told.wait()
        pool.close()

    told = threading.Event()
    (thread := threading.Thread(target=close_when_told, daemon=True)).start()
    pool = URIPool("mock://a", MockMaker(Watchable))
    pool.warm()
    pool.resize(2)  # a round with no borrow, after which the pool is dormant
    assert pool._coordinator.schedule.watchers
    gevent.sleep(float(sys.argv[1]))
    told.set()
    thread.join()
    assert ours.fileno() == -1
    gevent.sleep(0.001)
"""


@pytest.mark.parametrize("running_for", ["0", "0.001"])
def test_a_thread_can_close_a_connection_that_a_resting_hub_watches(running_for, monkeypatch):
    """libev aborts if it is asked to watch a descriptor that has been closed."""
    monkeypatch.setenv("GEVENT_LOOP", "libev-cext")
    run_python(CLOSED_WHILE_WATCHED, running_for)


DUE_AS_THE_THREAD_ENDS = """
    import threading, time
    import gevent
    from greenpool import URIPool
    from greenpool.testing import MockMaker

    def late():
        gevent.sleep(0.02)
        asked.append(True)
        with pool.connection():
            gevent.sleep(60)

    def run():
        pool.restore(pool.borrow())
        gevent.sleep(0.001)
        gevent.spawn(late)
        gevent.spawn(time.sleep, 0.05)  # after which both timers are due in one turn of the loop
        gevent.sleep(0.001)

    pool, asked = URIPool("mock://a", MockMaker()), []
    pool.warm()
    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(5)
    assert asked and not thread.is_alive()
    assert (pool.stats().borrowed, pool.stats().waiting) == (0, 0)
"""


@pytest.mark.parametrize("loop", ["libev-cext", "libuv"])
def test_a_greenlet_that_runs_while_its_hub_is_destroyed_gets_no_loan(loop, monkeypatch):
    monkeypatch.setenv("GEVENT_LOOP", loop)
    run_python(DUE_AS_THE_THREAD_ENDS)
