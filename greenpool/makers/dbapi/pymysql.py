"""PyMySQL. A pool's connections get gevent sockets, patched or not."""

import io
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import gevent
import pymysql  # type: ignore[import-untyped]
from gevent.socket import socket

from greenpool.makers.dbapi import mysql
from greenpool.makers.dbapi.hooks import SocketModule, hook, start_recording
from greenpool.makers.dbapi.monitor import Session
from greenpool.makers.dbapi.mysql import MySQLSession, Reset
from greenpool.makers.dbapi.pymysql_queries import AUTOCOMMIT, IN_TRANSACTION, REPORT, Queries
from greenpool.makers.dbapi.server import ConnectionGroup, ServerConnection
from greenpool.makers.dbapi.stream import Stream
from greenpool.wire import tcp
from greenpool.wire.channel import READ_SIZE
from greenpool.wire.private.pymysql import CONNECTIONS

CONNECTIONS.require()

# MySQL and MariaDB each have one or both spellings, depending on the version.
_SHOW_ISOLATION = """SHOW SESSION VARIABLES WHERE Variable_name IN
    ('transaction_isolation', 'transaction_read_only', 'tx_isolation', 'tx_read_only')"""

#: What an extra connection needs of the original's attributes.
_LOGIN = (
    *("user", "password", "host", "port", "unix_socket", "bind_address", "server_public_key"),
    *("ssl", "ctx", "_ssl_required", "_auth_plugin_map", "client_flag"),
)


class DriverConnection(ServerConnection):
    raw_type = pymysql.connections.Connection
    read_only_sql = mysql.READ_ONLY
    settings = ("cursorclass", "autocommit_mode")

    def __init__(self, raw: Any, group: ConnectionGroup) -> None:
        if not isinstance(raw._sock, socket):
            raise ConnectionError(
                "connect() returned a connection that is not open, or whose own socket would block"
                " the event loop: make that with gevent.socket, or call gevent.monkey.patch_all()"
            )
        raw._rfile.close()
        self._sock = raw._sock = Stream(raw._sock)
        raw._rfile = io.BufferedReader(self._sock, READ_SIZE)
        self._queries = Queries.of(raw)
        self._answer = b""
        super().__init__(raw, group, self._sock.waits)

    def own_read_timeout(self) -> float | None:
        seconds: float | None = self.raw._read_timeout
        return seconds

    def fileno(self) -> int | None:
        return None if self.raw._sock is None else int(self.raw._sock.fileno())

    def move(self) -> None:
        self._sock.channel.move()

    def is_quiet(self) -> bool:
        raw = self.raw
        result = raw._result
        # After ``ping(reconnect=True)`` it may have another socket, of which nothing is known.
        return raw._sock is self._sock and not (
            self._queries.running
            or self.waits.waiting
            or (result is not None and result.unbuffered_active)
        )

    def in_transaction(self) -> bool:
        # A rollback also reads any results that a procedure has left.
        result = self.raw._result
        return bool(self.raw.server_status & IN_TRANSACTION or (result and result.has_next))

    def query(self, sql: str) -> list[Any]:
        return _query(self.raw, sql)

    def finish_set_up(self) -> None:
        raw = self.raw
        if self.group.guard_writes:
            self._queries.guard()
        self._autocommit = raw.server_status & AUTOCOMMIT
        self._reports = self.group.guard_writes and _attempt(raw, REPORT) is not None
        if not self._resets:
            pairs = self.query(_SHOW_ISOLATION)
            self._set_isolation = "SET " + ", ".join(f"SESSION {k} = '{v}'" for k, v in pairs)
        super().finish_set_up()
        self._queries.isolation_changed = False

    def identify(self) -> Session:
        raw = self.raw
        login = {name: getattr(raw, name) for name in _LOGIN if hasattr(raw, name)}
        peer = self._sock.channel.sock.getpeername()
        ((number, server),) = _attempt(raw, mysql.IDENTITY) or [(-1, "")]
        connect = partial(_connect_extra, login, peer[:2] if isinstance(peer, tuple) else None)
        return MySQLSession(peer, number != raw.thread_id(), connect, _attempt, number, server)

    def begin(self) -> None:
        # Not BEGIN: after a rollback in the block, each statement would then commit by itself.
        self.raw.autocommit(False)
        self._queries.guard()
        self._queries.all_or_nothing = True

    def commit(self) -> None:
        self._end_transaction(self.raw.commit)

    def roll_back(self, *, check_writes: bool) -> bool:
        raw, queries = self.raw, self._queries
        if check_writes and self._reports:
            ask = partial(raw.query, REPORT)
            # The reset can do the rolling back, but if it were refused, the rest could commit.
            # An explained report may lead to more questions, which need the session as it is.
            if self._resets and self._reset.good_answer and not queries.writes.explained:
                self._end_transaction(ask)
            else:
                ask()
        wrote = check_writes and queries.may_have_written()
        if not self._is_reset:
            self._end_transaction(raw.rollback)
        queries.forget_transaction()
        return wrote

    def _end_transaction(self, command: Callable[[], object]) -> None:
        """Run ``command``, if possible with the reset in the same write."""
        raw, result = self.raw, self.raw._result
        is_plain = not (self.write_refused or self._queries.undone or (result and result.has_next))
        if not (self._resets and is_plain and self.is_quiet()):
            command()
            return
        self._sock.trailer = self._reset.packets
        try:
            command()
        finally:
            if raw.open:
                raw.server_status = self._status
                self._is_reset = self._resetting = True
                self.ready = False

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        self._queries.all_or_nothing = False
        # A shortcut for the usual case, in which there is nothing to undo.
        return (
            not (self.group.reset_session or error or self.write_refused or self._timeout_changed)
            and raw.server_status & (IN_TRANSACTION | AUTOCOMMIT) == self._autocommit
            and not self._queries.isolation_changed
            and (raw._result is None or not raw._result.has_next)
            and (raw.cursorclass, raw.autocommit_mode) == self._expected
            and self.is_quiet()
        ) or super().reset(raw, error)

    def reset_in_part(self) -> None:
        if self.raw.server_status & AUTOCOMMIT != self._autocommit:
            self.execute(f"SET autocommit = {int(bool(self._autocommit))}")
        if self._queries.isolation_changed:
            self.execute(self._set_isolation)
            self.raw.rollback()  # forgets a level that was set for the next transaction only
            self._queries.isolation_changed = False

    def remember_session(self, set_up: list[str]) -> None:
        raw = self.raw
        self._reset = Reset(partial(_attempt, raw), "\n".join(set_up), raw.encoding)
        self._status = raw.server_status
        self._character_set = {name: getattr(raw, name) for name in ("charset", "encoding")}
        self._converters = dict(raw.encoders), dict(raw.decoders)

    def reset_driver(self) -> None:
        raw = self.raw
        vars(raw).update(self._character_set, server_status=self._status, _result=None)
        raw.encoders, raw.decoders = map(dict, self._converters)

    def send_reset(self) -> None:
        self._sock.sendall(self._reset.packets)

    def read_reset(self) -> bool | None:
        while data := self._sock.read_nowait(self.raw._rfile):
            self._answer += data
            if (worked := self._reset.judge(self._answer)) is not None:
                self._answer = b""
                if worked or not self._reset.be_thorough():
                    return worked
                if self._sock.channel.send_nowait(self._reset.packets) < len(self._reset.packets):
                    return False
        return None

    def close_driver(self) -> None:
        if self.is_quiet():
            self.raw.close()
        else:
            self.raw._force_close()


def _query(raw: Any, sql: str) -> list[Any]:
    """Return the rows in PyMySQL's usual types, whatever the connection has been set to give."""
    usual = {"decoders": pymysql.converters.decoders, "use_unicode": True}
    # These queries read no InnoDB table, so they open no transaction.
    own = {name: getattr(raw, name) for name in (*usual, "server_status")}
    vars(raw).update(usual)
    try:
        raw.query(sql)
        return list(raw._result.rows or ())
    finally:
        vars(raw).update(own)


def _attempt(raw: Any, sql: str) -> list[Any] | None:
    try:
        return _query(raw, sql)
    except pymysql.DatabaseError:
        if not raw.open:
            raise
        return None


def _connect_extra(login: dict[str, Any], peer: tuple[str, int] | None) -> Any:
    """Connect to the very address, under the original's host name. Yields."""
    extra = pymysql.connections.Connection(defer_connect=True, autocommit=None, ssl_disabled=True)
    vars(extra).update(login, connect_timeout=None)
    extra.client_flag &= ~pymysql.constants.CLIENT.CONNECT_WITH_DB
    source = extra.bind_address and (extra.bind_address, 0)
    extra.connect(peer and _create_connection(peer, None, source))
    return extra


def _create_connection(
    address: tuple[str, int], timeout: float | None, source_address: Any = None
) -> socket:
    with gevent.Timeout(timeout, TimeoutError("timed out")):
        return tcp.connect(*address, socket, source_address and (lambda s: s.bind(source_address)))


def _connect(original: Callable[..., None], raw: Any, *args: Any, **kwargs: Any) -> None:
    start_recording(raw)
    Queries.of(raw)
    raw.client_flag |= pymysql.constants.CLIENT.SESSION_TRACK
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
