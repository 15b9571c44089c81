"""psycopg 3.

Its own waiting has no read timeout, and blocks the hub unless gevent patched before it was
imported. A pool's connections do their waiting here instead.
"""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from inspect import getfile
from operator import attrgetter
from time import monotonic
from typing import Any
from weakref import ref

import psycopg
from gevent.lock import BoundedSemaphore
from psycopg import _conninfo_attempts, errors, generators, waiting
from psycopg.adapt import AdaptersMap
from psycopg.pq.misc import find_libpq_full_path

from greenpool.forking import on_fork, sever
from greenpool.hubs import weakly
from greenpool.makers.dbapi.hooks import (
    SocketModule,
    addresses_of,
    hook,
    recording,
    start_recording,
    wrap_method,
)
from greenpool.makers.dbapi.libpq import (
    ACTIVE,
    IDLE,
    IN_TRANSACTION,
    QUIET,
    LibpqConnection,
    SocketWaits,
    open_descriptor,
)
from greenpool.makers.dbapi.postgresql import HAS_WRITTEN
from greenpool.makers.dbapi.server import ConnectionGroup
from greenpool.makers.dbapi.waits import Silence
from greenpool.wire.private.psycopg import CONNECTIONS

CONNECTIONS.require()

# Behind the properties, which would be five more calls at every restore.
_read_settings = attrgetter(
    *("_autocommit", "_isolation_level", "_read_only", "_deferrable"),
    *("row_factory", "cursor_factory", "server_cursor_factory", "_prepared.prepare_threshold"),
)
_ROWS, _ERROR = int(psycopg.pq.ExecStatus.TUPLES_OK), int(psycopg.pq.ExecStatus.FATAL_ERROR)


class _Waits(SocketWaits):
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
                self.descriptor = pgconn.socket
                if pgconn.transaction_status == ACTIVE:
                    self.await_server(events)
                    events = steps.send(events)
                    continue
                # No reply is owed, as when listening for notifications, so silence is no fault.
                pause = max(min(interval, deadline - monotonic()), 0)
                events = steps.send(events if self._listen(events, pause) else 0)
                if monotonic() >= deadline:
                    raise errors._WaitTimeout("wait timeout expired")
        except StopIteration as finished:
            return finished.value
        except psycopg.DatabaseError as error:
            if isinstance(pooled := DriverConnection.of(self._raw()), DriverConnection):
                pooled.note_error(error)
            raise

    def await_server(self, events: int) -> None:
        try:
            super().await_server(events)
        except BaseException as error:
            self._pgconn.finish()  # left open, it would refuse even a rollback
            if isinstance(error, Silence):
                raise psycopg.OperationalError(str(error)) from None
            raise

    def _listen(self, events: int, seconds: float) -> bool:
        self.waiting = True
        try:
            return self.wait_for(events, seconds)
        finally:
            self.waiting = False


class DriverConnection(LibpqConnection):
    raw_type = psycopg.Connection
    failed_transaction = errors.InFailedSqlTransaction
    settings = (
        *("autocommit", "isolation_level", "read_only", "deferrable"),
        *("row_factory", "cursor_factory", "server_cursor_factory", "prepare_threshold"),
    )

    def __init__(self, raw: Any, group: ConnectionGroup) -> None:
        self._pgconn = raw.pgconn
        self._last_result: Any = None
        super().__init__(raw, group, _waits_of(raw))
        self._read_settings = _read_settings
        raw.add_notice_handler(weakly(self._note_goodbye))

    @staticmethod
    def connect_with(parameters: dict[str, Any]) -> Any:
        return psycopg.connect(**parameters)

    @staticmethod
    def query_on(raw: Any, sql: str) -> list[Any]:
        result = _checked(raw, _send_and_wait(raw, sql.encode())[-1])
        encoding, columns = raw.info.encoding, range(result.nfields)
        rows = [[result.get_value(row, n) for n in columns] for row in range(result.ntuples)]
        return [[None if v is None else v.decode(encoding) for v in row] for row in rows]

    def parameters(self) -> dict[str, Any]:
        return {o.keyword.decode(): o.val.decode() for o in self._pgconn.info if o.val}

    def cancel_connection(self) -> Any:
        return self._pgconn.cancel_conn() if psycopg.capabilities.has_cancel_safe() else None

    def locate_libpq(self) -> tuple[str, int]:
        in_python = psycopg.pq.__impl__ == "python"
        path = find_libpq_full_path() if in_python else getfile(type(self._pgconn))
        return str(path), self._pgconn.pgconn_ptr

    def move(self) -> None:
        self.raw.lock = BoundedSemaphore()

    # The next two are shortcuts: they answer the usual case with no further Python call.

    def is_open(self) -> bool:
        if self._resetting:
            return super().is_open()
        return self._pgconn.transaction_status in QUIET and not (self.retired or self._readable())

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        pgconn = self._pgconn
        return (
            not (self.group.reset_session or error or self.write_refused or self._timeout_changed)
            and pgconn.transaction_status == IDLE
            and not (self.waits.waiting or pgconn.pipeline_status or raw._tpc)
            and _read_settings(raw) == self._expected
        ) or super().reset(raw, error)

    def is_quiet(self) -> bool:
        pgconn = self._pgconn
        return pgconn.transaction_status in QUIET and not (
            self.waits.waiting or pgconn.pipeline_status
        )

    def in_transaction(self) -> bool:
        # A prepared two-phase transaction looks idle. It refuses the rollback, and is retired.
        return bool(self._pgconn.transaction_status != IDLE or self.raw._tpc)

    def commit(self) -> None:
        self.check_can_commit(self._pgconn.transaction_status)
        if self._resets and self._in_plain_transaction():
            _checked(self.raw, self._end_transaction(b"COMMIT;")[0])
        else:
            self.raw.commit()

    def roll_back(self, *, check_writes: bool) -> bool:
        raw = self.raw
        check_writes &= self._pgconn.transaction_status == IN_TRANSACTION
        if not self._in_plain_transaction() or self._has_prepared():
            wrote = check_writes and self.query(HAS_WRITTEN)[0][0] is not None
            raw.rollback()
            return wrote
        raw._prepared.clear()  # as its own rollback does
        question = HAS_WRITTEN.encode() if check_writes else b""
        results = self._end_transaction(question + b";ROLLBACK;")
        if results[0].status == _ERROR:  # a server that does not know the question
            raw.rollback()
        return bool(results[0].status == _ROWS and results[0].get_value(0, 0) is not None)

    def remember_session(self, set_up: list[str]) -> None:
        super().remember_session(set_up)
        raw, reset = self.raw, self._reset
        self._scripts = reset.whole.encode(), reset.sparing_prepared.encode()
        self._good_answer = reset.expected and reset.expected.encode(raw.info.encoding)
        self._adapters = AdaptersMap(raw.adapters)
        self._handlers = list(raw._notice_handlers), list(raw._notify_handlers)

    def reset_driver(self) -> None:
        raw = self.raw
        raw._adapters = AdaptersMap(self._adapters)
        raw._notice_handlers[:], raw._notify_handlers[:] = self._handlers
        if raw._notifies_backlog:
            raw._notifies_backlog.clear()

    def send_reset(self) -> None:
        self._pgconn.send_query(self._scripts[self._has_prepared()])

    def read_reset(self) -> bool | None:
        pgconn = self._pgconn
        if pgconn.flush():  # not all of it could be sent, so the server is not reading
            return False
        pgconn.consume_input()
        while not pgconn.is_busy():
            if (result := pgconn.get_result()) is None:
                while pgconn.notifies():  # they were for the last borrower
                    pass
                return self._reset_worked(self._last_result)
            self._last_result = result
        return None

    def forget_prepared(self) -> None:
        self.raw._prepared._names.clear()

    def close_driver(self) -> None:
        self.raw.close()
        self._pgconn.finish()  # a broken connection counts as closed, but may still hold its socket

    def _note_goodbye(self, notice: errors.Diagnostic) -> None:
        """A server's last words become a notice if they are read along with an answer."""
        if notice.severity_nonlocalized == "FATAL":
            self.retired = True

    def _has_prepared(self) -> bool:
        prepared = self.raw._prepared
        return bool(prepared._names or prepared._to_flush)

    def _in_plain_transaction(self) -> bool:
        """Say whether psycopg would end it with one statement, and do nothing more."""
        raw = self.raw
        return self._pgconn.transaction_status == IN_TRANSACTION and not (
            raw._tpc or raw._num_transactions or raw._pipeline
        )

    def _end_transaction(self, sql: bytes) -> list[Any]:
        """Run ``sql``, with the reset in the same round trip. Yields."""
        if not self._resets:
            return _send_and_wait(self.raw, sql)
        results = _send_and_wait(self.raw, sql + self._scripts[self._has_prepared()])
        self._is_reset = self._reset_worked(results[-1])
        return results

    def _reset_worked(self, result: Any) -> bool:
        """An error ends a script, so the last result speaks for all."""
        return bool(result.status == _ROWS and result.get_value(0, 0) == self._good_answer)


def _send_and_wait(raw: Any, sql: bytes) -> list[Any]:
    with raw.lock:
        raw.pgconn.send_query(sql)
        results: list[Any] = raw.wait(generators.execute(raw.pgconn))
    return results


def _checked(raw: Any, result: Any) -> Any:
    if result.status == _ERROR:
        raise errors.error_from_result(result, encoding=raw.info.encoding)
    return result


def _waits_of(raw: Any) -> _Waits:
    if not isinstance(raw.wait.__self__, _Waits):
        raw.wait = _Waits(raw).wait
        raw.lock = BoundedSemaphore()  # an unpatched lock would stop the hub, now that waits yield
        start_recording(raw)
        on_fork(raw, lambda raw: sever(open_descriptor(raw)))
    waits: _Waits = raw.wait.__self__
    return waits


def _initialize(original: Callable[..., None], raw: Any, *args: Any, **kwargs: Any) -> None:
    original(raw, *args, **kwargs)
    _waits_of(raw)


def _wait_to_connect(
    original: object,
    steps: Generator[tuple[int, int], int, Any],
    interval: float = 0.1,
    timeout: float | None = None,
) -> Any:
    waits = SocketWaits()
    on_fork(waits, lambda waits: sever(waits.descriptor))
    deadline = math.inf if timeout is None else monotonic() + timeout
    with closing(steps):
        try:
            waits.descriptor, events = next(steps)
            while monotonic() < deadline:
                ready = waits.wait_for(events, interval)
                waits.descriptor, events = steps.send(events if ready else 0)
        except StopIteration as finished:
            return finished.value
        finally:
            waits.descriptor = -1
    raise errors._WaitTimeout("wait timeout expired")


def _getaddrinfo(host: str, port: object, **hints: int) -> list[tuple[Any, ...]]:
    return [(0, 0, 0, "", (address, port)) for address in addresses_of(host)]


hook(psycopg.Connection, "__init__", _initialize)
wrap_method(psycopg.Cursor, "execute", recording)
wrap_method(psycopg.Cursor, "executemany", recording)
hook(waiting, "wait_conn", _wait_to_connect)
# psycopg's own may be written in C, which would bypass ``wait_conn``.
hook(waiting, "wait_connect", lambda _, *args, **kw: waiting.wait_connect_gen(*args, **kw))
vars(_conninfo_attempts)["socket"] = SocketModule(getaddrinfo=_getaddrinfo)
