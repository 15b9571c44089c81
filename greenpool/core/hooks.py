"""Calls to a maker and to its connections, any of which may raise, hang or return rubbish."""

import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent

from greenpool.balancing.endpoint import Outcome
from greenpool.core.connection import Connection, ConnectionMaker, address_of
from greenpool.core.descriptors import descriptors
from greenpool.core.reporter import Reporter, pool_log
from greenpool.core.state import ConnectionState
from greenpool.hubs import for_timer, time_limit


class HookTimeout(BaseException):
    """Thrown into a hook that has hung. Not an ``Exception``, so that it is not swallowed."""


class DeadOnArrival(ConnectionError):
    def __init__(self) -> None:
        super().__init__("the new connection was closed already, or held unread data")


def make_connection[RawT](maker: ConnectionMaker[RawT], uri: str) -> Connection[RawT]:
    """Call the maker, again if descriptors ran out and some could be freed. May yield."""
    while True:
        began = monotonic()
        try:
            connection = maker.make_connection(uri)
            break
        except Exception as error:
            if not descriptors.relieve(error, began):
                raise
    if not isinstance(connection, Connection):
        kind = type(connection).__name__
        raise TypeError(f"make_connection() returned a {kind}, not a greenpool.Connection")
    if connection._on_change is not None:
        raise ValueError("make_connection() returned a connection that is pooled already")
    return connection


def first_capacity(connection: Connection[Any]) -> int:
    """Return how many borrowers a new connection can take, or raise if it is of no use."""
    capacity = connection.max_borrowers
    if not isinstance(capacity, (int, float)):
        raise TypeError(f"max_borrowers must be a number, not {capacity!r}")
    if not (capacity >= 1 and connection.is_open()):
        raise DeadOnArrival
    return min(capacity, 2**31)


def has_room(state: ConnectionState[Any], beside: int) -> bool:
    """Say whether it could take a borrower ``beside`` that many others."""
    try:
        return beside < state.connection.max_borrowers
    except Exception:  # whoever takes it will meet the same error, and retire it
        return True


def outcome[RawT](connection: Connection[RawT], raw: RawT, error: BaseException | None) -> Outcome:
    try:
        return connection.outcome(raw, error)
    except Exception:  # which is no evidence about the server
        return None


def ping(connection: Connection[Any], limit: float, reporter: Reporter) -> bool:
    """Ping it within ``limit``. May yield."""
    try:
        with time_limit(limit):
            return (connection.ready or connection.get_ready()) and connection.ping()
    except (Exception, gevent.Timeout) as error:
        reporter.warn_of("ping() failed", error)
        return False


def unattended(reporter: Reporter, chore: Callable[..., object], *args: object) -> None:
    """Run a chore that calls hooks, with no caller to raise to. May yield."""
    try:
        chore(*args)
    except gevent.Timeout as error:
        reporter.warn_of("a hook timed out", error)


def close(connection: Connection[Any], reason: object, limit: float, reporter: Reporter) -> None:
    """Close it within ``limit``, and log why. May yield."""
    logged = pool_log.isEnabledFor(logging.DEBUG)
    address = (logged and address_of(connection)) or "a connection"
    timeout = gevent.Timeout(for_timer(limit))
    try:
        with timeout:
            connection.close()
    except BaseException as error:
        if error is not timeout and not isinstance(error, Exception):
            raise
        text = "it outlasted connect_timeout" if error is timeout else reporter.in_words(error)
        pool_log.warning("%s: close() failed: %s", reporter.label, text)
    finally:
        if logged:
            pool_log.debug("%s: closed %s: %s", reporter.label, address, reason)
