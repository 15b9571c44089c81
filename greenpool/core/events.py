"""What a pool tells its listener."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from greenpool.balancing.endpoint import EndpointHealth
from greenpool.core.stats import Stats

type EventKind = Literal[
    "connected",
    "connect_failed",
    "late_closed",
    "borrowed",
    "restored",
    "retired",
    "timed_out",
    "passed_over",
    "rejected",
    "reclaimed",
    "ejected",
    "readmitted",
]


class EventSource(Protocol):
    """One origin's pool in one process, as a listener sees it.

    It is hashable and can be weakly referenced. Holding it does not keep the pool open.
    """

    @property
    def max_size(self) -> float: ...

    @property
    def closed(self) -> bool:
        """Whether the pool was closed or collected, or was left behind by a fork."""

    def stats(self) -> Stats: ...

    def endpoints(self) -> list[EndpointHealth]: ...


@dataclass(slots=True)
class Event:
    """Something that happened in a pool."""

    kind: EventKind
    #: The pool's ``name``.
    name: str | None
    #: Its origin, without credentials.
    origin: str
    #: How long the connect, wait or loan took, or the age of a retired connection.
    seconds: float
    #: Why a connection was retired, a connect failed, or an endpoint was ejected.
    reason: str | None
    #: Where it came from: the same object for all of a pool's events.
    source: EventSource = field(repr=False, compare=False)
    #: The address that was connected to, tried, ejected or readmitted.
    peer: str | None = None
