"""The errors that a pool raises."""


class PoolError(Exception):
    """The base of every error that a pool raises."""


class BorrowTimeout(PoolError, TimeoutError):
    """No connection came within the borrow's timeout."""


class PoolFull(PoolError):
    """Every connection is in use, and ``max_waiters`` callers are queued already."""


class PoolClosed(PoolError):
    """The pool was closed before or during the borrow."""


class ConnectError(PoolError):
    """The maker could not connect. Its error is the ``__cause__``."""


class ConnectTimeout(ConnectError, TimeoutError):
    """The maker did not finish within ``connect_timeout``."""


class InvalidToken(PoolError, ValueError):
    """A token was given to the wrong pool, or used after it was restored."""


class UncommittedWrites(PoolError):
    """A loan ended normally with writes that were not committed, so they were rolled back.

    A connection's ``reset`` raises it once the connection is clean and can be lent again.
    """
