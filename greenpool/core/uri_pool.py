"""Level 2: the pool for one origin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, cast

from gevent import get_hub, getcurrent

from greenpool.core.commons import Commons
from greenpool.core.connection import ConnectionMaker, RawT, check_maker, origin_of
from greenpool.core.describe import describe
from greenpool.core.errors import InvalidToken, PoolClosed, PoolError
from greenpool.core.hubs import post, wait_until, weakly
from greenpool.core.loans import HookTimeout, current_error
from greenpool.core.local_pool import LocalPool
from greenpool.core.options import Options, PoolOptions, check_seconds
from greenpool.core.orphans import orphans
from greenpool.core.stats import Counters, Stats
from greenpool.core.token import Lease, Loan, Token
from greenpool.core.waiters import Waiter
from greenpool.forking import on_fork

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_NOWHERE = cast("LocalPool[Any]", SimpleNamespace(awake_on=None))


class URIPool(Generic[RawT]):
    """Lends connections to one origin, to any greenlet on any thread."""

    def __init__(self, uri: str, maker: ConnectionMaker[RawT], **options: Unpack[PoolOptions]):
        check_maker(maker)
        self._open(Commons(uri, origin_of(maker, uri), maker, Options.parse(options)))

    @classmethod
    def _routed(
        cls,
        uri: str,
        origin: str,
        maker: ConnectionMaker[RawT],
        options: Options,
        totals: Counters,
        on_activity: Callable[[str], None],
    ) -> URIPool[RawT]:
        pool = cls.__new__(cls)
        pool._open(Commons(uri, origin, maker, options, totals, on_activity))
        return pool

    def _open(self, commons: Commons[RawT]) -> None:
        self._commons = commons
        #: The part that was used last. In most programs it is the only one.
        self._recent: LocalPool[RawT] = _NOWHERE
        on_fork(self, URIPool._start_afresh)

    def borrow(
        self,
        *,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        fresh: bool = False,
    ) -> Token[RawT]:
        """Borrow a connection. Yields only if none is ready.

        ``timeout`` bounds the whole call, and ``connect_timeout`` a connect made for it.
        ``fresh`` insists on a new connection, for retrying after a stale one.
        """
        if timeout is not None and not (type(timeout) is float and timeout >= 0):
            check_seconds("timeout", timeout, zero=True)
        if connect_timeout is not None:
            check_seconds("connect_timeout", connect_timeout)
        waiter = None
        asked_at = now = monotonic()
        while True:
            local = self._recent
            if local.awake_on is not get_hub():
                local = self._enter()
            state = None if fresh else local.take(now)
            if state is None:
                waiter = waiter or Waiter(
                    local.commons.options, asked_at, timeout, connect_timeout, fresh
                )
                state = local.queue.wait(waiter)
                now = monotonic()
                if state is None:
                    continue
            # The loan is recorded before its hooks run, so that one that hangs is noticed.
            loans = local.loans
            loan = loans.spares.pop() if loans.spares else Loan(loans.strays.add)
            loan.holder = getcurrent()
            loan.since = now
            loans.out[loan.watch] = state
            hook = "is_open()"
            try:
                if state.connection.is_open():
                    hook = "lend()"
                    raw = state.connection.lend()
                    break
                loans.abort(loan, "dead")
            except (Exception, HookTimeout) as error:
                loans.abort(loan, local.blame(hook, error))
                if hook == "lend()":
                    raise PoolError(
                        f"{local.commons.label}: the connection's lend() failed"
                    ) from error
            except BaseException:
                loans.abort(loan, "interrupted")
                raise
        loan.in_hook = False
        loans.count += 1
        token: Token[RawT] = Token()
        token._pool = self
        token._loans = loans
        token._state = state
        token._raw = raw
        token._loan = loan
        token._handling = current_error()
        if loans.observed:
            loans.observe(loan, now - asked_at)
        return token

    def restore(self, token: Token[RawT] | None) -> None:
        """End a loan. ``None`` and a token that was restored already are ignored. May yield.

        In a ``finally`` or ``except`` block, the exception in flight is taken to have cut the
        loan short, and the connection decides whether it can be used again.
        """
        if token is None:
            return
        if type(token) is not Token or token._pool is not self:
            raise not_ours(token)
        error = current_error()
        token._loans.end(token, None if error is token._handling else error)

    def discard(self, token: Token[RawT] | None) -> None:
        """End a loan and retire its connection. May yield."""
        if type(token) is Token and token._pool is self and token._loan is not None:
            token._state.expire("discarded")
        self.restore(token)

    def connection(
        self, *, timeout: float | None = None, connect_timeout: float | None = None
    ) -> Lease[RawT]:
        """Return a context manager that borrows, gives the raw connection, and restores."""
        return Lease(self, timeout, connect_timeout)

    def warm(self) -> None:
        """Open ``min_idle`` connections, or one, and wait for them. Yields.

        If not even one can be had, it raises what ``borrow`` would.
        """
        local = self._enter()
        connector = local.connector
        waiter = Waiter(local.commons.options, monotonic())
        if not local.states:
            connector.warmers += 1
            try:
                state = local.queue.wait(waiter)
            finally:
                connector.warmers -= 1
            if state is not None:
                local.release(state, monotonic())
        connector.grow()
        wait_until(
            lambda: connector.failures or not connector.attempts, waiter.deadline - monotonic()
        )

    def retire_all(self) -> None:
        """Replace every connection, as after a failover. Loans run on to their ends."""
        self._expire_all("retire_all")

    def resize(self, max_size: int | float) -> None:
        """Change ``max_size``. Loans beyond a lower one run on to their ends."""
        commons = self._commons
        commons.options = replace(commons.options, max_size=max_size)
        commons.slots.resize(max_size)
        for local in commons.parts:
            local.pressed = True
        self._review()

    def stats(self) -> Stats:
        """Return the pool's figures as they are now."""
        return self._commons.stats()

    def describe(self) -> str:
        """Return a readable picture of every connection, its holders and the queue."""
        return describe(self._commons)

    def close(self, timeout: float = 0) -> None:
        """Refuse borrows and close every connection. May yield.

        Loans get ``timeout`` seconds to end. One that takes longer is not cut off: its
        connection closes when it is restored.
        """
        close_all([self], timeout)

    @property
    def origin(self) -> str:
        """The origin, without credentials."""
        return self._commons.safe_origin

    @property
    def name(self) -> str | None:
        return self._commons.options.name

    @property
    def max_size(self) -> float:
        return self._commons.max_size

    @property
    def closed(self) -> bool:
        return self._commons.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        stats = self.stats()
        return (
            f"<URIPool {self._commons.label}{' closed' if self.closed else ''}"
            f" size={stats.size}/{self.max_size} borrowed={stats.borrowed} waiting={stats.waiting}>"
        )

    def __del__(self) -> None:
        # A finalizer may run anywhere, so the closing is left to each hub.
        if hasattr(self, "_commons") and not self._commons.closed:
            self._commons.closed = True
            for local in self._commons.parts:
                if local.states:
                    orphans.add(local)

    def _enter(self) -> LocalPool[RawT]:
        """Find or make this hub's part of the pool, and wake it."""
        commons = self._commons
        hub = get_hub()
        for local in commons.parts:
            if local.hub is hub:
                break
        else:
            local = LocalPool(commons, hub)
            with commons.lock:
                commons.parts += (local,)
            local.neighbours.bury_the_dead()
            orphans.tend()
        # Only now: a close on another thread fails the waiters of the parts that it can see.
        if commons.closed:
            raise PoolClosed(f"{commons.label}: the pool is closed")
        local.housekeeper.wake()
        self._recent = local
        return local

    def _expire_all(self, reason: str) -> None:
        for local in self._commons.parts:
            local.expire_all(reason)
        self._review()

    def _review(self) -> None:
        """Have every hub act on a change: this one now, the others when they next run."""
        for local in self._commons.parts:
            if local.hub is get_hub():
                local.housekeeper.make_round()
            else:
                post(local.hub, weakly(local.housekeeper.make_round))
        self._commons.tell_router()

    def _start_afresh(self) -> None:
        """In a forked child: leave the parent's connections to the parent."""
        old = self._commons
        self._commons = Commons(
            old.uri, old.origin, old.maker, old.options, old.counters.parent, old.on_activity
        )
        self._commons.closed = old.closed
        self._recent = _NOWHERE
        old.inherit()
        for local in old.parts:
            local.inherit()


def close_all(pools: Sequence[URIPool[Any]], timeout: float) -> None:
    """Close several pools under one deadline. May yield."""
    deadline = monotonic() + check_seconds("timeout", timeout, zero=True)
    for pool in pools:
        pool._commons.closed = True
        for local in pool._commons.parts:
            local.awake_on = None
        pool._expire_all("pool closed")
    # Everything is decided, so a kill from here on only leaves the closing to the background.
    parts = [local for pool in pools for local in pool._commons.parts]
    if not timeout and getcurrent() is get_hub():  # as a signal handler may be: it cannot yield
        return
    for local in parts:
        while local.close_unused("pool closed"):
            pass
    wait_until(lambda: not any(local.states for local in parts), deadline - monotonic())
    longest_close = max((pool._commons.options.connect_timeout for pool in pools), default=0)
    wait_until(lambda: not any(local.closing for local in parts), longest_close)


def not_ours(token: object) -> Exception:
    if isinstance(token, Token):
        return InvalidToken(f"the token belongs to another pool, {token._pool!r}")
    return TypeError(f"expected the Token that borrow() returned, not a {type(token).__name__}")
