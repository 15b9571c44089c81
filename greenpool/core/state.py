"""Level 3: the state of one connection.

::

    NOT_BORROWED_VALID   <-- borrow, restore -->   BORROWED_VALID
            | expire                                    | expire
    NOT_BORROWED_EXPIRED <------ last restore --   BORROWED_EXPIRED
            | close
          CLOSED

Retiring a connection is expiring it early, so the pool has one way out and it passes through
"not borrowed". ``MOVES`` has every legal move, and any other is an ``AttributeError``.
"""

import enum
from time import monotonic
from typing import Any

from greenpool.core.connection import Connection, address_of
from greenpool.forking import own_random

jitter = own_random.uniform


class State(enum.Enum):
    """Where a connection stands in its life."""

    NOT_BORROWED_VALID = enum.auto()
    BORROWED_VALID = enum.auto()
    NOT_BORROWED_EXPIRED = enum.auto()
    BORROWED_EXPIRED = enum.auto()
    CLOSED = enum.auto()

    #: Where each move leads. ``MOVES`` fills these in.
    after_borrow: State
    after_last_restore: State
    after_expiry: State
    after_close: State


MOVES = (
    (State.NOT_BORROWED_VALID, "borrow", State.BORROWED_VALID),
    (State.BORROWED_VALID, "borrow", State.BORROWED_VALID),
    (State.BORROWED_VALID, "last_restore", State.NOT_BORROWED_VALID),
    (State.BORROWED_EXPIRED, "last_restore", State.NOT_BORROWED_EXPIRED),
    (State.NOT_BORROWED_VALID, "expiry", State.NOT_BORROWED_EXPIRED),
    (State.BORROWED_VALID, "expiry", State.BORROWED_EXPIRED),
    (State.NOT_BORROWED_EXPIRED, "close", State.CLOSED),
)
for _before, _move, _after in MOVES:
    setattr(_before, f"after_{_move}", _after)


class Reason(enum.Enum):
    """Why a connection is retired. Events and logs show the value."""

    MAX_LIFETIME = "max_lifetime"
    IDLE_TIMEOUT = "idle_timeout"
    DEAD = "dead"
    DRAINING = "draining"
    INTERRUPTED = "interrupted"
    NOT_REUSABLE = "not reusable"
    DISCARDED = "discarded"
    RETIRE_ALL = "retire_all"
    RESIZE = "resize"
    POOL_CLOSED = "pool closed"
    POOL_COLLECTED = "pool collected"
    INHERITED = "inherited"
    FRESH_WANTED = "a new connection was asked for"
    TOKEN_DROPPED = "token dropped"
    DESCRIPTORS_SHORT = "descriptors were short"
    OTHER_THREAD = "needed by another thread"
    RESTORED_ELSEWHERE = "restored on another thread"
    THREAD_ENDED = "its thread ended"
    EJECTED = "ejected"
    NOT_AN_ENDPOINT = "no longer an endpoint"
    REBALANCED = "rebalanced"
    MAX_BORROWERS_FAILED = "max_borrowers failed"
    MOVE_FAILED = "move() failed"
    GET_READY_FAILED = "get_ready() failed"
    IS_OPEN_FAILED = "is_open() failed"
    LEND_FAILED = "lend() failed"
    RESET_FAILED = "reset() failed"
    PING_FAILED = "ping() failed"


class ConnectionState[RawT]:
    """A pool's record of one connection. Only the pool's inventory changes it."""

    __slots__ = (
        "__weakref__",
        "borrowers",
        "connection",
        "created_at",
        "expires_at",
        "hub",
        "idle_since",
        "moved",
        "multiplexed",
        "peer",
        "pinged_at",
        "reason",
        "stage",
    )

    def __init__(self, connection: Connection[RawT], hub: Any, now: float, lifetime: float) -> None:
        self.connection = connection
        self.peer = address_of(connection, peer=True)
        #: Its state as of its last move.
        self.stage = State.NOT_BORROWED_VALID
        #: Loans that are out, or a ping in flight. It is zero unless the state is "borrowed".
        self.borrowers = 0
        #: Why it was retired. It is set exactly when the state becomes "expired".
        self.reason: str | None = None
        #: The hub that has it or had it last, and whether ``move()`` is still owed for that.
        self.hub = hub
        self.moved = False
        self.multiplexed = bool(connection.multiplexed)
        self.created_at = self.idle_since = self.pinged_at = now
        # Connections made together must not all expire together.
        self.expires_at = now + lifetime * jitter(0.9, 1.0)

    def can_serve(self, hub: object) -> bool:
        """Say whether a borrower on ``hub`` could have it. One that is in use never moves."""
        return self.hub is hub or (self.connection.movable and not self.borrowers)

    def finish_move(self) -> None:
        """Pay the ``move()`` that is owed. Only the thread that now has it may call this."""
        if self.moved:
            self.moved = False
            self.connection.move()

    def is_new_since(self, moment: float) -> bool:
        """Say whether it was made after ``moment`` (monotonic), and no loan of it has ended."""
        return self.idle_since == self.created_at >= moment

    @property
    def state(self) -> State:
        """Its state now. It has expired once its time is up, even before the pool has looked."""
        return self.stage.after_expiry if self.expired and self.reason is None else self.stage

    @property
    def borrowed(self) -> bool:
        return self.borrowers > 0

    @property
    def expired(self) -> bool:
        return self.reason is not None or monotonic() >= self.expires_at

    @property
    def closed(self) -> bool:
        return self.stage is State.CLOSED

    @property
    def borrowable(self) -> bool:
        return not self.expired and self.borrowers < self.connection.max_borrowers

    def __repr__(self) -> str:
        address = address_of(self.connection)
        return (
            f"<ConnectionState {self.state.name} age={monotonic() - self.created_at:.1f}s"
            f" borrowers={self.borrowers}{f' local={address}' if address else ''}>"
        )
