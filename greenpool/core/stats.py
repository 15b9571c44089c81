"""A pool's figures."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from greenpool.core.hubs import native_lock

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool


@dataclass(frozen=True, slots=True)
class Stats:
    """A snapshot. The first five are gauges; the rest are counters, which never fall."""

    size: int = 0
    idle: int = 0
    borrowed: int = 0
    waiting: int = 0
    connecting: int = 0
    borrows: int = 0
    created: int = 0
    closed: int = 0
    connect_failures: int = 0
    connect_timeouts: int = 0
    borrow_timeouts: int = 0
    late_closed: int = 0
    reclaimed: int = 0


_ZEROS = {field.name: 0 for field in fields(Stats)}


class Counters:
    """Totals for one pool, which also feed its router's so that those outlive it."""

    def __init__(self, parent: Counters | None = None) -> None:
        self.parent = parent
        self.reset()

    def reset(self) -> None:
        self._totals: dict[str, int] = {}
        self._lock = native_lock()

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._totals[name] = self._totals.get(name, 0) + amount
        if self.parent is not None:
            self.parent.add(name, amount)

    def collect_borrows(self, local: LocalPool[Any]) -> int:
        """Take over the borrows that a hub has been counting without a lock, and return them."""
        with (self.parent or self)._lock, self._lock:
            borrows, local.loans.count = local.loans.count, 0
            self.add("borrows", borrows)
        return borrows

    def snapshot(self, parts: Iterable[LocalPool[Any]]) -> Stats:
        with self._lock:
            figures = _ZEROS | self._totals
            for local in parts:
                figures["size"] += len(local.states)
                figures["idle"] += len(local.idle) + len(local.housekeeper.pinging)
                figures["borrowed"] += len(local.loans.out)
                figures["waiting"] += len(local.queue.waiters)
                figures["connecting"] += len(local.connector.attempts)
                figures["borrows"] += local.loans.count
        return Stats(**figures)
