"""Level 2: the pool for one origin."""

from collections.abc import Callable, Sequence
from time import monotonic
from types import TracebackType
from typing import Any, Self, Unpack

from gevent import get_hub, getcurrent

from greenpool.balancing.endpoint import EndpointHealth
from greenpool.core.collected import collected
from greenpool.core.collector import collecting
from greenpool.core.connection import ConnectionMaker, check_maker, origin_of
from greenpool.core.coordinator import Coordinator
from greenpool.core.errors import InvalidToken
from greenpool.core.lending import Lending
from greenpool.core.options import Options, PoolOptions, check_seconds
from greenpool.core.state import Reason
from greenpool.core.stats import Stats
from greenpool.core.token import Token
from greenpool.core.waiters import Waiter
from greenpool.core.waiting import wait
from greenpool.forking import on_fork
from greenpool.hubs import post, wait_until
from greenpool.locking import lock


class URIPool[RawT](Lending[RawT]):
    """Lends connections to one origin, to any greenlet on any thread."""

    def __init__(self, uri: str, maker: ConnectionMaker[RawT], **options: Unpack[PoolOptions]):
        check_maker(maker)
        self._open(Coordinator(uri, origin_of(maker, uri), maker, Options.parse(options)))

    def _open(self, coordinator: Coordinator[RawT]) -> None:
        self._coordinator = coordinator
        on_fork(self, URIPool._start_afresh)

    def connection(
        self,
        *,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        deadline: float | None = None,
    ) -> Lease[RawT]:
        """Return a context manager that borrows, gives the raw connection, and restores."""
        return Lease(self, timeout, connect_timeout, deadline)

    def warm(self) -> None:
        """Open ``min_idle`` connections, or one, and wait for them. Yields.

        If not even one can be had, it raises what ``borrow`` would.
        """
        pool = self._coordinator
        waiter = Waiter(getcurrent(), get_hub(), monotonic(), pool.options)
        with lock:
            pool.wake(waiter.hub, waiter.since)
        if not pool.inventory.open:
            pool.count_warmers(1)
            try:
                loan = wait(pool, waiter)
            finally:
                pool.count_warmers(-1)
            if loan is not None:
                pool.undo_loan(loan, None)
        with lock:
            pool.settle(monotonic())
        policy = pool.connector.policy
        wait_until(lambda: policy.failures or not policy.attempts, waiter.until - monotonic())

    def retire_all(self) -> None:
        """Replace every connection, as after a failover. Loans run on to their ends."""
        _between_steps(self._coordinator.retire_all, Reason.RETIRE_ALL)

    def resize(self, max_size: int | float) -> None:
        """Change ``max_size``. Loans beyond a lower one run on to their ends."""
        pool = self._coordinator
        _between_steps(pool.resize, Options.parse({"max_size": max_size}, pool.options).max_size)

    def stats(self) -> Stats:
        """Return the pool's figures as they are now."""
        return self._coordinator.stats()

    def endpoints(self) -> list[EndpointHealth]:
        """Return how each of the origin's addresses stands, if it has several."""
        return self._coordinator.endpoints()

    def describe(self) -> str:
        """Return a readable picture of every connection, its holders and the queue."""
        return self._coordinator.describe()

    def close(self, timeout: float = 0) -> None:
        """Refuse borrows and close every connection. May yield.

        Loans get ``timeout`` seconds to end. One that takes longer is not cut off: its
        connection closes when it is restored.
        """
        close_all([self], timeout)

    @property
    def origin(self) -> str:
        """The origin, without credentials."""
        return self._coordinator.reporter.origin

    @property
    def name(self) -> str | None:
        return self._coordinator.options.name

    @property
    def max_size(self) -> float:
        return self._coordinator.max_size

    @property
    def closed(self) -> bool:
        return self._coordinator.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        stats = self.stats()
        return (
            f"<URIPool {self._coordinator.reporter.label}{' closed' if self.closed else ''}"
            f" size={stats.size}/{self.max_size} borrowed={stats.borrowed} waiting={stats.waiting}>"
        )

    def __del__(self) -> None:
        # A finalizer may run anywhere, so the closing is left to a hub.
        if (pool := getattr(self, "_coordinator", None)) and pool.abandon():
            collected.add(pool)

    def _start_afresh(self) -> None:
        """In a forked child: leave the parent's connections to the parent."""
        old, self._coordinator = self._coordinator, self._coordinator.for_child()
        old.inherit()
        collecting.clear()  # a thread that was collecting is not here to finish


class Lease[RawT]:
    """What ``connection()`` returns: it borrows on entry, gives the raw object, and restores."""

    __slots__ = ("_connect_timeout", "_deadline", "_pool", "_timeout", "_token")

    def __init__(
        self,
        pool: URIPool[RawT],
        timeout: float | None,
        connect_timeout: float | None,
        deadline: float | None,
    ) -> None:
        self._pool = pool
        self._timeout = timeout
        self._connect_timeout = connect_timeout
        self._deadline = deadline
        self._token: Token[RawT] | None = None

    def __enter__(self) -> RawT:
        token = self._pool.borrow(self._timeout, self._connect_timeout, self._deadline)
        if self._token is not None:
            self._pool.restore(token)
            raise InvalidToken("this block is entered already: call connection() for each loan")
        self._token = token
        return token._raw

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        token, self._token = self._token, None
        self._pool.restore(token, error)


def _between_steps(change: Callable[..., None], *args: object) -> None:
    """Make a change now or, if a signal handler has cut into the bookkeeping, soon."""
    post(get_hub(), change, *args) if lock._is_owned() else change(*args)


def close_all(pools: Sequence[URIPool[Any]], timeout: float) -> None:
    """Close several pools under one deadline. May yield."""
    deadline = monotonic() + check_seconds("timeout", timeout, zero=True)
    inner = [pool._coordinator for pool in pools]
    for pool in inner:
        _between_steps(pool.close, Reason.POOL_CLOSED)
    # Everything is decided, so a kill from here on only leaves the closing to the background.
    if lock._is_owned() or (not timeout and getcurrent() is get_hub()):
        return  # a signal handler may be in either place, and cannot yield there
    for pool in inner:
        while pool.closer.tidy_one():
            pass
    wait_until(lambda: not any(pool.inventory.open for pool in inner), deadline - monotonic())
    longest_close = max((pool.options.connect_timeout for pool in inner), default=0)
    wait_until(lambda: not any(pool.slots.due for pool in inner), longest_close)
