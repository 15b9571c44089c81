"""Level 3: one loan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from traceback import FrameSummary
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic
from weakref import ref

from greenpool.core.connection import Connection, RawT
from greenpool.core.errors import InvalidToken
from greenpool.core.state import ConnectionState

if TYPE_CHECKING:
    from greenpool.core.loans import Loans
    from greenpool.core.uri_pool import URIPool


class Loan:
    """The pool's record of one loan.

    While it is out, only its token holds it, so it dies with a token that is dropped. Restored
    ones are used again, because making ``watch`` would add a tenth to a warm borrow.
    """

    __slots__ = ("__weakref__", "holder", "in_hook", "since", "stack", "warned", "watch")

    def __init__(self, on_drop: Callable[[ref[Loan]], object]) -> None:
        #: Its key among the loans that are out.
        self.watch = ref(self, on_drop)
        #: The greenlet that borrowed it or is restoring it, and when that began.
        self.holder: Any = None
        self.since = 0.0
        #: False only between the hooks that begin the loan and the one that ends it.
        self.in_hook = True
        #: Used only under ``hold_warning``.
        self.stack: Sequence[FrameSummary] = ()
        self.warned = False


class Token(Generic[RawT]):
    """One loan of a connection. As a context manager, it restores itself on exit."""

    # ``borrow`` fills these in: an ``__init__`` call would add a tenth to a warm borrow.
    __slots__ = ("__weakref__", "_handling", "_loan", "_loans", "_pool", "_raw", "_state")

    _pool: URIPool[RawT]  # a pool with a loan out is never collected
    _loans: Loans[RawT]
    _state: ConnectionState[RawT]
    _raw: RawT
    _loan: Loan | None  # ``None`` once restored
    _handling: BaseException | None  # already in flight at borrow, so not this loan's error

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

    def __enter__(self) -> Token[RawT]:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._loans.end(self, error)

    def __repr__(self) -> str:
        return f"<Token {'on loan' if self._loan else 'restored'} {self._state!r}>"


class Lease(Generic[RawT]):
    """What ``connection()`` returns: it borrows on entry, gives the raw object, and restores."""

    __slots__ = ("_connect_timeout", "_pool", "_timeout", "_token")

    def __init__(
        self, pool: URIPool[RawT], timeout: float | None, connect_timeout: float | None
    ) -> None:
        self._pool = pool
        self._timeout = timeout
        self._connect_timeout = connect_timeout
        self._token: Token[RawT] | None = None

    def __enter__(self) -> RawT:
        token = self._pool.borrow(timeout=self._timeout, connect_timeout=self._connect_timeout)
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
        if token is not None:
            token._loans.end(token, error)
