"""Pools that share their options and their totals."""

from collections.abc import Hashable
from functools import partial
from typing import Self, Unpack
from weakref import WeakValueDictionary

from greenpool.core.connection import ConnectionMaker, check_maker, origin_of
from greenpool.core.coordinator import Coordinator
from greenpool.core.errors import PoolClosed
from greenpool.core.options import Options, PoolOptions, check_seconds
from greenpool.core.stats import Figures, Stats, add_up
from greenpool.core.uri_pool import URIPool, close_all
from greenpool.forking import on_fork
from greenpool.hubs import weakly
from greenpool.locking import lock


class PoolGroup[RawT]:
    """Makes pools with the same options, and manages them as one."""

    def __init__(self, **options: Unpack[PoolOptions]) -> None:
        self.options = Options.parse(options)
        self._totals: Figures = {}
        #: Every pool that anybody holds, so that a key never has two.
        self._known: WeakValueDictionary[Hashable, URIPool[RawT]] = WeakValueDictionary()
        #: The shared ones that the group keeps alive: those in use, or with connections.
        self._active: dict[Hashable, URIPool[RawT]] = {}
        self._closed = False
        on_fork(self, PoolGroup._forget_totals)

    def new_pool(
        self, uri: str, maker: ConnectionMaker[RawT], **options: Unpack[PoolOptions]
    ) -> URIPool[RawT]:
        """Return a new pool, which only its holder keeps alive. Its own ``options`` win."""
        return self._make(object(), uri, maker, options, shared=False)

    def shared_pool(
        self, key: Hashable, uri: str, maker: ConnectionMaker[RawT], **options: Unpack[PoolOptions]
    ) -> URIPool[RawT]:
        """Return the one pool for all who give ``key``. It is kept while it has connections."""
        with lock:
            pool = self._known.get(key)
            if pool is None or pool.closed:
                pool = self._make(key, uri, maker, options, shared=True)
            return pool

    def pools(self) -> list[URIPool[RawT]]:
        """Return every pool that the group has now."""
        with lock:
            return list(self._known.values())

    def retire_all(self) -> None:
        """Replace every connection of every pool. Loans run on to their ends."""
        for pool in self.pools():
            pool.retire_all()

    def resize(self, max_size: int | float) -> None:
        """Change ``max_size`` for every pool, present and future."""
        self.options = Options.parse({"max_size": max_size}, self.options)
        for pool in self.pools():
            pool.resize(max_size)

    def stats(self) -> Stats:
        """Return the sum over all pools. The counters include pools that are gone."""
        with lock:
            pools = self.pools()
            return add_up(self._totals, *[pool._coordinator.figures() for pool in pools])

    def describe(self) -> str:
        """Return a readable picture of every pool."""
        return "\n".join(pool.describe() for pool in self.pools()) or "no origins"

    def close(self, timeout: float = 0) -> None:
        """Close every pool, giving all loans ``timeout`` seconds to end. May yield."""
        check_seconds("timeout", timeout, zero=True)
        self._closed = True
        close_all(self.pools(), timeout)

    @property
    def name(self) -> str | None:
        return self.options.name

    @property
    def closed(self) -> bool:
        return self._closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        closed = " closed" if self._closed else ""
        return f"<{type(self).__name__}{name}{closed} origins={len(self._known)}>"

    def _make(
        self,
        key: Hashable,
        uri: str,
        maker: ConnectionMaker[RawT],
        given: PoolOptions,
        shared: bool,
    ) -> URIPool[RawT]:
        check_maker(maker)
        origin, options = origin_of(maker, uri), Options.parse(given, self.options)
        on_activity = partial(weakly(self._review), key, options.max_size) if shared else None
        pool: URIPool[RawT] = URIPool.__new__(URIPool)
        pool._open(Coordinator(uri, origin, maker, options, self._totals, on_activity))
        with lock:
            if self._closed:
                raise PoolClosed(f"{self!r}: the pool is closed")
            self._known[key] = pool
        return pool

    def _review(self, key: Hashable, first_size: float) -> None:
        """Keep a pool while it has anything to lose, and otherwise let it go."""
        pool = self._known.get(key)
        if pool is None:
            return
        inner = pool._coordinator
        busy = (
            inner.schedule.awake_on is not None or inner.inventory.open or inner.connector.running
        )
        resized = pool.max_size not in (first_size, self.options.max_size)
        if not pool.closed and (busy or resized or inner.options.min_idle):
            self._active[key] = pool
        else:
            self._active.pop(key, None)

    def _forget_totals(self) -> None:
        self._totals.clear()
