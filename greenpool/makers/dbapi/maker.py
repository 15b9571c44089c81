"""The maker, and the block that commits."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from greenpool.core.connection import Connection
from greenpool.core.uri_pool import URIPool
from greenpool.makers.dbapi.connection import DBAPIConnection
from greenpool.makers.dbapi.hooks import connecting
from greenpool.makers.dbapi.other import OtherConnection, SQLiteConnection
from greenpool.makers.dbapi.server import ConnectionGroup

#: Each has a module here, which hooks the driver on import and defines ``DriverConnection``.
_DRIVERS = ("psycopg", "psycopg2", "pymysql")


class DBAPIMaker[RawT]:
    """Makes database connections by calling ``connect()``. The pool's URI is only a label.

    With ``reset_session``, each loan starts with the session as ``connect`` left it. On PyMySQL,
    psycopg and psycopg2, ``read_timeout`` bounds each wait for the server.
    """

    #: Whether a loan that ends normally with uncommitted writes raises.
    guard_writes = True

    def __init__(
        self, connect: Callable[[], RawT], *, read_timeout: float = 60, reset_session: bool = True
    ) -> None:
        if not callable(connect) or hasattr(connect, "rollback"):
            raise TypeError(
                "connect must be a function that opens a new connection, such as"
                f" lambda: psycopg.connect(url), not a {type(connect).__name__}"
            )
        self._connect = connect
        self._group = ConnectionGroup(read_timeout, reset_session, guard_writes=self.guard_writes)

    def make_connection(self, uri: str) -> Connection[RawT]:
        connection = open_connection(self._connect, self._group)
        try:
            connection.finish_set_up()
        except BaseException:
            connection.close()
            raise
        return connection


def open_connection(connect: Callable[[], Any], group: ConnectionGroup) -> DBAPIConnection:
    """Call ``connect``, with its driver made to cooperate, and take charge of it. Yields."""
    hooked = _hook_drivers()
    with connecting() as opened:
        raw = connect()
        if raw in opened:  # its set-up goes on, in a framework's own hooks
            opened.remove(raw)
    if not (hasattr(raw, "rollback") and hasattr(raw, "close")):
        raise TypeError(f"connect() returned a {type(raw).__name__}, not a PEP 249 connection")
    if DBAPIConnection.of(raw) is not None:
        raise ValueError("connect() returned a connection that is pooled already, not a new one")
    try:
        kind = next((kind for kind in _hook_drivers() if isinstance(raw, kind.raw_type)), None)
        if kind is None:
            is_sqlite = hasattr(raw, "total_changes") and hasattr(raw, "text_factory")
            return (SQLiteConnection if is_sqlite else OtherConnection)(raw, group)
        if kind in hooked:
            connection: DBAPIConnection = kind(raw, group)
            return connection
    except BaseException:
        raw.close()
        raise
    raw.close()  # ``connect`` itself imported the driver, so this one was made without the hooks
    return open_connection(connect, group)


def _hook_drivers() -> list[Any]:
    """Hook each driver that the program has imported, and import none that it has not."""
    names = [name for name in _DRIVERS if sys.modules.get(name)]
    return [import_module(f"{__package__}.{name}").DriverConnection for name in names]


@contextmanager
def transaction[RawT](pool: URIPool[RawT], *, timeout: float | None = None) -> Iterator[RawT]:
    """Borrow a connection for one transaction, and commit if the block ends well. Yields.

    The block is one transaction even if the connection is set to autocommit. ``timeout`` bounds
    the borrow.
    """
    if not isinstance(pool, URIPool):
        given = type(pool).__name__  # not its repr: a URL given in its place may hold a password
        raise TypeError(f"transaction() needs a URIPool, or a router's pool_for(), not a {given}")
    with pool.borrow(timeout=timeout) as token:
        connection = token.connection
        if not isinstance(connection, DBAPIConnection):
            raise TypeError(f"transaction() needs a pool made with DBAPIMaker, not {pool!r}")
        connection.begin()
        yield token.raw
        connection.commit()
