"""The greenpool pools behind a manager, an adapter or the patch."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakSet, WeakValueDictionary

from greenpool.core.connection import Connection
from greenpool.core.hubs import native_lock, weakly
from greenpool.core.options import Options, PoolOptions, check_seconds
from greenpool.core.redact import describe_error
from greenpool.core.stats import Counters, Stats
from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool
from greenpool.forking import on_fork

if TYPE_CHECKING:
    from greenpool.integrations.urllib3.connections import Pooled


class DropInOptions(PoolOptions, total=False):
    """A pool's options, and one more."""

    read_timeout: float | None


#: Stock urllib3 has no cap, no limit on a wait and none on a connect, and programs rely on it.
_DEFAULTS: PoolOptions = {"max_size": math.inf, "borrow_timeout": math.inf, "connect_timeout": 30}


class Berth(Connection["Berth"]):
    """A place for one connection. It starts empty, and its first borrower connects.

    Connecting in the caller's greenlet keeps urllib3's timeouts, errors and hooks as they are.
    """

    deferred = True
    #: ``None`` during a loan too: the connection holds the token, so that a dropped one is missed.
    occupant: Pooled | None = None

    def __init__(self, max_idle: float) -> None:
        self._max_idle = max_idle
        self._stale_at = math.inf

    def lend(self) -> Berth:
        return self

    def is_open(self) -> bool:
        # The housekeeper's rounds are too far apart to enforce a short idle time.
        return self.occupant is None or (monotonic() < self._stale_at and self.occupant.is_quiet())

    def reset(self, raw: Berth, error: BaseException | None) -> bool:
        self._stale_at = monotonic() + self._max_idle
        return self.occupant is not None

    def fileno(self) -> int | None:
        sock = None if self.occupant is None else self.occupant.sock
        return None if sock is None else int(sock.fileno())

    def close(self) -> None:
        occupant, self.occupant = self.occupant, None
        if occupant is not None:
            occupant.close()


class _BerthMaker:
    def __init__(self, max_idle: float) -> None:
        self._max_idle = max_idle

    def make_connection(self, uri: str) -> Berth:
        return Berth(self._max_idle)


class Lender(URIPool[Berth]):
    """A pool of berths, which keeps the figures for connects that it does not make."""

    def connected(self, berth: Berth, seconds: float) -> None:
        berth.deferred = False
        self._commons.counters.add("created")
        self._commons.emit("connected", seconds)

    def failed_to_connect(self, error: Exception, seconds: float) -> None:
        commons = self._commons
        commons.last_connect_error = text = describe_error(error, commons.uri)
        commons.counters.add("connect_failures")
        if isinstance(error, TimeoutError) or isinstance(error.__cause__, TimeoutError):
            commons.counters.add("connect_timeouts")
        commons.emit("connect_failed", seconds, text)

    def discard_soon(self, token: Token[Berth]) -> None:
        """End a loan from a finalizer. Its hub closes it, or a thread that needs the slot does."""
        loan, token._loan = token._loan, None
        if loan is not None and loan.watch in token._loans.out:
            token.state.expire("not reusable")
            token._loans.strays.send_home(token, loan)

    def is_busy(self) -> bool:
        return any(part.awake_on is not None or part.states for part in self._commons.parts)


class Family:
    """Pools with the same options: one for each of urllib3's, which alone keeps it alive."""

    #: The family that takes on every pool that has none: the patch, while it is installed.
    everyones: Family | None = None

    def __init__(self, options: DropInOptions) -> None:
        given: Any = {**_DEFAULTS, **options}
        read_timeout = given.pop("read_timeout", None)
        self.read_timeout = (
            math.inf if read_timeout is None else check_seconds("read_timeout", read_timeout)
        )
        self.options = Options.parse(given)
        if self.options.min_idle or "connect_grace" in given:
            raise ValueError(
                "min_idle and connect_grace need background connects, and under urllib3 each"
                " request makes its own: use greenpool.http.Client for those"
            )
        self.closed = False
        self._all: WeakSet[Lender] = WeakSet()
        self._shared: WeakValueDictionary[Hashable, Lender] = WeakValueDictionary()
        #: Shared pools outlive the calls that made them, while they have connections.
        self._kept: set[Lender] = set()
        self._totals = Counters()
        self._start_afresh()
        on_fork(self, Family._start_afresh)

    @property
    def name(self) -> str | None:
        return self.options.name

    def pools(self) -> list[URIPool[Any]]:
        """Return every pool. An origin has one for each manager that is using it."""
        with self._lock:
            return list(self._all)

    def stats(self) -> Stats:
        """Return the sum over all pools. The counters include pools that are gone."""
        parts = [part for pool in self.pools() for part in pool._commons.parts]
        return replace(self._totals.snapshot(parts), borrows=self.borrows)

    def describe(self) -> str:
        """Return a readable picture of every pool."""
        return "\n".join(pool.describe() for pool in self.pools()) or "no origins"

    def retire_all(self) -> None:
        """Replace every connection. Loans run on to their ends."""
        for pool in self.pools():
            pool.retire_all()

    def own_lender(self, origin: str, cap: float) -> Lender:
        """Return a new pool that holds at most ``cap`` connections."""
        return self._make(origin, math.inf, None, max_size=min(cap, self.options.max_size))

    def shared_lender(self, origin: str, key: Hashable, max_idle: float) -> Lender:
        """Return the one pool for all who give ``key``."""
        with self._lock:
            lender = self._shared.get(key)
            if lender is None or lender.closed:
                max_idle = min(max_idle, self.options.idle_timeout)
                review = partial(weakly(self._review), key)
                lender = self._make(origin, max_idle, review, idle_timeout=max_idle)
                self._shared[key] = lender
            return lender

    def _make(
        self, origin: str, max_idle: float, review: Callable[[str], None] | None, **changes: Any
    ) -> Lender:
        # Making a berth takes no time, so it must not time out when the loop was held up.
        options = replace(self.options, connect_timeout=math.inf, **changes)
        maker = _BerthMaker(max_idle)
        pool = Lender._routed(origin, origin, maker, options, self._totals, review)  # type: ignore[arg-type]
        with self._lock:
            self._all.add(cast(Lender, pool))
        return cast(Lender, pool)

    def _review(self, key: Hashable, origin: str) -> None:
        with self._lock:
            if (lender := self._shared.get(key)) is not None:
                busy = lender.is_busy() and not lender.closed
                (self._kept.add if busy else self._kept.discard)(lender)

    def _start_afresh(self) -> None:
        self._lock = native_lock()
        self._totals.reset()
        self._kept.clear()
        #: Counted here, since a pool that is collected takes its latest borrows with it.
        self.borrows = 0
