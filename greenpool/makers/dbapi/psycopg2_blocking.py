"""``COPY``, large objects and replication, which psycopg2 refuses once it has a callback.

It refuses them on every connection, because it can do them only by blocking. They blocked before
there was a pool, too, so these wrappers let them past the refusal.
"""

import math
import select
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter, methodcaller
from time import monotonic
from typing import Any
from weakref import WeakSet

from psycopg2 import ProgrammingError, _psycopg, extensions, sql  # type: ignore[import-untyped]
from psycopg2.sql import Composable  # type: ignore[import-untyped]

from greenpool.makers.dbapi.hooks import wrap_method
from greenpool.makers.dbapi.psycopg2_libpq import set_blocking

_copy_expert = extensions.cursor.copy_expert
_start_replication_expert = _psycopg.ReplicationCursor.start_replication_expert
_read_message = _psycopg.ReplicationCursor.read_message
#: Connections that may have a large object open, whose writes fail unless libpq blocks.
_blocking: WeakSet[Any] = WeakSet()


def _past_the_check(method: Callable[..., Any], cursor: Any, *args: Any) -> Any:
    """Call one of psycopg2's methods with the callback taken away, and then put that back.

    A query on another thread would fail if it found the callback gone in mid-course. So all that
    is called meanwhile is written in C, during which no other thread can run. A method that waits
    for the server must be given a statement from ``_restoring``.
    """
    callback = extensions.get_wait_callback()
    steps = (
        partial(extensions.set_wait_callback, None),
        partial(method, cursor, *args),
        partial(extensions.set_wait_callback, callback),
    )
    try:
        return list(map(methodcaller("__call__"), steps))[1]
    finally:
        extensions.set_wait_callback(callback)


def _restoring(sql: Any, raw: Any) -> Any:
    """Return a statement that puts the callback back when psycopg2, after its check, reads it."""
    text = sql.as_string(raw) if isinstance(sql, Composable) else sql
    put_back = map(extensions.set_wait_callback, [extensions.get_wait_callback()])
    statement = Composable(text)
    statement.as_string = partial(next, map(itemgetter(1), zip(put_back, [text], strict=True)))
    return statement


def _copy(cursor: Any, /, sql: Any, file: Any, size: int = 8192) -> Any:
    raw = cursor.connection
    statement = _restoring(sql, raw)
    set_blocking(raw, True)  # or all of the data would pile up in libpq's buffer
    try:
        return _past_the_check(_copy_expert, cursor, statement, file, size)
    finally:
        set_blocking(raw, raw in _blocking)


def _copy_from(
    cursor: Any,
    file: Any,
    table: str,
    sep: str = "\t",
    null: str = "\\N",
    size: int = 8192,
    columns: Iterable[str] | None = None,
) -> Any:
    return _copy(cursor, _compose(table, columns, "FROM stdin", sep, null), file, size)


def _copy_to(
    cursor: Any,
    file: Any,
    table: str,
    sep: str = "\t",
    null: str = "\\N",
    columns: Iterable[str] | None = None,
) -> Any:
    return _copy(cursor, _compose(table, columns, "TO stdout", sep, null), file)


def _compose(table: str, columns: Iterable[str] | None, way: str, sep: str, null: str) -> Any:
    names = [sql.Identifier(name) for name in columns or ()]
    return sql.SQL("COPY {}{} {} WITH DELIMITER AS {} NULL AS {}").format(
        sql.Identifier(table),
        sql.SQL("({})").format(sql.SQL(",").join(names)) if names else sql.SQL(""),
        *(sql.SQL(way), sql.Literal(sep), sql.Literal(null)),
    )


def _lobject(
    raw: Any,
    oid: int = 0,
    mode: str | None = None,
    new_oid: int = 0,
    new_file: str | None = None,
    lobject_factory: Any = None,
) -> Any:
    _blocking.add(raw)
    set_blocking(raw, True)
    return (lobject_factory or extensions.lobject)(raw, oid, mode or "", new_oid, new_file)


def _start_replication(
    cursor: Any, /, command: Any, decode: bool = False, status_interval: float = 10
) -> None:
    statement = _restoring(command, cursor.connection)
    _past_the_check(_start_replication_expert, cursor, statement, decode, status_interval)


def _consume_stream(
    cursor: Any, /, consume: Callable[[Any], object], keepalive_interval: float | None = None
) -> None:
    """psycopg2's own never returns, and so would keep the callback away for good."""
    interval = math.inf if keepalive_interval is None else keepalive_interval
    if interval < 1:
        raise ProgrammingError("keepalive_interval must be at least 1 second")
    due = monotonic() + interval
    while True:
        if (message := _past_the_check(_read_message, cursor)) is not None:
            consume(message)
        else:
            select.select([cursor], [], [], 0.5)  # each read sends the status, if that is due
        if monotonic() >= due:
            cursor.send_feedback(force=True)
            due = monotonic() + interval


def stop_blocking(raw: Any) -> None:
    """At the end of a loan, undo what opening a large object did. Never yields."""
    if _blocking and raw in _blocking:
        _blocking.discard(raw)
        set_blocking(raw, False)


def allow_under(callback: object) -> None:
    """Let all three work whenever ``callback`` is the one that is set."""

    def allow(kind: type, name: str, stand_in: Callable[..., Any], if_async: bool = False) -> None:
        def choose(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
            raw = getattr(self, "connection", self)
            works = not raw.closed and (if_async or not raw.async_)
            refused = works and extensions.get_wait_callback() is callback
            return (stand_in if refused else original)(self, *args, **kwargs)

        wrap_method(kind, name, lambda original: lambda *a, **kw: choose(original, *a, **kw))

    allow(extensions.cursor, "copy_expert", _copy)
    allow(extensions.cursor, "copy_from", _copy_from)
    allow(extensions.cursor, "copy_to", _copy_to)
    allow(extensions.connection, "lobject", _lobject)
    streaming = _psycopg.ReplicationCursor
    allow(streaming, "start_replication_expert", _start_replication, if_async=True)
    allow(streaming, "read_message", partial(_past_the_check, _read_message), if_async=True)
    allow(streaming, "consume_stream", _consume_stream)
