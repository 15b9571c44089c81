"""``COPY`` and large objects, which psycopg2 refuses on every connection once it has a callback.

It refuses because it can do them only by blocking. They blocked before there was a pool, too, so
these wrappers let them past the refusal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any
from weakref import WeakSet

from psycopg2 import extensions, sql  # type: ignore[import-untyped]
from psycopg2.sql import Composable  # type: ignore[import-untyped]

from greenpool.makers.dbapi.hooks import wrap_method
from greenpool.makers.dbapi.psycopg2_libpq import set_blocking

_copy_expert = extensions.cursor.copy_expert
#: Connections that may have a large object open, whose writes fail unless libpq blocks.
_blocking: WeakSet[Any] = WeakSet()


def _copy(cursor: Any, /, sql: Any, file: Any, size: int = 8192) -> Any:
    """Take the callback away for psycopg2's check, and put it back as psycopg2 reads the SQL.

    A query on another thread would fail if it found the callback gone in mid-course. So all that
    is called in between is written in C, during which no other thread can run.
    """
    raw, callback = cursor.connection, extensions.get_wait_callback()
    text = sql.as_string(raw) if isinstance(sql, Composable) else sql
    put_back_and_read = zip(map(extensions.set_wait_callback, [callback]), [text], strict=True)
    statement = Composable(text)
    statement.as_string = partial(next, map(itemgetter(1), put_back_and_read))
    steps = (
        partial(extensions.set_wait_callback, None),
        partial(_copy_expert, cursor, statement, file, size),
    )
    set_blocking(raw, True)  # or all of the data would pile up in libpq's buffer
    try:
        return list(map(methodcaller("__call__"), steps))[-1]
    finally:
        extensions.set_wait_callback(callback)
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


def stop_blocking(raw: Any) -> None:
    """At the end of a loan, undo what opening a large object did. Never yields."""
    if _blocking and raw in _blocking:
        _blocking.discard(raw)
        set_blocking(raw, False)


def allow_under(callback: object) -> None:
    """Let ``COPY`` and large objects work whenever ``callback`` is the one that is set."""

    def choose(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            raw = getattr(self, "connection", self)
            refused = extensions.get_wait_callback() is callback and not (raw.closed or raw.async_)
            return (replacement if refused else original)(self, *args, **kwargs)

        return method

    wrap_method(extensions.cursor, "copy_expert", partial(choose, _copy))
    wrap_method(extensions.cursor, "copy_from", partial(choose, _copy_from))
    wrap_method(extensions.cursor, "copy_to", partial(choose, _copy_to))
    wrap_method(extensions.connection, "lobject", partial(choose, _lobject))
