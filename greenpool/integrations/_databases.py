"""What the SQLAlchemy and Django integrations share."""

from collections.abc import Mapping
from typing import Any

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


def time_to_try_every_host(parameters: Mapping[str, Any]) -> float:
    """Return how long the driver's own ``connect_timeout`` lets it take, or 0 if it has none."""
    seconds = max(float(parameters.get("connect_timeout") or 0), 0)
    return seconds * len(str(parameters.get("host") or parameters.get("hostaddr")).split(","))


def describe_place(kind: str, host: object, port: object, database: object) -> str:
    """Return a pool's origin, which has no credentials in it."""
    address = ":".join(str(part) for part in (host, port) if part)
    return f"{kind}://{address}/{database or ''}"
