"""psycopg2.

It blocks the hub unless it has a wait callback, and there is one callback for the whole process.
Ours is set when a pool first connects through psycopg2.
"""

import math
import select
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import psycopg2  # type: ignore[import-untyped]
from gevent.monkey import get_original
from psycopg2 import errors, extensions

from greenpool.forking import on_fork, sever
from greenpool.makers.dbapi import psycopg2_blocking, psycopg2_libpq
from greenpool.makers.dbapi.hooks import (
    addresses_of,
    hook,
    is_connecting,
    recording,
    start_recording,
    wrap_method,
)
from greenpool.makers.dbapi.libpq import (
    IDLE,
    IN_TRANSACTION,
    QUIET,
    LibpqConnection,
    SocketWaits,
    open_descriptor,
)
from greenpool.makers.dbapi.postgresql import HAS_WRITTEN
from greenpool.makers.dbapi.server import ConnectionGroup
from greenpool.makers.dbapi.waits import READ, WRITE, Silence
from greenpool.wire.private.psycopg2 import CONNECTIONS

CONNECTIONS.require()

_EVENTS = {extensions.POLL_READ: READ, extensions.POLL_WRITE: WRITE}
_CONNECTED = {extensions.STATUS_READY, extensions.STATUS_BEGIN, extensions.STATUS_PREPARED}
_TIMED_OUT = "connection timeout expired"


class _BlockingWaits(SocketWaits):
    """Waits as libpq would. Code that is no pool's may count on a query never yielding."""

    def wait_for(self, events: int, seconds: float) -> bool:
        limit = seconds if seconds < math.inf else None
        if not hasattr(select, "poll"):  # Windows
            sets = [[self.descriptor] if events & bit else [] for bit in (1, 2, 3)]
            return any(get_original("select", "select")(*sets, limit))
        poller = get_original("select", "poll")()
        poller.register(self.descriptor, select.POLLIN if events == READ else select.POLLOUT)
        return bool(poller.poll(limit and limit * 1000))


class _Callback:
    """The wait callback. A connection that is no pool's goes to the one that was set before."""

    def __init__(self) -> None:
        self._waits: WeakKeyDictionary[Any, SocketWaits] = WeakKeyDictionary()
        self._previous: Callable[[Any], None] | None = None

    def install(self) -> None:
        if (current := extensions.get_wait_callback()) is not self:
            self._previous = current
            extensions.set_wait_callback(self)

    def waits_of(self, raw: Any) -> SocketWaits:
        if raw not in self._waits:
            self._waits[raw] = SocketWaits()
            start_recording(raw)
            on_fork(raw, lambda raw: sever(open_descriptor(raw)))
        return self._waits[raw]

    def __call__(self, raw: Any) -> None:
        """Yields. If it raises, psycopg2 closes the connection."""
        waits = self._waits.get(raw)
        if waits is None:
            if is_connecting():
                waits = self.waits_of(raw)
            elif self._previous is not None:
                return self._previous(raw)
            else:
                waits = _BlockingWaits()
        while (state := raw.poll()) != extensions.POLL_OK:
            waits.descriptor = raw.fileno()
            if raw.status in _CONNECTED:
                try:
                    waits.await_server(_EVENTS[state])
                except Silence as silence:
                    raise psycopg2.OperationalError(str(silence)) from None
            elif not waits.wait_for(_EVENTS[state], _connect_timeout(raw)):
                raise psycopg2.OperationalError(_TIMED_OUT)


_callback = _Callback()


class DriverConnection(LibpqConnection):
    raw_type = extensions.connection
    failed_transaction = errors.InFailedSqlTransaction
    settings = ("autocommit", "isolation_level", "readonly", "deferrable", "cursor_factory")

    def __init__(self, raw: Any, group: ConnectionGroup) -> None:
        super().__init__(raw, group, _callback.waits_of(raw))

    @staticmethod
    def connect_with(parameters: dict[str, Any]) -> Any:
        return psycopg2.connect(**parameters)

    @staticmethod
    def query_on(raw: Any, sql: str) -> list[Any]:
        would_begin = not raw.autocommit and raw.status == extensions.STATUS_READY
        if would_begin:
            raw.autocommit = True
        try:
            with extensions.cursor(raw) as cursor:
                cursor.execute(sql)
                return list(cursor) if cursor.description else []
        finally:
            if would_begin and not raw.closed:
                raw.autocommit = False

    def parameters(self) -> dict[str, Any]:
        given = {**self.raw.info.dsn_parameters, "password": self.raw.info.password}
        return {name: value for name, value in given.items() if value}

    def cancel_connection(self) -> Any:
        return psycopg2_libpq.cancel_connection(self.raw)

    def locate_libpq(self) -> tuple[str, int]:
        return psycopg2._psycopg.__file__, self.raw.pgconn_ptr

    def is_open(self) -> bool:
        _callback.install()  # another library may have set its own since
        return super().is_open()

    def is_quiet(self) -> bool:
        raw = self.raw
        return not (raw.closed or self.waits.waiting) and raw.get_transaction_status() in QUIET

    def in_transaction(self) -> bool:
        raw = self.raw
        return bool(raw.get_transaction_status() != IDLE or raw.status != extensions.STATUS_READY)

    def commit(self) -> None:
        self.check_can_commit(self.raw.get_transaction_status())
        self.raw.commit()

    def end_loan(self) -> bool:
        psycopg2_blocking.stop_blocking(self.raw)
        return super().end_loan()

    def roll_back(self, *, check_writes: bool) -> bool:
        wrote = False
        if check_writes and self.raw.get_transaction_status() == IN_TRANSACTION:
            wrote = self.query(HAS_WRITTEN)[0][0] is not None
        self.raw.rollback()
        if self.in_transaction():  # psycopg2 ignores a transaction that it did not begin itself
            self.query("ROLLBACK")
        return wrote

    def put_settings_back(self) -> None:
        # In one call: under autocommit, psycopg2 must also set the others on the server.
        settings = {name: "DEFAULT" if v is None else v for name, v in self._defaults.items()}
        del settings["cursor_factory"]
        self.raw.set_session(**settings)
        super().put_settings_back()

    def remember_session(self, set_up: list[str]) -> None:
        super().remember_session(set_up)
        raw = self.raw
        self._encoding = raw.encoding
        self._types = dict(raw.string_types)
        self._inboxes = raw.notices, raw.notifies

    def send_reset(self) -> None:
        """psycopg2 cannot send without waiting for the answer. Yields."""
        raw = self.raw
        raw.set_client_encoding(self._encoding)
        self._answer = self.query(self._reset.whole)[0][0]
        raw.string_types.clear()
        raw.string_types.update(self._types)
        raw.notices, raw.notifies = self._inboxes
        for inbox in self._inboxes:
            if isinstance(inbox, list):  # any other kind is a handler that ``connect`` set
                inbox.clear()

    def read_reset(self) -> bool | None:
        return bool(self._answer == self._reset.expected)


def _noting_errors(execute: Callable[..., Any]) -> Callable[..., Any]:
    record = recording(execute)

    def note(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return record(cursor, *args, **kwargs)
        except psycopg2.DatabaseError as error:
            if isinstance(pooled := DriverConnection.of(cursor.connection), DriverConnection):
                pooled.note_error(error)
            raise

    return note


def _connect_timeout(raw: Any) -> float:
    """libpq leaves its ``connect_timeout`` setting to whoever does the waiting."""
    seconds = int(raw.get_dsn_parameters().get("connect_timeout", 0))
    return seconds if seconds > 0 else math.inf


def _places(dsn: str) -> dict[str, list[str]]:
    """Return the lists that say where to connect. A lone port serves every host."""
    given = extensions.parse_dsn(dsn)
    return {name: given[name].split(",") for name in ("host", "hostaddr", "port") if name in given}


def _with_places(dsn: str, places: dict[str, list[str]]) -> str:
    return str(extensions.make_dsn(dsn, **{name: ",".join(v) for name, v in places.items()}))


def _fail_over(original: Callable[..., Any], dsn: str, *args: Any, **options: Any) -> Any:
    """Go on to the next host after a timeout, which libpq does only when it does the waiting."""
    places = _places(dsn)
    for _ in range(max(map(len, places.values()), default=1) - 1):
        try:
            return original(dsn, *args, **options)
        except psycopg2.OperationalError as error:
            if error.args != (_TIMED_OUT,):
                raise
        places = {name: values[1:] + values[:1] for name, values in places.items()}
        dsn = _with_places(dsn, places)
    return original(dsn, *args, **options)


def _look_up(dsn: str) -> str:
    """Add the address of each host, since libpq's own lookup would block the hub. May yield."""
    given = _places(dsn)
    hosts, ports = given.get("host", []), given.get("port", [""])
    if not hosts or "hostaddr" in given or len(ports) not in (1, len(hosts)):
        return dsn
    found = []
    for host, port in zip(hosts, ports * len(hosts), strict=False):
        try:
            addresses = addresses_of(host) if host and host[0] not in "/@" else [""]
        except OSError as error:
            failure = f"could not look up {host!r}: {error}"
        else:
            found += [(host, address, port) for address in addresses]
    if not found:
        raise psycopg2.OperationalError(failure)
    names = ("host", "hostaddr", "port") if "port" in given else ("host", "hostaddr")
    return _with_places(dsn, {name: [row[n] for row in found] for n, name in enumerate(names)})


def _connect(original: Callable[..., Any], dsn: str, **options: Any) -> Any:
    _callback.install()
    return original(_look_up(dsn), **options)


psycopg2._connect = partial(_fail_over, psycopg2._connect)
hook(psycopg2, "_connect", _connect)
for _name in ("execute", "executemany", "callproc"):
    wrap_method(extensions.cursor, _name, _noting_errors)
psycopg2_blocking.allow_under(_callback)
