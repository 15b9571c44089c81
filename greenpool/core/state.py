"""Level 3: the state of one connection.

::

    NOT_BORROWED_VALID   <-- borrow, restore -->   BORROWED_VALID
            | expire                                    | expire
    NOT_BORROWED_EXPIRED <------ last restore --   BORROWED_EXPIRED
            | close
          CLOSED

Retiring a connection is expiring it early, so the pool has one way out and it passes through
"not borrowed".
"""

from __future__ import annotations

import enum
import math
import random
from time import monotonic
from typing import Generic

from greenpool.core.connection import Connection, RawT, address_of

#: Jitter comes from the system, so it disturbs no seeded program and differs between forks.
jitter = random.SystemRandom().uniform


class State(enum.Enum):
    """Where a connection stands in its life."""

    NOT_BORROWED_VALID = enum.auto()
    BORROWED_VALID = enum.auto()
    NOT_BORROWED_EXPIRED = enum.auto()
    BORROWED_EXPIRED = enum.auto()
    CLOSED = enum.auto()


_OPEN_STATES = {  # by (borrowed, expired)
    (False, False): State.NOT_BORROWED_VALID,
    (True, False): State.BORROWED_VALID,
    (False, True): State.NOT_BORROWED_EXPIRED,
    (True, True): State.BORROWED_EXPIRED,
}


class ConnectionState(Generic[RawT]):
    """A pool's record of one connection. Only the pool changes it."""

    __slots__ = (
        "__weakref__",
        "borrowers",
        "closed",
        "connection",
        "created_at",
        "expires_at",
        "idle_since",
        "multiplexed",
        "pinged_at",
        "reason",
    )

    def __init__(self, connection: Connection[RawT], max_lifetime: float) -> None:
        self.connection = connection
        self.created_at = self.idle_since = self.pinged_at = monotonic()
        # Connections made together must not all expire together.
        self.expires_at = self.created_at + max_lifetime * jitter(0.9, 1.0)
        #: Tokens out, plus grants to waiters that have yet to wake, plus a ping in flight.
        self.borrowers = 0
        self.multiplexed = bool(connection.multiplexed)
        self.closed = False
        #: Why it was retired. The first reason stands.
        self.reason: str | None = None

    def expire(self, reason: str) -> None:
        """Stop it being lent. Safe from any thread."""
        self.reason = self.reason or reason
        self.expires_at = -math.inf

    def is_new_since(self, moment: float) -> bool:
        """Say whether it was made after ``moment`` (monotonic), and no loan of it has ended."""
        return self.idle_since == self.created_at >= moment

    @property
    def borrowed(self) -> bool:
        return self.borrowers > 0

    @property
    def expired(self) -> bool:
        return monotonic() >= self.expires_at

    @property
    def borrowable(self) -> bool:
        return not (self.closed or self.expired) and self.borrowers < self.connection.max_borrowers

    @property
    def state(self) -> State:
        return State.CLOSED if self.closed else _OPEN_STATES[self.borrowed, self.expired]

    def __repr__(self) -> str:
        address = address_of(self.connection)
        return (
            f"<ConnectionState {self.state.name} age={monotonic() - self.created_at:.1f}s"
            f" borrowers={self.borrowers}{f' local={address}' if address else ''}>"
        )
