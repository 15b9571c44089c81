"""Level 3: one loan."""

import sys
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from types import TracebackType
from typing import Any, Protocol
from weakref import ref

from greenpool.core.connection import Connection
from greenpool.core.errors import InvalidToken
from greenpool.core.state import ConnectionState


class Loan:
    """The pool's record of one loan.

    While it is out, only its token holds it, so it dies with a token that is dropped. Restored
    ones are used again, because making ``watch`` would add a tenth to a warm borrow.
    """

    __slots__ = (
        "__weakref__",
        "asked",
        "holder",
        "in_hook",
        "since",
        "stack",
        "state",
        "warned",
        "watch",
    )

    def __init__(self, on_drop: Callable[[ref[Loan]], object]) -> None:
        #: Its key among the loans that are out.
        self.watch = ref(self, on_drop)
        #: Its connection, while it is out.
        self.state: ConnectionState[Any] | None = None
        #: The greenlet that borrowed it or is restoring it, and when that began.
        self.holder: Any = None
        self.since = 0.0
        #: If its caller had to wait: since when, and with what deadline.
        self.asked: tuple[float, float] | None = None
        #: False only between the hooks that begin the loan and the one that ends it.
        self.in_hook = True
        #: Used only under ``hold_warning``.
        self.stack: Sequence[FrameSummary] = ()
        self.warned = False


class Issuer(Protocol):
    """What a token needs of the pool that issued it."""

    def restore(self, token: Token[Any], error: BaseException | None) -> None: ...

    def _connected(self, token: Token[Any], seconds: float, error: Exception | None) -> bool: ...


class Token[RawT]:
    """One loan of a connection. As a context manager, it restores itself on exit."""

    __slots__ = ("__weakref__", "_handling", "_loan", "_pool", "_raw", "_state")

    def __init__(self, pool: Issuer, state: ConnectionState[RawT], raw: RawT, loan: Loan) -> None:
        self._pool = pool  # a pool with a loan out is never collected
        self._state = state
        self._raw = raw
        self._loan: Loan | None = loan  # ``None`` once restored
        self._handling = sys.exception()  # already in flight, so not this loan's error

    @property
    def raw(self) -> RawT:
        """What the borrower uses. Raises :class:`InvalidToken` once the loan has ended."""
        if self._loan is None:
            raise InvalidToken("the token was restored: its connection may be someone else's now")
        return self._raw

    @property
    def connection(self) -> Connection[RawT]:
        """The maker's connection."""
        return self._state.connection

    @property
    def state(self) -> ConnectionState[RawT]:
        """The pool's record of the connection."""
        return self._state

    def connected(self, seconds: float) -> None:
        """Report that the borrower has connected a ``deferred`` connection."""
        self._pool._connected(self, seconds, None)

    def connect_failed(self, error: Exception, seconds: float) -> bool:
        """Report that it could not. True: descriptors were freed, so try again. May yield."""
        return self._pool._connected(self, seconds, error)

    def __enter__(self) -> Token[RawT]:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._pool.restore(self, error)

    def __repr__(self) -> str:
        return f"<Token {'on loan' if self._loan else 'restored'} {self._state!r}>"
