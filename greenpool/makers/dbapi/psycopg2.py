"""psycopg2.

It blocks the hub unless it has a wait callback, and there is one callback for the whole process.
Ours is set when a pool first connects through psycopg2.
"""

from __future__ import annotations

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
from greenpool.makers.dbapi.hooks import addresses_of, hook, is_connecting
from greenpool.makers.dbapi.libpq import IDLE, QUIET, LibpqConnection, Line, open_descriptor

_EVENTS = {extensions.POLL_READ: 1, extensions.POLL_WRITE: 2}
_CONNECTED = {extensions.STATUS_READY, extensions.STATUS_BEGIN, extensions.STATUS_PREPARED}
_TIMED_OUT = "connection timeout expired"


class _BlockingLine(Line):
    """Waits as libpq would. Code that is no pool's may count on a query never yielding."""

    def wait_for(self, descriptor: int, events: int, seconds: float) -> bool:
        limit = seconds if seconds < math.inf else None
        if not hasattr(select, "poll"):  # Windows
            sets = [[descriptor] if events & bit else [] for bit in (1, 2, 3)]
            return any(get_original("select", "select")(*sets, limit))
        poller = get_original("select", "poll")()
        poller.register(descriptor, select.POLLIN if events == 1 else select.POLLOUT)
        return bool(poller.poll(limit and limit * 1000))


class _Callback:
    """The wait callback. A connection that is no pool's goes to the one that was set before."""

    def __init__(self) -> None:
        self._lines: WeakKeyDictionary[Any, Line] = WeakKeyDictionary()
        self._previous: Callable[[Any], None] | None = None

    def install(self) -> None:
        if (current := extensions.get_wait_callback()) is not self:
            self._previous = current
            extensions.set_wait_callback(self)

    def line_of(self, raw: Any) -> Line:
        if raw not in self._lines:
            self._lines[raw] = Line()
            on_fork(raw, lambda raw: sever(open_descriptor(raw)))
        return self._lines[raw]

    def __call__(self, raw: Any) -> None:
        """Yields. If it raises, psycopg2 closes the connection."""
        line = self._lines.get(raw)
        if line is None:
            if is_connecting():
                line = self.line_of(raw)
            elif self._previous is not None:
                return self._previous(raw)
            else:
                line = _BlockingLine()
        while (state := raw.poll()) != extensions.POLL_OK:
            if raw.status in _CONNECTED:
                if not line.wait_for(raw.fileno(), _EVENTS[state], line.timeout):
                    raise psycopg2.OperationalError(line.give_up())
            elif not line.wait_for(raw.fileno(), _EVENTS[state], _connect_timeout(raw)):
                raise psycopg2.OperationalError(_TIMED_OUT)


_callback = _Callback()


class DriverConnection(LibpqConnection):
    raw_type = extensions.connection
    failed_transaction = errors.InFailedSqlTransaction
    settings = ("autocommit", "isolation_level", "readonly", "deferrable", "cursor_factory")

    def __init__(self, raw: Any, read_timeout: float) -> None:
        super().__init__(raw, read_timeout, _callback.line_of(raw))

    def is_open(self) -> bool:
        _callback.install()  # another library may have set its own since
        return super().is_open()

    def is_quiet(self) -> bool:
        raw = self.raw
        return not raw.closed and raw.get_transaction_status() in QUIET and not self.is_waiting()

    def in_transaction(self) -> bool:
        raw = self.raw
        return bool(raw.get_transaction_status() != IDLE or raw.status != extensions.STATUS_READY)

    def rollback(self) -> None:
        self.raw.rollback()
        if self.in_transaction():  # psycopg2 ignores a transaction that it did not begin itself
            self.execute("ROLLBACK")

    def put_settings_back(self) -> None:
        # In one call: under autocommit, psycopg2 must also set the others on the server.
        settings = {name: "DEFAULT" if v is None else v for name, v in self._defaults.items()}
        del settings["cursor_factory"]
        self.raw.set_session(**settings)
        super().put_settings_back()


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
