"""What a database connection does between loans, whatever its driver."""

from __future__ import annotations

import _socket
import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from greenpool.core.connection import Connection
from greenpool.core.options import check_seconds
from greenpool.forking import on_fork
from greenpool.wire import tcp

#: How long sent data may go unacknowledged when there is no read timeout to follow. A server that
#: is busy with a long query still acknowledges; one that has vanished does not.
_UNACKNOWLEDGED = 60

# Keyed by ``id``, which is safe because each value keeps its raw connection alive.
_by_raw: WeakValueDictionary[int, DBAPIConnection] = WeakValueDictionary()


class DBAPIConnection(Connection[Any]):
    """A driver's connection, which is lent again only with no transaction and its own settings."""

    #: The attributes of ``raw`` that are put back after each loan.
    settings: tuple[str, ...] = ()

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self._read_settings = attrgetter(*self.settings) if self.settings else lambda raw: None
        _by_raw[id(raw)] = self

    @staticmethod
    def of(raw: object) -> DBAPIConnection | None:
        """Return the pooled connection that ``raw`` belongs to."""
        return _by_raw.get(id(raw))

    def remember_settings(self) -> None:
        """Take the settings as they are now for those that each loan starts with. May yield."""
        if self.in_transaction():
            self.commit()  # or the first rollback would undo what ``connect`` set up
        self._defaults = {name: getattr(self.raw, name) for name in self.settings}
        self._expected = self._read_settings(self.raw)

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        # A kill or timeout must not wait for a rollback. The server rolls back when we hang up.
        if not ((error is None or isinstance(error, Exception)) and self.end_loan()):
            return False
        if self.in_transaction():
            self.rollback()
        if self._read_settings(raw) != self._expected:
            self.put_settings_back()
        return True

    def end_loan(self) -> bool:
        """Undo ``set_read_timeout``, and say whether it is open with no query in flight."""
        return True

    def in_transaction(self) -> bool:
        """Say whether a transaction may be open, without asking the server."""
        raise NotImplementedError

    def begin(self) -> None:
        """Make what follows one transaction, until the loan ends. May yield."""
        if getattr(self.raw, "autocommit", None) is True:
            self.raw.autocommit = False

    def commit(self) -> None:
        self.raw.commit()

    def rollback(self) -> None:
        self.raw.rollback()

    def execute(self, statement: str) -> None:
        cursor = self.raw.cursor()
        cursor.execute(statement)
        cursor.close()

    def put_settings_back(self) -> None:
        for name, value in self._defaults.items():
            if getattr(self.raw, name) != value:
                setattr(self.raw, name, value)

    def close(self) -> None:
        self.raw.close()


class OtherConnection(DBAPIConnection):
    """From a driver of which nothing is known but PEP 249 and its common extensions."""

    def __init__(self, raw: Any) -> None:
        names = ("autocommit", "isolation_level")
        self.settings = tuple(name for name in names if not callable(getattr(raw, name, len)))
        super().__init__(raw)
        on_fork(self, OtherConnection._never_finalize)

    def is_open(self) -> bool:
        return True

    def in_transaction(self) -> bool:
        return True

    def begin(self) -> None:
        super().begin()
        # sqlite3's way of saying autocommit.
        if getattr(self.raw, "in_transaction", None) is False and self.raw.isolation_level is None:
            self.execute("BEGIN")

    def _never_finalize(self) -> None:
        """In a child, its finalizer could say goodbye or roll back on the parent's behalf."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.raw))


class Cohort:
    """The connections that a maker has made since one of them last met silence.

    What silenced one, such as a firewall that forgot it, has probably silenced the rest, and
    nothing on an idle socket shows that. Each would cost some caller a whole read timeout.
    """

    in_doubt = False

    def admit(self, connection: DBAPIConnection) -> Cohort:
        """Put a new connection in this cohort, or the next if this is in doubt, and return that."""
        cohort = Cohort() if self.in_doubt else self
        if isinstance(connection, ServerConnection):
            connection.cohort = cohort
        return cohort


class ServerConnection(DBAPIConnection):
    """From a driver whose socket and state can be seen."""

    #: The driver's connection class.
    raw_type: ClassVar[type]

    def __init__(self, raw: Any, read_timeout: float) -> None:
        super().__init__(raw)
        descriptor = self.fileno()
        if descriptor is None:
            raise ConnectionError("connect() returned a connection that is not open")
        self._readable = tcp.readable_probe(descriptor)
        self.cohort = Cohort()
        #: What each loan starts with.
        self.read_timeout = read_timeout
        self._timeout_changed = False
        self._user_timeout = read_timeout if read_timeout < math.inf else _UNACKNOWLEDGED
        with _socket_at(descriptor) as sock:
            self.local_address = tcp.local_address(sock)
            tcp.detect_dead_peer(sock, self._user_timeout)
        self.limit_waits(read_timeout)

    def is_quiet(self) -> bool:
        """Say whether it is open, with no query in flight and no reply left unread."""
        raise NotImplementedError

    def is_waiting(self) -> bool:
        """Say whether some greenlet is waiting on its socket at this moment."""
        raise NotImplementedError

    def met_silence(self) -> bool:
        """Say whether a read timeout has closed it."""
        raise NotImplementedError

    def limit_waits(self, seconds: float) -> None:
        """Have the driver give up, and close, after waiting that long for the server."""
        raise NotImplementedError

    def is_open(self) -> bool:
        """A server that ends an idle session says so or hangs up, and either can be read."""
        return self.is_quiet() and not (self.cohort.in_doubt or self._readable())

    def ping(self) -> bool:
        self.execute("SELECT 1")
        if self.in_transaction():
            self.rollback()
        return True

    def set_read_timeout(self, seconds: float) -> None:
        """Change the read timeout until the loan ends."""
        self._set_timeouts(seconds, seconds)
        self._timeout_changed = True

    def end_loan(self) -> bool:
        if self._timeout_changed:
            self._set_timeouts(self.read_timeout, self._user_timeout)
            self._timeout_changed = False
        return self.is_quiet()

    def close(self) -> None:
        """Never yields. If a greenlet is waiting on it, that one wakes to an error and closes."""
        if self.met_silence():
            self.cohort.in_doubt = True
        descriptor = self.fileno()
        if descriptor is None:
            return
        if not self.is_quiet():
            with _socket_at(descriptor) as sock, suppress(OSError):
                sock.shutdown(_socket.SHUT_RDWR)
        if not self.is_waiting():
            self.raw.close()

    def _set_timeouts(self, read_timeout: float, user_timeout: float) -> None:
        self.limit_waits(read_timeout)
        if (descriptor := self.fileno()) is not None:
            with _socket_at(descriptor) as sock:
                tcp.set_user_timeout(sock, user_timeout)


def set_read_timeout(connection: Any, seconds: float) -> None:
    """Change the read timeout of a borrowed driver connection, until it is restored."""
    check_seconds("the read timeout", seconds)
    pooled = DBAPIConnection.of(connection)
    if not isinstance(pooled, ServerConnection):
        raise TypeError(
            "set_read_timeout() needs a PyMySQL, psycopg or psycopg2 connection that was borrowed"
            f" from a pool, not a {type(connection).__name__}"
        )
    pooled.set_read_timeout(seconds)


@contextmanager
def _socket_at(descriptor: int) -> Iterator[_socket.socket]:
    """Give a socket object for a descriptor that stays the driver's."""
    sock = _socket.socket(fileno=descriptor)
    try:
        yield sock
    finally:
        sock.detach()
