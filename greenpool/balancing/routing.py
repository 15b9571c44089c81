"""Joins a balancer to its pool, and to the maker that knows where the endpoints are.

The pool sets ``current_route`` in each connect's greenlet, and a maker that can balance asks it
where to connect. A maker that wraps or extends another therefore has nothing to pass on, and a pool
whose maker never asks has no balancer at all.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import count
from time import monotonic
from typing import Any, NamedTuple, Protocol

import gevent

from greenpool.balancing.balancer import Balancer
from greenpool.balancing.endpoint import Endpoint, EndpointHealth, Outcome
from greenpool.balancing.membership import Answer, Target
from greenpool.balancing.roster import Roster
from greenpool.forking import own_random
from greenpool.hubs import spawn, time_limit, wait_until
from greenpool.locking import lock

#: Seconds for which a caller relies on a connect before another endpoint is tried beside it, and
#: for which a connect waits for a new list when it has a recent one.
PATIENCE = 0.3
#: A list is recent for this many seconds after the pool last asked for one.
RECENT = 60.0
#: Seconds that an endpoint which could not be reached has to accept a connect that only tests it.
TEST_LIMIT = 1.0
#: Seconds that a lookup in the background may take.
LOOKUP_LIMIT = 10.0


class Source(NamedTuple):
    """Where one origin's endpoints come from."""

    origin: str
    #: Returns an answer that is not empty, or raises. May yield.
    find: Callable[[], Answer]
    #: Seconds between lookups while the origin is in use.
    interval: float
    #: It is DNS alone, which is asked for each new connection as well.
    is_dns: bool


class Reporter(Protocol):
    def emit(self, kind: Any, seconds: float, reason: str | None, peer: str | None) -> None: ...

    def warn(self, message: str, *args: object) -> None: ...

    def warn_of(self, what: str, error: BaseException) -> None: ...


class Route:
    """Where one connect goes."""

    __slots__ = ("avoid", "limit", "plan", "reached", "routing", "started")

    def __init__(self, routing: Routing[Any], avoid: str | None, now: float) -> None:
        self.routing = routing
        self.avoid = avoid
        self.started = now
        self.plan: list[Endpoint[Any]] = []
        #: How far down the plan the maker got. It sets this itself.
        self.reached = 0
        #: Seconds within which an endpoint must accept it, if it has a limit of its own.
        self.limit: float | None = None

    @property
    def address(self) -> str | None:
        return self.plan[self.reached].address if self.plan else None


current_route: ContextVar[Route | None] = ContextVar("greenpool_route", default=None)
#: Whose lookup this is, or was started for. A function may borrow from the pool that asked it.
_asking: ContextVar[tuple[Routing[Any], ...]] = ContextVar("greenpool_asking", default=())


class Routing[ConnectionT]:
    """One pool's balancing. A method that takes ``now`` needs the lock, and never yields.

    ``on_change`` asks the pool to act on what a lookup has changed.
    """

    __slots__ = (
        "_asked_at",
        "_asking_until",
        "_failing",
        "_load_test",
        "_on_change",
        "_reporter",
        "_roster",
        "_routes",
        "_source",
        "balancer",
    )

    def __init__(self, reporter: Reporter, load_test: bool, on_change: Callable[[], None]) -> None:
        #: There is one only while the origin has several endpoints. Then it must hear of each loan.
        self.balancer: Balancer[ConnectionT] | None = None
        self._roster: Roster[ConnectionT] | None = None
        self._source: Source | None = None
        self._reporter = reporter
        self._load_test = load_test
        self._on_change = on_change
        #: The connects that hold a slot, oldest first.
        self._routes: dict[Route, None] = {}
        self._asked_at = self._asking_until = -math.inf
        self._failing = False

    # For the maker.

    def targets(self, route: Route, source: Source) -> list[Target] | None:
        """Return what a connect should try, in order. ``None``: it is not the pool's. May yield."""
        if self._load_test:
            return _in_turn(source)
        self._source = self._source or source
        if source.origin != self._source.origin:
            return None
        if not route.plan:
            self._bring_up_to_date(source)
            with lock:
                if self._roster is None or route not in self._routes:  # it has timed out
                    return None
                route.plan = self._roster.plan_connect(monotonic(), route.avoid)
            if self.balancer is not None:
                self._on_change()
        return [endpoint.target for endpoint in route.plan]

    # For the pool: loans. The first two say whether there is anything to act on.

    def begin_loan(self, loan: Hashable, connection: ConnectionT, full: bool, now: float) -> bool:
        if (balancer := self.balancer) is None:
            return False
        balancer.begin(loan, connection, now)
        if now >= balancer.review_at:
            self.review(full, now)
            return True
        return not full and self.wants_connect

    def end_loan(
        self, loan: Hashable, connection: ConnectionT, outcome: Outcome, now: float
    ) -> bool:
        if self.balancer is None or self._roster is None:
            return False
        self.balancer.end(loan, connection, outcome, now)
        return bool(self._roster.news or self._roster.to_retire)

    def can_avoid(self, peer: str) -> bool:
        return self._roster is not None and self._roster.has_alternative(peer)

    def review(self, full: bool, now: float) -> None:
        """Keep up with an origin that is in use. ``full`` says that the pool has no free slot."""
        if self._roster is None or self._source is None:
            return
        if self.balancer is not None and now >= self.balancer.review_at:
            self.balancer.review(now, full)
        if now >= max(self._asked_at + self._source.interval, self._asking_until):
            self._asking_until = now + LOOKUP_LIMIT
            spawn(self._ask_again, self._source, LOOKUP_LIMIT)

    def take_decisions(self) -> Sequence[tuple[ConnectionT, str]]:
        """Report what has happened to endpoints, and return the connections to retire, and why."""
        if (roster := self._roster) is None or not (roster.news or roster.to_retire):
            return ()
        for kind, address, reason in roster.news:
            self._reporter.emit(kind, 0.0, reason, address)
            if reason is not None:
                self._reporter.warn("ejected %s: %s", address, reason)
        to_retire, roster.to_retire, roster.news = roster.to_retire, [], []
        return to_retire

    def health(self) -> list[EndpointHealth]:
        with lock:
            members = self._roster.members if self._roster and self.balancer else []
            return [endpoint.health() for endpoint in members]

    # For the pool: connections.

    @property
    def wants_connect(self) -> bool:
        return self._roster is not None and self._roster.wanted is not None

    def next_connect(self, waiting: int, now: float) -> float:
        """Return when balancing calls for a connect, beyond those that the pool needs."""
        if (roster := self._roster) is None or self.balancer is None:
            return math.inf
        if roster.wanted is None and waiting and 0 < len(self._routes) < waiting + 2:
            if now < (due := next(reversed(self._routes)).started + PATIENCE):
                return due
            roster.want_another()
        return math.inf if roster.wanted is None else now

    def begin_connect(self, avoid: str | None, now: float) -> Route:
        route = Route(self, avoid, now)
        self._routes[route] = None
        if self._roster is not None and self._roster.wanted is not None:
            route.plan = self._roster.plan_connect(now, avoid)
            if len(route.plan) == 1 and route.plan[0].failed_connects:
                route.limit = TEST_LIMIT  # so that dead addresses cannot hold the slots
        return route

    def end_connect(self, route: Route) -> None:
        del self._routes[route]
        if self._roster is not None and route.plan:
            self._roster.end_connect(route.plan)

    def note_connection(
        self, route: Route, connection: ConnectionT, peer: str | None, now: float
    ) -> None:
        if self._roster is not None and route.plan:
            endpoint = route.plan[route.reached]
            endpoint.peer = peer or endpoint.address
            self._roster.note_connect(route.plan[: route.reached + 1], connection, now)
            self._follow(self._roster)

    def note_failure(self, route: Route, now: float) -> bool:
        """Record a failed connect, and say whether another endpoint can be expected to serve."""
        if self._roster is None or not route.plan:
            return False
        self._roster.note_connect(route.plan[: route.reached + 1], None, now)
        return self._roster.has_alternative(None)

    def forget(self, connection: ConnectionT) -> None:
        if self._roster is not None:
            self._roster.forget(connection)

    def _follow(self, roster: Roster[ConnectionT]) -> None:
        if len(roster.members) > 1:
            self.balancer = self.balancer or Balancer(roster, own_random)
        elif self.balancer is not None:
            self.balancer.stand_down()
            self.balancer = roster.wanted = None

    # Lookups, all of which may yield.

    def _bring_up_to_date(self, source: Source) -> None:
        if self in _asking.get():
            if self._roster is None:
                raise RuntimeError(f"the endpoints function needs {source.origin} to find itself")
            return
        if self._roster is None and not source.is_dns:  # a burst of connects asks only once
            wait_until(lambda: monotonic() >= self._asking_until, PATIENCE)
        age = monotonic() - self._asked_at
        if self._roster is None:
            self._ask(source, math.inf)
        elif source.is_dns or age > 3 * source.interval:
            self._ask_again(source, PATIENCE if age < RECENT else LOOKUP_LIMIT)

    def _ask_again(self, source: Source, limit: float) -> None:
        try:
            with time_limit(limit):
                self._ask(source, limit)
        except (Exception, gevent.Timeout) as error:
            if not self._failing:
                self._reporter.warn_of("the last list of endpoints stays in use", error)
            self._failing = True
        else:
            self._failing = False
            self._on_change()

    def _ask(self, source: Source, limit: float) -> None:
        self._asked_at = monotonic()
        self._asking_until = self._asked_at + min(limit, LOOKUP_LIMIT)
        mark = _asking.set((*_asking.get(), self))
        try:
            answer = source.find()
        finally:
            _asking.reset(mark)
            self._asking_until = -math.inf
        with lock:
            self._roster = self._roster or Roster(own_random)
            self._roster.update(answer, monotonic())
            self._follow(self._roster)


@lru_cache(maxsize=1024)
def _turns(origin: str) -> count[int]:
    return count(own_random.getrandbits(16))


def _in_turn(source: Source) -> list[Target]:
    """Return a load test's next endpoint. Each of its users has a pool, so they share the turns."""
    answer = source.find()
    ipv6 = ":" in answer.targets[0][0]
    standby = [each for each in answer.targets if answer.from_dns and (":" in each[0]) != ipv6]
    turn = next(_turns(source.origin))
    groups = (sorted(set(answer.targets) - set(standby)), sorted(standby))
    return [group[turn % len(group)] for group in groups if group]
