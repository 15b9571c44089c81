"""psycopg 3.

Its own waiting has no read timeout, and blocks the hub unless gevent patched before it was
imported. A pool's connections do their waiting here instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from operator import attrgetter
from time import monotonic
from typing import Any
from weakref import ref

import psycopg
from gevent.lock import BoundedSemaphore
from psycopg import _conninfo_attempts, errors, waiting

from greenpool.forking import on_fork, sever
from greenpool.makers.dbapi.hooks import SocketModule, addresses_of, hook
from greenpool.makers.dbapi.libpq import ACTIVE, IDLE, QUIET, LibpqConnection, Line, open_descriptor

# What psycopg expects of a wait whose own ``timeout`` has passed. Older versions set none.
_WaitTimeout = getattr(errors, "_WaitTimeout", errors.ConnectionTimeout)
# Behind the properties, which would be four more calls at every restore.
_read_settings = attrgetter(
    "_autocommit", "_isolation_level", "_read_only", "_deferrable", "row_factory", "cursor_factory"
)


class _Line(Line):
    """Takes the place of one connection's ``wait`` method."""

    def __init__(self, raw: Any) -> None:
        super().__init__()
        self._pgconn = raw.pgconn
        self._raw = ref(raw)

    def wait(
        self, steps: Generator[int, int, Any], interval: float = 0.1, timeout: float | None = None
    ) -> Any:
        """Run one of psycopg's operations to its end. Yields."""
        pgconn = self._pgconn
        deadline = math.inf if timeout is None else monotonic() + timeout
        try:
            events = next(steps)
            while True:
                if pgconn.transaction_status == ACTIVE:
                    self._await_server(events)
                    events = steps.send(events)
                    continue
                # No reply is owed, as when listening for notifications, so silence is no fault.
                pause = max(min(interval, deadline - monotonic()), 0)
                events = steps.send(events if self.wait_for(pgconn.socket, events, pause) else 0)
                if monotonic() >= deadline:
                    raise _WaitTimeout("wait timeout expired")
        except StopIteration as finished:
            return finished.value

    def _await_server(self, events: int) -> None:
        try:
            if not self.wait_for(self._pgconn.socket, events, self.timeout):
                raise psycopg.OperationalError(self.give_up())
        except BaseException as error:
            try:
                if isinstance(error, KeyboardInterrupt) and (raw := self._raw()):
                    with suppress(psycopg.Error):
                        raw.cancel_safe(timeout=5)  # as psycopg does
            finally:
                self._pgconn.finish()  # left open, it would refuse even a rollback
            raise


class DriverConnection(LibpqConnection):
    raw_type = psycopg.Connection
    failed_transaction = errors.InFailedSqlTransaction
    settings = (
        "autocommit",
        "isolation_level",
        "read_only",
        "deferrable",
        "row_factory",
        "cursor_factory",
    )

    def __init__(self, raw: Any, read_timeout: float) -> None:
        self._pgconn = raw.pgconn
        super().__init__(raw, read_timeout, _line_of(raw))
        self._read_settings = _read_settings

    # The next two are shortcuts: they answer the usual case with no further Python call.

    def is_open(self) -> bool:
        return self._pgconn.transaction_status in QUIET and not (
            self.cohort.in_doubt or self._readable()
        )

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        pgconn = self._pgconn
        return (
            error is None
            and pgconn.transaction_status == IDLE
            and self._line.waiting_on is None
            and not (pgconn.pipeline_status or raw._tpc or self._timeout_changed)
            and _read_settings(raw) == self._expected
        ) or super().reset(raw, error)

    def is_quiet(self) -> bool:
        pgconn = self._pgconn
        return (
            pgconn.transaction_status in QUIET
            and self._line.waiting_on is None
            and not pgconn.pipeline_status
        )

    def in_transaction(self) -> bool:
        # A prepared two-phase transaction looks idle. It refuses the rollback, and is retired.
        return bool(self._pgconn.transaction_status != IDLE or self.raw._tpc)


def _line_of(raw: Any) -> _Line:
    if not isinstance(raw.wait.__self__, _Line):
        raw.wait = _Line(raw).wait
        raw.lock = BoundedSemaphore()  # an unpatched lock would stop the hub, now that waits yield
        on_fork(raw, lambda raw: sever(open_descriptor(raw)))
    line: _Line = raw.wait.__self__
    return line


def _initialize(original: Callable[..., None], raw: Any, *args: Any, **kwargs: Any) -> None:
    original(raw, *args, **kwargs)
    _line_of(raw)


def _wait_to_connect(
    original: object,
    steps: Generator[tuple[int, int], int, Any],
    interval: float = 0.1,
    timeout: float | None = None,
) -> Any:
    line = Line()
    on_fork(line, lambda line: sever(line.waiting_on))
    deadline = math.inf if timeout is None else monotonic() + timeout
    with closing(steps):
        try:
            descriptor, events = next(steps)
            while monotonic() < deadline:
                ready = line.wait_for(descriptor, events, interval)
                descriptor, events = steps.send(events if ready else 0)
        except StopIteration as finished:
            return finished.value
    raise _WaitTimeout("wait timeout expired")


def _getaddrinfo(host: str, port: object, **hints: int) -> list[tuple[Any, ...]]:
    return [(0, 0, 0, "", (address, port)) for address in addresses_of(host)]


hook(psycopg.Connection, "__init__", _initialize)
hook(waiting, "wait_conn", _wait_to_connect)
if hasattr(waiting, "wait_connect"):  # in newer versions; it may be C that bypasses ``wait_conn``
    hook(waiting, "wait_connect", lambda _, *args, **kw: waiting.wait_connect_gen(*args, **kw))
vars(_conninfo_attempts)["socket"] = SocketModule(getaddrinfo=_getaddrinfo)
