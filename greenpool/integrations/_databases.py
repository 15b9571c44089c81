"""What the SQLAlchemy and Django integrations share."""

from __future__ import annotations

from greenpool.core.errors import PoolError


def driver_error(error: PoolError, operational_error: type[Exception]) -> BaseException:
    """Return what the framework expects in place of ``error``: the driver's own exception.

    Many callers may hear of one failed connect, and each gets a copy to add its traceback to.
    """
    cause = error.__cause__
    if not isinstance(cause, Exception):
        return operational_error(str(error))
    # Not by calling the class: its arguments need not be the ones that it stores.
    copy = type(cause).__new__(type(cause), *cause.args)
    copy.args = cause.args
    vars(copy).update(vars(cause))
    return copy
