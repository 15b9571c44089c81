"""The greenpool pools behind a manager, an adapter or the patch."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, cast

from greenpool.core.connection import Connection
from greenpool.core.hubs import weakly
from greenpool.core.options import PoolOptions, check_seconds
from greenpool.core.redact import describe_error
from greenpool.core.router import ConnectionPool
from greenpool.core.stats import Stats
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


class _Lenders(ConnectionPool[Berth]):
    """A router whose pools go by keys, since an origin can have several."""

    def __init__(self, options: PoolOptions) -> None:
        super().__init__(_BerthMaker(math.inf), **options)
        self.options = self._options

    def own(self, origin: str, cap: float) -> Lender:
        """Return a new pool that holds at most ``cap`` connections. The router never keeps it."""
        with self._lock:
            return self._make(object(), origin, math.inf, None, max_size=cap)

    def shared(self, origin: str, key: Any, max_idle: float) -> Lender:
        """Return the one pool for all who give ``key``. It stays while it has connections."""
        with self._lock:
            lender = self._known.get(key)
            if lender is None or lender.closed:
                review = partial(weakly(self._review_key), key)
                lender = self._make(key, origin, max_idle, review, idle_timeout=max_idle)
            return cast(Lender, lender)

    def _review_key(self, key: Any, origin: str) -> None:
        self._review(key)

    def _make(self, key: Any, origin: str, max_idle: float, review: Any, **changes: Any) -> Lender:
        # Making a berth takes no time, so it must not time out when the loop was held up.
        options = replace(self._options, connect_timeout=math.inf, **changes)
        pool = Lender._routed(origin, origin, _BerthMaker(max_idle), options, self._totals, review)
        self._known[key] = pool
        return cast(Lender, pool)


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
        self._lenders = _Lenders(given)
        self.options = self._lenders.options
        if self.options.min_idle or "connect_grace" in given:
            raise ValueError(
                "min_idle and connect_grace need background connects, and under urllib3 each"
                " request makes its own: use greenpool.http.Client for those"
            )
        self.closed = False
        self._start_afresh()
        on_fork(self, Family._start_afresh)

    @property
    def name(self) -> str | None:
        return self.options.name

    def pools(self) -> list[URIPool[Any]]:
        """Return every pool. An origin has one for each manager that is using it."""
        return self._lenders.pools()

    def stats(self) -> Stats:
        """Return the sum over all pools. The counters include pools that are gone."""
        return replace(self._lenders.stats(), borrows=self.borrows)

    def describe(self) -> str:
        """Return a readable picture of every pool."""
        return self._lenders.describe()

    def retire_all(self) -> None:
        """Replace every connection. Loans run on to their ends."""
        self._lenders.retire_all()

    def own_lender(self, origin: str, cap: float) -> Lender:
        """Return a new pool that holds at most ``cap`` connections."""
        return self._lenders.own(origin, min(cap, self.options.max_size))

    def shared_lender(self, origin: str, key: Hashable, max_idle: float) -> Lender:
        """Return the one pool for all who give ``key``."""
        return self._lenders.shared(origin, key, min(max_idle, self.options.idle_timeout))

    def _start_afresh(self) -> None:
        #: Counted here, since a pool that is collected takes its latest borrows with it.
        self.borrows = 0
