"""PyMySQL.

A pool's connections get gevent sockets, patched or not. Their queries are followed, because
PyMySQL does not keep track of whether a transaction is open.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import ref

import gevent
import pymysql  # type: ignore[import-untyped]
from gevent.socket import socket

from greenpool.makers.dbapi.connection import ServerConnection
from greenpool.makers.dbapi.hooks import SocketModule, hook
from greenpool.makers.dbapi.stream import Stream
from greenpool.wire import tcp

# Bits of the status that the server sends.
_IN_TRANSACTION = 1
_AUTOCOMMIT = 2

# MySQL and MariaDB each have one or both spellings, depending on the version.
_SHOW_ISOLATION = """SHOW SESSION VARIABLES WHERE Variable_name IN
    ('transaction_isolation', 'transaction_read_only', 'tx_isolation', 'tx_read_only')"""
_SETS_ISOLATION = re.compile(r"\bset\b.*(isolation|read[\s_]+(only|write))", re.I | re.S)
_LONGEST_SET = 400


class _Queries:
    """Follows one connection's queries. It holds the connection weakly, being held by it."""

    def __init__(self, raw: Any) -> None:
        self.running = 0
        self.isolation_changed = False
        self._raw = ref(raw.query.__self__)
        self._query = raw.query.__func__
        raw.query = self.query
        raw.next_result = partial(self._run, raw.next_result.__func__)

    def query(self, sql: Any, unbuffered: bool = False) -> int:
        rows = self._run(self._query, sql, unbuffered)
        if not rows:
            start = sql[:_LONGEST_SET]
            if _SETS_ISOLATION.search(start if isinstance(start, str) else start.decode("latin1")):
                self.isolation_changed = True
        return rows

    def _run(self, method: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        raw: Any = self._raw()
        # PyMySQL takes the status from "OK" replies, but not from rows or errors, though a SELECT
        # opens a transaction too. So the worst is assumed until the next "OK" says otherwise.
        if not raw.server_status & _AUTOCOMMIT:
            raw.server_status |= _IN_TRANSACTION
        self.running += 1
        try:
            return method(raw, *args, **kwargs)
        except (pymysql.MySQLError, UnicodeEncodeError):
            raw.server_status |= _IN_TRANSACTION
            raise
        except BaseException:
            raw._force_close()  # half a query was sent, or half a reply is unread
            raise
        finally:
            self.running -= 1


class DriverConnection(ServerConnection):
    raw_type = pymysql.connections.Connection
    settings = ("cursorclass", "autocommit_mode")

    def __init__(self, raw: Any, read_timeout: float) -> None:
        if not isinstance(raw._sock, socket):
            raise ConnectionError(
                "connect() returned a connection that is not open, or whose own socket would block"
                " the event loop: make that with gevent.socket, or call gevent.monkey.patch_all()"
            )
        raw._rfile.close()
        self._sock = raw._sock = Stream(raw._sock)
        raw._rfile = io.BufferedReader(self._sock)
        self._queries = _Queries(raw)
        super().__init__(raw, raw._read_timeout or read_timeout)

    def remember_settings(self) -> None:
        with self.raw.cursor(pymysql.cursors.Cursor) as cursor:
            cursor.execute(_SHOW_ISOLATION)
            pairs = [[v if isinstance(v, str) else v.decode() for v in row] for row in cursor]
        self._set_isolation = "SET " + ", ".join(f"SESSION {k} = '{v}'" for k, v in pairs)
        self._autocommit = self.raw.server_status & _AUTOCOMMIT
        super().remember_settings()

    def fileno(self) -> int | None:
        return None if self.raw._sock is None else int(self.raw._sock.fileno())

    def is_quiet(self) -> bool:
        raw = self.raw
        result = raw._result
        # After ``ping(reconnect=True)`` it may have another socket, of which nothing is known.
        return raw._sock is self._sock and not (
            self._queries.running
            or self._sock.reading
            or (result is not None and result.unbuffered_active)
        )

    def is_waiting(self) -> bool:
        return self._sock.reading or bool(self._queries.running)

    def met_silence(self) -> bool:
        return self._sock.met_silence

    def limit_waits(self, seconds: float) -> None:
        self.raw._read_timeout = self.raw._write_timeout = seconds if seconds < math.inf else None

    def in_transaction(self) -> bool:
        # A rollback also reads any results that a procedure has left.
        result = self.raw._result
        return bool(self.raw.server_status & _IN_TRANSACTION or (result and result.has_next))

    def begin(self) -> None:
        if self.raw.server_status & _AUTOCOMMIT:
            self.raw.begin()

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        # A shortcut for the usual case, in which there is nothing to undo.
        if (
            error is None
            and raw.server_status & (_IN_TRANSACTION | _AUTOCOMMIT) == self._autocommit
            and not (self._timeout_changed or self._queries.isolation_changed)
            and (raw._result is None or not raw._result.has_next)
            and (raw.cursorclass, raw.autocommit_mode) == self._expected
            and self.is_quiet()
        ):
            return True
        if not super().reset(raw, error):
            return False
        if raw.server_status & _AUTOCOMMIT != self._autocommit:
            self.execute(f"SET autocommit = {int(bool(self._autocommit))}")
        if self._queries.isolation_changed:
            self.execute(self._set_isolation)
            raw.rollback()  # forgets a level that was set for the next transaction only
            self._queries.isolation_changed = False
        return True


def _create_connection(
    address: tuple[str, int], timeout: float | None, source_address: Any = None
) -> socket:
    with gevent.Timeout(timeout, TimeoutError("timed out")):
        return tcp.connect(*address, socket, source_address and (lambda s: s.bind(source_address)))


def _connect(original: Callable[..., None], raw: Any, *args: Any, **kwargs: Any) -> None:
    if not raw.ssl:
        return original(raw, *args, **kwargs)
    from gevent.ssl import SSLSocket

    from greenpool.wire.tls import handshake

    context = raw.ctx
    raw.ctx = SimpleNamespace(
        wrap_socket=lambda sock, server_hostname: handshake(
            sock, context, server_hostname, SSLSocket
        )
    )
    try:
        original(raw, *args, **kwargs)
    finally:
        raw.ctx = context


hook(pymysql.connections.Connection, "connect", _connect)
pymysql.connections.socket = SocketModule(
    create_connection=_create_connection,
    socket=lambda *args: tcp.keep_from_children(socket(*args)),
)
