"""One greenlet of a soak: it borrows, uses, holds, restores and pauses, and is killed at random."""

import math
import random
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast

import gevent

from greenpool.core.errors import PoolError
from greenpool.core.redact import describe_error
from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool
from greenpool.hubs import for_timer
from greenpool.testing.audit import Audit
from greenpool.testing.report import Findings, Waits
from greenpool.testing.watched import WatchedConnection
from greenpool.testing.workload import Workload

_STAGES = ("borrow", "use", "hold", "restore")


@dataclass
class Tally:
    """What all the borrowers have seen."""

    calls: int = 0
    borrows: int = 0
    completed: int = 0
    kills: int = 0
    discards: int = 0
    errors: Findings = field(default_factory=Findings)
    waits: Waits = field(default_factory=Waits)
    #: The longest wait, successful or not, since the last sample.
    recent_wait: float = 0.0


class Borrower:
    """Its choices follow from its ``seed``, though their timing cannot."""

    def __init__(
        self, work: Workload, uri: str, pool: URIPool[Any], audit: Audit, tally: Tally, seed: str
    ) -> None:
        self._work = work
        self._uri = uri
        self._pool = pool
        self._audit = audit
        self._tally = tally
        self._random = random.Random(seed)
        self.borrows = 0
        self.stopped = False
        #: How long each stage took last time, so that a kill can be aimed inside it.
        self._lengths = dict.fromkeys(_STAGES, 0.0)
        self._stage = "borrow"
        self._stage_began = 0.0
        self._aim: str | None = None
        self._timer: Any = None
        self._thrown: BaseException | None = None

    def run(self) -> None:
        """Make calls, with a pause after each. Yields, until it is killed."""
        work = self._work
        self._sleep(0, work.start_jitter)
        while not self.stopped:
            self.call(monotonic())
            self._sleep(work.pause, work.pause_jitter)

    def call(self, due: float) -> None:
        """Make one call, and record how it ended. Yields.

        Its deadline counts from when it was ``due``, or a busy loop would excuse its own delays.
        """
        work = self._work
        is_target = self._random.random() < work.kill_rate
        self._aim = self._random.choice(_STAGES) if is_target else None
        self._tally.calls += 1
        until = due + (work.deadline or math.inf)
        deadline = gevent.Timeout(work.deadline and for_timer(until - monotonic()))
        try:
            with deadline:
                self._take_a_loan(until, discard=self._random.random() < work.discard_rate)
            if monotonic() <= until:
                self._tally.completed += 1
            else:
                self._tally.errors.add("missed deadline", "it passed while the loop was busy")
        except BaseException as error:
            self._audit.allow_passing_over()
            if error is deadline:
                self._thrown = None  # the deadline may have passed while a kill was being handled
                self._tally.errors.add("missed deadline", f"it passed during {self._stage}")
            elif error is self._thrown:
                self._thrown = None
            elif isinstance(error, (Exception, gevent.Timeout)):
                self._record(error)
            else:
                self._thrown = None
                raise
        finally:
            if self._timer is not None:
                self._timer.close()
            if self._thrown is not None:
                self._audit.violate("a kill was swallowed", type(self._thrown).__name__)
            self._timer = self._thrown = None

    def _take_a_loan(self, until: float, discard: bool) -> None:
        work = self._work
        token = None
        self._stage, self._stage_began = "borrow", monotonic()
        self._arm()
        try:
            token = self._borrow(until)
            self._enter("use")
            if work.use is not None:
                work.use(token.raw)
            if token.connection.deferred:  # its first use has connected it
                token.connected(monotonic() - self._stage_began)
            self._enter("hold")
            self._sleep(work.hold, work.hold_jitter)
            self._enter("restore")
            if discard:
                self._tally.discards += 1
                cast(WatchedConnection, token.connection).retire()
                self._pool.discard(token)
        finally:
            self._pool.restore(token)
        self._lengths["restore"] = monotonic() - self._stage_began

    def _borrow(self, until: float) -> Token[Any]:
        tally, work = self._tally, self._work
        told: dict[str, Any] = {}  # a subclass under test need not take a deadline
        if work.deadline and work.tell_deadline:
            told["deadline"] = until
            self._audit.allow_passing_over()
        connection = None
        self._audit.begin_wait()
        try:
            token = self._pool.borrow(**told)
            connection = cast(WatchedConnection, token.connection)
        finally:
            waited = monotonic() - self._stage_began
            tally.recent_wait = max(tally.recent_wait, waited)
            self._audit.end_wait(connection)
        tally.waits.add(waited)
        tally.borrows += 1
        self.borrows += 1
        return token

    def _record(self, error: BaseException) -> None:
        kind = type(error).__name__
        text = describe_error(error, self._uri)
        if self._stage == "use" and isinstance(error, AssertionError):
            self._audit.violate("a reply was wrong", text)
        elif self._stage == "use" or (self._stage == "borrow" and isinstance(error, PoolError)):
            self._tally.errors.add(kind, text.removeprefix(f"{kind}: "))
        else:
            self._audit.violate("the pool raised a foreign error", f"in {self._stage}: {text}")

    def _enter(self, stage: str) -> None:
        now = monotonic()
        self._lengths[self._stage] = now - self._stage_began
        self._stage, self._stage_began = stage, now
        self._arm()

    def _arm(self) -> None:
        if self._stage == self._aim:
            kill = self._random.choice((gevent.GreenletExit, gevent.Timeout))()
            delay = self._random.random() * self._lengths[self._stage]
            self._timer = gevent.get_hub().loop.timer(for_timer(delay))
            self._timer.start(self._kill, gevent.getcurrent(), kill)

    def _kill(self, greenlet: Any, kill: BaseException) -> None:
        self._tally.kills += 1
        self._thrown = kill
        greenlet.throw(kill)

    def _sleep(self, seconds: float, jitter: float) -> None:
        delay = seconds + self._random.random() * jitter
        gevent.sleep(delay and for_timer(delay))
