"""Random sequences of every operation, with time passing and connections dying in between.

For a longer search: ``STATE_MACHINE_EXAMPLES=20000 pytest --timeout=0`` on this file.
"""

import gc
import math
import os
from collections import Counter
from contextlib import ExitStack
from dataclasses import astuple, dataclass

import gevent
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from hypothesis.strategies import booleans, integers, sampled_from

from greenpool import (
    BorrowTimeout,
    ConnectError,
    InvalidToken,
    PoolClosed,
    PoolError,
    PoolFull,
    URIPool,
)
from tests.core.simulation import is_suspended, simulation
from tests.core.support import URI, assert_whole
from tests.core.witness import CONNECT_TIMEOUT, WitnessMaker

HASTY = 0.3
GRACE, BORROW_TIMEOUT, IDLE_TIMEOUT, LIFETIME = 2, 4, 6, 12
#: How long background work may take to notice something: a poll, and a round.
NOTICE = 3.1

picks = integers(0, 7)
sizes = integers(1, 3)
hook_times = sampled_from([0, 0, 0.05, math.inf])
#: Whether the pool comes to rest after an operation, or the next one finds it in mid-stride.
rests = sampled_from([True, True, False])


def pick(items, index):
    return items[index % len(items)]


@dataclass(eq=False)
class Caller:
    number: int
    since: float
    deadline: float
    fresh: bool
    failures_before: int
    #: The connection that it was being handed may have been lost, so others may overtake it.
    unlucky: bool = False


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.exits = ExitStack()
        self.loop = self.exits.enter_context(simulation())
        self.pool = None
        self.callers = {}
        self.jobs, self.refusals = [], []
        self.tokens, self.spent, self.errors = [], [], []
        self.asked = self.served = self.dropped = 0
        self.last_served = -1
        self.events = Counter()
        self.counters = (0,) * 9
        #: Things that must not stay true for long, and when each became so.
        self.pending = {}

    @initialize(
        max_size=sizes,
        min_idle=sampled_from([0, 0, 1]),
        max_borrowers=sampled_from([1, 1, 2]),
        max_waiters=sampled_from([None, None, 0, 2]),
        ping_interval=sampled_from([None, None, 1.5]),
        hasty=booleans(),
    )
    def open(self, max_borrowers, hasty, **options):
        self.maker = WitnessMaker(self.loop, max_borrowers=max_borrowers)
        self.maker.before_connect = self.a_connect_is_allowed
        self.expect = self.maker.expect
        self.options = options
        self.shortest_connect = HASTY if hasty else CONNECT_TIMEOUT
        #: The highest ``max_size`` since the pool was last at rest, and the highest ever.
        self.cap = self.peak = options["max_size"]
        self.pool = URIPool(
            URI,
            self.maker,
            connect_timeout=CONNECT_TIMEOUT,
            connect_grace=GRACE,
            borrow_timeout=BORROW_TIMEOUT,
            idle_timeout=IDLE_TIMEOUT,
            max_lifetime=LIFETIME,
            listener=lambda event: self.events.update([event.kind]),
            **options,
        )
        self.loop.before_step = self.nothing_is_put_off

    # What callers do.

    @rule(
        count=sizes,
        timeout=sampled_from([None, None, 0, 0.4]),
        hasty=booleans(),
        fresh=sampled_from([False, False, False, True]),
        rest=rests,
    )
    def borrow(self, count, timeout, hasty, fresh, rest):
        for _ in range(count):
            self.start(self.call, timeout, self.shortest_connect if hasty else None, fresh)
        self.proceed(rest)

    @precondition(lambda self: self.tokens)
    @rule(index=picks, how=sampled_from(["restore", "restore", "fail", "discard"]), rest=rests)
    def end_a_loan(self, index, how, rest):
        self.tokens.remove(token := pick(self.tokens, index))
        self.start(self.end, token, how)
        self.proceed(rest)

    @precondition(lambda self: self.tokens)
    @rule(index=picks, rest=rests)
    def drop_a_token(self, index, rest):
        connection = self.tokens.pop(index % len(self.tokens)).connection
        connection.users -= 1
        if not connection.multiplexed:
            connection.abandoned, connection.ban = True, "its token was dropped"
        self.dropped += 1
        self.proceed(rest)

    @precondition(lambda self: self.spent)
    @rule(index=picks)
    def misuse_a_token(self, index):
        token, before = pick(self.spent, index), self.pool.stats()
        self.pool.restore(token)
        self.pool.discard(token)
        with pytest.raises(InvalidToken):
            _ = token.raw
        assert self.pool.stats() == before

    @precondition(lambda self: any(map(is_suspended, self.jobs)))
    @rule(index=picks, kind=sampled_from([gevent.GreenletExit, gevent.Timeout]), rest=rests)
    def interrupt(self, index, kind, rest):
        job = pick(list(filter(is_suspended, self.jobs)), index)

        def throw():
            job.interruption = kind()
            job.throw(job.interruption)

        self.loop.run_callback(throw)
        self.loop.ready.rotate()  # it overtakes any wake-up that is on its way
        self.proceed(rest)

    @rule(max_size=sizes, rest=rests)
    def resize(self, max_size, rest):
        self.cap, self.peak = max(self.cap, max_size), max(self.peak, max_size)
        self.pool.resize(max_size)
        self.upheaval()
        self.proceed(rest)

    @rule(what=sampled_from(["warm", "warm", "retire_all", "retire_all", "close"]), rest=rests)
    def manage(self, what, rest):
        if what == "retire_all":
            for connection in self.maker.connections:
                connection.ban = "it was retired"
            self.pool.retire_all()
            self.upheaval()
        elif what == "warm":
            self.start(self.warm)
        elif self.asked > 10:  # little can happen afterwards
            self.start(self.close)
        self.proceed(rest)

    # What the world does.

    @rule(seconds=sampled_from([0.02, 0.1, 0.3, 0.7, 1.2, 3.5, 7]))
    def pass_time(self, seconds):
        self.proceed(rest=True)
        gevent.sleep(seconds)
        self.proceed(rest=True)

    @rule(
        seconds=sampled_from([0, 0.1, 0.6, 1.4, math.inf]),
        error=sampled_from([None, None, ConnectionRefusedError]),
    )
    def change_the_server(self, seconds, error):
        self.maker.connect_time, self.maker.error = seconds, error

    @rule(reset=hook_times, ping=hook_times, close=hook_times)
    def change_the_hooks(self, reset, ping, close):
        self.maker.reset_time, self.maker.ping_time, self.maker.close_time = reset, ping, close

    @precondition(lambda self: self.maker.open)
    @rule(index=picks, how=sampled_from(["loudly", "silently", "limit"]), limit=integers(0, 2))
    def harm_a_connection(self, index, how, limit):
        connection = pick(self.maker.open, index)
        if how == "loudly":
            connection.die()
        elif how == "silently":
            connection.alive = False
        elif connection.multiplexed:
            connection.max_borrowers = limit
            connection.changed()
        self.upheaval()

    # The greenlets that the operations run in.

    def start(self, action, *args):
        def run():
            try:
                action(*args)
            except BaseException as error:
                self.expect(error is job.interruption, f"{action.__name__} raised {error!r}")
            else:
                self.expect(job.interruption is None, "an interruption was swallowed")

        job = gevent.spawn(run)
        job.interruption = None
        self.jobs.append(job)

    def call(self, timeout, connect_timeout, fresh):
        now = self.loop.time
        deadline = now + (BORROW_TIMEOUT if timeout is None else timeout)
        caller = Caller(self.asked, now, deadline, fresh, self.pool.stats().connect_failures)
        self.asked += 1
        self.callers[caller] = None
        try:
            token = self.pool.borrow(timeout=timeout, connect_timeout=connect_timeout, fresh=fresh)
        except PoolError as error:
            self.judge(caller, error)
            return
        finally:
            del self.callers[caller]
        connection = token.connection
        self.expect(not self.pool.closed, "a closed pool lent")
        self.expect(self.loop.time - connection.made < LIFETIME + 0.001, "an expired one was lent")
        if fresh and not connection.multiplexed:
            self.expect(connection.made >= now, "a fresh borrow got an old connection")
        if not fresh:
            self.last_served = max(self.last_served, caller.number)
        self.served += 1
        self.tokens.append(token)

    def judge(self, caller, error):
        justified = {
            BorrowTimeout: self.loop.time >= caller.deadline,
            PoolClosed: self.pool.closed,
            PoolFull: self.options["max_waiters"] is not None,
            ConnectError: self.pool.stats().connect_failures > caller.failures_before,
        }
        self.expect(any(isinstance(error, k) and ok for k, ok in justified.items()), repr(error))
        self.expect(error not in self.errors, "two callers got the same exception object")
        self.errors.append(error.with_traceback(None))

    def end(self, token, how):
        if how != "restore" or self.maker.reset_time:
            self.upheaval()
        if how == "fail":
            try:
                raise KeyError
            except KeyError:
                self.pool.restore(token)
            self.expect(token.connection.ban, "reset was not told of the exception")
        elif how == "discard":
            token.connection.ban = "it was discarded"
            self.pool.discard(token)
        else:
            self.pool.restore(token)
        self.spent.append(token)

    def warm(self):
        try:
            self.pool.warm()
        except PoolError as error:
            self.errors.append(error.with_traceback(None))

    def close(self):
        self.pool.close(timeout=0.5)

    def upheaval(self):
        """Note that a connection may be lost on its way to a waiter."""
        if self.loop.ready or not all(connection.alive for connection in self.maker.open):
            for caller in self.callers:
                caller.unlucky = True

    def proceed(self, rest):
        if rest:
            self.loop.drain()
            self.check_at_rest()
            self.cap = self.pool.max_size
        else:
            gevent.sleep(0)

    # The promises. Those about a single connection are checked by the connection itself.

    def holding_slots(self, late_after):
        """Count connections and connects, but none that took longer than ``late_after``."""
        made = [c for c in self.maker.connections if not (c.gone or c.abandoned)]
        return sum(c.was_lent or c.made - c.began < late_after for c in made) + sum(
            self.loop.time - began < late_after for began in self.maker.running.values()
        )

    def a_connect_is_allowed(self):
        self.expect(self.holding_slots(self.shortest_connect - 0.001) < self.cap, "over the cap")
        if not self.maker.error:
            self.refusals.clear()
            return
        self.refusals.append(self.loop.time)
        recent = sum(self.loop.time - when < 0.5 for when in self.refusals)
        self.expect(recent < 20, "a server that refuses was flooded")

    def nothing_is_put_off(self):
        now, maker, stats = self.loop.time, self.maker, self.pool.stats()
        limits = {("a caller outstayed its timeout", c): c.deadline - c.since for c in self.callers}
        for connect in maker.running:
            limits["a connect outlived its grace", connect] = CONNECT_TIMEOUT + GRACE
        for connection in maker.connections:
            if connection.closed and not connection.gone:
                limits["a close was not cut short", connection] = CONNECT_TIMEOUT
            elif not (connection.closed or connection.users or connection.abandoned):
                if connection.ban or self.pool.closed:
                    limits["a retired connection stayed open", connection] = 0
                if connection.made + LIFETIME < now:
                    limits["an expired connection stayed open", connection] = NOTICE
        room = self.holding_slots(CONNECT_TIMEOUT + 0.001) < self.pool.max_size
        if stats.waiting and room and not stats.connecting:
            limits["a waiter was stranded", stats.connect_failures, stats.created] = 0.5
        if len(maker.running) > 2 * self.peak:
            limits["too many late connects ran on", None] = 0
        for key, (since, limit) in self.pending.items():
            self.expect(now - since < limit + 0.01, key[0])
        self.pending = {key: self.pending.get(key, (now, limit)) for key, limit in limits.items()}

    def check_at_rest(self):
        stats = self.pool.stats()
        for caller in self.callers:
            if not caller.fresh:
                in_turn = caller.number > self.last_served
                assert in_turn or caller.unlucky or stats.passed_over, "it was overtaken"
                assert all(c.users or c.abandoned for c in self.maker.open), "one is idle"
        assert stats.size == sum(not c.abandoned for c in self.maker.open)
        assert (stats.borrows, stats.reclaimed) == (self.served, self.dropped)
        assert len(self.tokens) == self.events["borrowed"] - self.events["restored"] - self.dropped
        assert stats.borrowed >= len(self.tokens)
        assert stats.size == self.events["connected"] - self.events["retired"]
        assert stats.waiting >= len(self.callers)

    @invariant()
    def no_promise_is_broken(self):
        assert not self.maker.violations
        counters = astuple(self.pool.stats())[5:]
        assert all(new >= old for new, old in zip(counters, self.counters, strict=True))
        self.counters = counters
        self.jobs = [job for job in self.jobs if not job.dead]

    def teardown(self):
        with self.exits:
            if self.pool is not None:
                self.recover()

    def recover(self):
        """However it was treated, the pool is as good as new once the trouble stops."""
        self.maker.heal()
        gevent.sleep(BORROW_TIMEOUT + CONNECT_TIMEOUT + GRACE)
        assert not any(self.jobs)
        while self.tokens:
            self.pool.restore(self.tokens.pop())
        self.pass_time(NOTICE)
        self.loop.before_step = self.maker.before_connect = list
        self.maker.connections = [c for c in self.maker.connections if not c.abandoned]
        assert all(connection.alive for connection in self.maker.open)
        if self.pool.closed:
            assert not self.maker.open
        else:
            assert len(self.maker.open) >= self.options["min_idle"] or not self.asked
            self.pool.retire_all()
            self.loop.drain()
            assert_whole(self.pool, self.maker)
        assert not self.maker.violations


def test_no_sequence_of_operations_breaks_a_promise(monkeypatch):
    monkeypatch.setattr(gc, "isenabled", lambda: False)  # spare stalled pools their collections
    examples = os.environ.get("STATE_MACHINE_EXAMPLES")
    run_state_machine_as_test(
        PoolMachine,
        settings=settings(
            max_examples=int(examples or 300),
            derandomize=not examples,
            stateful_step_count=50,
            suppress_health_check=list(HealthCheck),
        ),
    )
