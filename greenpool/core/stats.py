"""A pool's figures."""

from dataclasses import dataclass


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
    passed_over: int = 0


#: Some of the fields of ``Stats``, by name.
type Figures = dict[str, int]


def add_up(*parts: Figures) -> Stats:
    total: Figures = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0) + amount
    return Stats(**total)
