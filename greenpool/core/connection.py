"""Level 4: all that a pool knows about a transport."""

from collections.abc import Callable
from typing import Protocol

from greenpool.balancing.endpoint import Outcome


class Connection[RawT]:
    """One connection. A subclass sets ``raw`` and defines ``is_open`` and ``close``."""

    #: What the borrower uses.
    raw: RawT
    #: Shown in logs and reprs.
    local_address: str | None = None
    #: The address of the other end.
    peer: str | None = None
    #: How many loans may be out at once. Read afresh each time; 0 means draining.
    max_borrowers: int = 1
    #: Loans are independent streams, even while ``max_borrowers`` happens to be 1.
    multiplexed: bool = False
    #: It calls :meth:`changed` when it dies, so the pool need not poll it while it is idle.
    reports_death: bool = False
    #: It was made unconnected, for its first borrower to connect. Until then it is neither
    #: counted as created or closed, nor reported to the listener.
    deferred: bool = False
    #: While it is idle, it may go to another native thread. The pool then calls :meth:`move`.
    movable: bool = False
    #: While this is false, the next borrower must call :meth:`get_ready` first.
    ready: bool = True
    #: Closing must wait for work that a borrower abandoned, so it is done in the background.
    slow_close: bool = False

    _on_change: Callable[[], None] | None = None

    def is_open(self) -> bool:
        """Say whether it can be lent. Asked before every loan: be cheap, and never yield."""
        raise NotImplementedError(f"{type(self).__name__} does not define is_open()")

    def close(self) -> None:
        """Close it. Called at most once, never during a loan, perhaps from another thread."""
        raise NotImplementedError(f"{type(self).__name__} does not define close()")

    def move(self) -> None:
        """Bind it to this thread's hub. The last one may be running, or gone. Never yields."""

    def get_ready(self) -> bool:
        """Finish what ``reset`` began without waiting. False retires it. May yield."""
        return True

    def lend(self) -> RawT:
        """Begin a loan and return its raw object. Never yields."""
        return self.raw

    def outcome(self, raw: RawT, error: BaseException | None) -> Outcome:
        """Say how the server did in this loan, if it is one of several. Never yields."""
        return "answered" if error is None else "failed" if isinstance(error, OSError) else None

    def reset(self, raw: RawT, error: BaseException | None) -> bool:
        """End the loan of ``raw``, which ``error`` cut short. False retires it. May yield."""
        return error is None

    def ping(self) -> bool:
        """Keep an idle connection alive. False retires it. May yield."""
        return self.is_open()

    def fileno(self) -> int | None:
        """Return the descriptor of its socket, or ``None`` if there is none or it is closed.

        With it, the pool watches an idle connection instead of polling it, and cuts a forked
        child off from the socket at once.
        """
        return None

    def changed(self) -> None:
        """Call this when ``max_borrowers`` has risen or the connection has died. Never yields."""
        if (tell := self._on_change) is not None:  # read once: another thread may clear it
            tell()


class ConnectionMaker[RawT](Protocol):
    """Makes connections. It may also have:

    - ``origin(uri) -> str``, which checks a URI and gives the key that it is pooled under;
    - ``multiplexed = True``, if one connection is likely to serve many borrowers;
    - ``deferred = True``, if it does no I/O and leaves the connecting to the first borrower.
    """

    def make_connection(self, uri: str) -> Connection[RawT]:
        """Connect, closing whatever was opened on any ``BaseException``. May yield.

        It runs in a greenlet of its own, and the pool owns the deadline.
        """


def origin_of[RawT](maker: ConnectionMaker[RawT], uri: str) -> str:
    """Return the key that ``uri`` is pooled under."""
    if not isinstance(uri, str):
        raise TypeError(f"the URI must be a string, not {type(uri).__name__}")
    key = maker.origin(uri) if hasattr(maker, "origin") else uri
    if not isinstance(key, str):
        raise TypeError(f"{type(maker).__name__}.origin() returned a {type(key).__name__}")
    return key


def check_maker(maker: object) -> None:
    if isinstance(maker, type) or not callable(getattr(maker, "make_connection", None)):
        # Not its repr: a URI given in its place may hold a password.
        given = repr(maker) if isinstance(maker, type) else f"a {type(maker).__name__}"
        raise TypeError(f"the maker must be an object with make_connection(uri), not {given}")


def address_of[RawT](connection: Connection[RawT], *, peer: bool = False) -> str | None:
    """Return one of its addresses, which as a property may fail once the connection is dead."""
    try:
        return connection.peer if peer else connection.local_address
    except Exception:
        return None


def descriptor_of[RawT](connection: Connection[RawT]) -> int | None:
    """Return ``fileno()``, which may fail or be negative once the connection is dead."""
    try:
        descriptor = connection.fileno()
        return descriptor if descriptor is not None and descriptor >= 0 else None
    except Exception:
        return None
