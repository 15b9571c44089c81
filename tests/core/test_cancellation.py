"""Each scene is replayed once for every step of the event loop, with an interruption at that step.

That reaches every yield point, and also every moment between a wake-up being sent and arriving.
"""

import gc
import sys
from itertools import count

import gevent
import pytest

from greenpool import ConnectError, PoolClosed, PoolError, URIPool
from greenpool.locking import lock
from greenpool.testing import MockMaker
from tests.core.simulation import is_suspended, simulation
from tests.core.support import URI, assert_whole, fill
from tests.core.witness import CONNECT_TIMEOUT, WitnessMaker


class Stage:
    """A pool whose hooks all yield, the greenlet to interrupt, and others who must not suffer."""

    def __init__(self, loop, max_borrowers):
        self.maker = maker = WitnessMaker(loop, connect_time=0.01, max_borrowers=max_borrowers)
        maker.reset_time = maker.ping_time = maker.close_time = 0.01
        self.victim = None
        self.outcome = None
        self.bystanders = []
        #: What a bystander may get in place of a connection.
        self.excusable = ()

    def open(self, **options):
        options = {"max_size": 1, "connect_timeout": CONNECT_TIMEOUT, **options}
        self.pool = URIPool(URI, self.maker, **options)
        return self.pool

    def call(self, hold=0.01, **arguments):
        token = None
        try:
            token = self.pool.borrow(**arguments)
            gevent.sleep(hold)
        finally:
            self.pool.restore(token)

    def crowd(self, hold=0.01):
        """Add enough bystanders to fill a connection."""

        def bystander():
            try:
                self.call(hold)
            except self.excusable:
                pass

        self.bystanders += [gevent.spawn(bystander) for _ in range(self.maker.max_borrowers)]

    def star(self, action, *args, **kwargs):
        def run():
            try:
                action(*args, **kwargs)
            except BaseException as error:
                self.outcome = error

        self.victim = gevent.spawn(run)

    def star_hook(self, owner, name):
        """The victim is whichever of the pool's own greenlets first calls this hook."""
        hook = getattr(owner, name)

        def noticed(*args):
            if self.victim is None:
                self.victim = gevent.getcurrent()
            return hook(*args)

        setattr(owner, name, noticed)


def cold_borrow(stage):
    stage.open()
    stage.star(stage.call)


def queued_borrow(stage):
    stage.open()
    stage.crowd()
    stage.star(stage.call)


def fresh_borrow(stage):
    fill(stage.open(), 1)
    stage.star(stage.call, fresh=True)


def borrow_past_the_dead(stage):
    fill(stage.open(), 1)[0].alive = False
    stage.star(stage.call)


def borrow_that_times_out(stage):
    stage.open()
    stage.crowd(hold=0.1)
    stage.star(stage.call, timeout=0.05)


def borrow_that_is_refused(stage):
    stage.open()
    stage.maker.error, stage.excusable = OSError, ConnectError
    stage.star(stage.call)


def borrow_whose_connect_is_late(stage):
    stage.open()
    stage.maker.connect_time = iter([1.5, *[0.01] * 9]).__next__
    stage.excusable = ConnectError
    stage.star(stage.call)


def with_block(stage):
    def use():
        with stage.pool.connection():
            gevent.sleep(0.01)

    stage.open()
    stage.star(use)


def discard(stage):
    stage.open()
    stage.star(lambda: stage.pool.discard(stage.pool.borrow()))


def restore_after_expiry(stage):
    stage.open(max_lifetime=0.5)
    stage.star(stage.call, hold=0.6)


def restore_after_shrinking(stage):
    stage.open(max_size=2)
    stage.crowd(hold=0.2)
    stage.star(stage.call, hold=0.1)
    stage.bystanders.append(gevent.spawn_later(0.05, stage.pool.resize, 1))


def restore_whose_reset_hangs(stage):
    stage.open()
    stage.maker.reset_time = 60
    stage.star(stage.call)


def restore_whose_close_hangs(stage):
    discard(stage)
    stage.maker.close_time = 60


def warm(stage):
    stage.star(stage.open(max_size=3, min_idle=2).warm)


def close(stage):
    fill(stage.open(max_size=3), 3 * stage.maker.max_borrowers)
    stage.excusable = PoolClosed
    stage.crowd(hold=0.1)
    stage.star(stage.pool.close, timeout=5)


def pools_connect(stage):
    stage.open()
    stage.excusable = ConnectError
    stage.star_hook(stage.maker, "make_connection")


def pools_late_connect(stage):
    pools_connect(stage)
    stage.maker.connect_time = iter([1.5, *[0.01] * 9]).__next__


def pools_ping(stage):
    stage.star_hook(fill(stage.open(ping_interval=0.5), 1)[0], "ping")


def pools_close(stage):
    stage.star_hook(fill(stage.open(), 1)[0], "close")
    stage.pool.retire_all()


CALLERS = [
    cold_borrow,
    queued_borrow,
    fresh_borrow,
    borrow_past_the_dead,
    borrow_that_times_out,
    borrow_that_is_refused,
    borrow_whose_connect_is_late,
    with_block,
    discard,
    restore_after_expiry,
    restore_after_shrinking,
    restore_whose_reset_hangs,
    restore_whose_close_hangs,
    warm,
    close,
]
BACKGROUND = [pools_connect, pools_late_connect, pools_ping, pools_close]


def play(scene, max_borrowers, kind, when):
    """Interrupt the victim at the steps in ``when``, and return how many it lived to see."""
    with simulation() as loop:
        stage = Stage(loop, max_borrowers)
        scene(stage)
        stage.crowd()
        steps, thrown = count(), []

        def interrupt():
            victim = stage.victim
            if victim is not None and is_suspended(victim) and next(steps) in when:
                thrown.append(kind())
                victim.throw(thrown[-1])

        loop.before_step = interrupt
        gevent.joinall(stage.bystanders, raise_error=True)
        gevent.sleep(3)
        loop.before_step = list
        if scene in CALLERS:
            assert stage.victim.dead
            if thrown:
                assert stage.outcome is thrown[-1]
            else:
                assert isinstance(stage.outcome, PoolError | None)
        check(stage.pool, stage.maker)
        return len(thrown)


def check(pool, maker):
    maker.heal()
    assert pool.stats().reclaimed == 0
    if pool.closed:
        assert (maker.open, pool.stats().size, pool.stats().borrowed) == ([], 0, 0)
    else:
        assert_whole(pool, maker)
    assert not maker.violations


@pytest.mark.parametrize("kind", [gevent.GreenletExit, gevent.Timeout])
@pytest.mark.parametrize("max_borrowers", [1, 2])
@pytest.mark.parametrize("scene", CALLERS + BACKGROUND)
def test_an_interruption_at_any_step_loses_nothing(scene, max_borrowers, kind, hub_errors):
    step = 0
    while play(scene, max_borrowers, kind, {step}):
        step += 1
    assert step > 0
    if scene is pools_close:  # it has no caller to raise to, so gevent reports the timeout
        hub_errors[:] = [text for text in hub_errors if not text.endswith(".Timeout\n")]


@pytest.mark.parametrize("max_borrowers", [1, 2])
@pytest.mark.parametrize("scene", [queued_borrow, with_block])
def test_nor_does_a_second_one_during_the_cleanup(scene, max_borrowers):
    pairs = 0
    for first in count():
        if not play(scene, max_borrowers, gevent.GreenletExit, {first}):
            break
        second = first + 1
        while play(scene, max_borrowers, gevent.GreenletExit, {first, second}) == 2:
            second += 1
            pairs += 1
    assert pairs > 0


@pytest.mark.parametrize("max_borrowers", [1, 2])
def test_a_signal_at_any_line_of_a_warm_loan_loses_no_slot(simulated, new_pool, max_borrowers):
    def trace(frame, event, arg):
        if event == "line" and next(lines) == 0:
            raise KeyboardInterrupt
        return trace

    for chosen in count():
        pool = new_pool(MockMaker(max_borrowers=max_borrowers), max_size=1)
        pool.restore(pool.borrow())
        lines, previous = count(-chosen), sys.gettrace()
        gc.disable()  # or the lines of unrelated finalizers would count
        try:
            sys.settrace(trace)
            pool.restore(pool.borrow())
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.settrace(previous)
            gc.enable()
        # A trace function, unlike a signal, can cut a ``with`` block's exit.
        while lock._is_owned():
            lock.release()
        gevent.sleep(2)
        for token in [pool.borrow(timeout=9) for _ in range(max_borrowers)]:
            pool.restore(token)
    assert chosen > 40
