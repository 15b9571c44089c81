"""Many greenlets on one pool, with the pool's promises checked as they run."""

import random
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import gevent

from greenpool.core.connection import Connection, ConnectionMaker, check_maker, origin_of
from greenpool.core.options import Options, PoolOptions, check_seconds
from greenpool.core.uri_pool import URIPool
from greenpool.hubs import for_timer, wait_until
from greenpool.testing.audit import TICK, Audit
from greenpool.testing.borrower import Borrower, Tally
from greenpool.testing.callers import Callers
from greenpool.testing.mocks import MockConnection
from greenpool.testing.report import Report, Sample, Timeline
from greenpool.testing.workload import Workload

#: Seconds that connects which are running at the end get to finish, before they are killed.
_LAST_CONNECTS = 1.0
#: Seconds, beyond ``connect_timeout``, that borrowers get to die and connections to close.
_LAST_CLOSES = 5.0


@dataclass(eq=False)
class Soak(Workload):
    """A load test of a pool and a maker. Times are seconds; a jitter adds up to that much.

    ``maker`` is a maker, or a ``Connection`` class that takes no arguments. ``use(raw)`` is
    called during each loan: an ``AssertionError`` from it is a violation, such as a crossed
    reply, and any other exception is counted as an error.
    """

    maker: ConnectionMaker[Any] | type[Connection[Any]] = MockConnection
    uri: str = "mock://soak"
    _: KW_ONLY
    max_size: int = 10
    connect_timeout: float = 5.0
    max_lifetime: float = 600.0
    #: Lets 100 borrowers share each connection of a class. A maker decides this for itself.
    multiplexed: bool = False
    #: Any other options of the pool.
    options: PoolOptions = field(default_factory=PoolOptions)
    duration: float = 10.0
    seed: int | None = None
    #: Builds the pool, for testing a subclass.
    pool_class: type[URIPool[Any]] = URIPool

    def __post_init__(self) -> None:
        self._stopping = False
        self._prepare()

    def run(self, on_sample: Callable[[Sample], object] | None = None) -> Report:
        """Run for ``duration``, passing ``on_sample`` about 20 samples a second. Yields."""
        maker, options = self._prepare()
        seed = random.SystemRandom().randrange(10**6) if self.seed is None else self.seed
        audit, tally, timeline = Audit(maker, Options.parse(options)), Tally(), Timeline()
        pool = self.pool_class(self.uri, audit.maker, **options)
        callers = Callers(self, partial(Borrower, self, self.uri, pool, audit, tally), seed)
        try:
            while (seconds := monotonic() - audit.began) < self.duration and not self._stopping:
                gevent.sleep(for_timer(min(TICK, self.duration - seconds)))
                sample = _inspect(pool, audit, tally)
                timeline.add(sample)
                if on_sample is not None:
                    on_sample(sample)
        finally:
            self._stopping = False
            self._wind_up(pool, audit, callers)
        stats = pool.stats()
        audit.conclude(stats)
        return Report(
            origin=pool.origin,
            seed=seed,
            seconds=seconds,
            stopped_early=seconds < self.duration,
            calls=tally.calls,
            borrows=tally.borrows,
            completed=tally.completed,
            goodput=tally.completed / seconds,
            kills=tally.kills,
            discards=tally.discards,
            waits=tally.waits.percentiles(),
            fairness=callers.fairness(),
            errors=dict(tally.errors),
            late_closed=stats.late_closed,
            violations=dict(audit.violations),
            stats=stats,
            timeline=timeline.samples,
        )

    def stop(self) -> None:
        """Have ``run`` finish now and return its report. Safe from a signal handler."""
        self._stopping = True

    def _prepare(self) -> tuple[ConnectionMaker[Any], PoolOptions]:
        """Check the settings, and return the maker and the pool's options."""
        self._check_workload()
        check_seconds("duration", self.duration)
        options = PoolOptions(
            max_size=self.max_size,
            connect_timeout=self.connect_timeout,
            max_lifetime=self.max_lifetime,
        )
        if twice := options.keys() & self.options.keys():
            raise TypeError(f"give {min(twice)} to Soak itself, not in options")
        options.update(self.options)
        Options.parse(options)
        maker: Any = self.maker
        if isinstance(maker, type) and issubclass(maker, Connection):
            maker = _ClassMaker(maker, self.multiplexed)
        check_maker(maker)
        if self.multiplexed and not getattr(maker, "multiplexed", False):
            raise ValueError(f"multiplexed=True, but {type(maker).__name__} does not multiplex")
        origin_of(maker, self.uri)
        return maker, options

    def _wind_up(self, pool: URIPool[Any], audit: Audit, callers: Callers) -> None:
        """End every greenlet and connection. Yields, for as long as hooks are allowed to hang."""
        limit = min(self.connect_timeout, 60) + _LAST_CLOSES
        if stuck := callers.stop(limit):
            audit.violate("a borrower could not be killed", f"{stuck} ran on for {limit:g} s")
        pool.close()
        watched = audit.maker
        gevent.sleep(0)  # a connect may have been spawned, and not yet begun
        wait_until(lambda: not watched.connecting, _LAST_CONNECTS)
        gevent.killall(list(watched.connecting), block=False)
        wait_until(lambda: not watched.connecting, _LAST_CONNECTS)
        wait_until(lambda: not watched.open, _LAST_CONNECTS)
        wait_until(lambda: not any(connection.closed for connection in watched.open), limit)


def _inspect(pool: URIPool[Any], audit: Audit, tally: Tally) -> Sample:
    stats = pool.stats()
    audit.inspect(stats)
    wait, tally.recent_wait = tally.recent_wait, 0.0
    return Sample(
        time=monotonic() - audit.began,
        size=stats.size,
        borrowed=stats.borrowed,
        waiting=stats.waiting,
        wait=wait,
        borrows=tally.borrows,
        errors=tally.errors.total,
        violations=audit.violations.total,
        completed=tally.completed,
    )


@dataclass
class _ClassMaker:
    connection_class: type[Connection[Any]]
    multiplexed: bool

    def make_connection(self, uri: str) -> Connection[Any]:
        connection = self.connection_class()
        if self.multiplexed and connection.max_borrowers == 1:
            connection.max_borrowers = 100
            connection.multiplexed = True
        return connection
