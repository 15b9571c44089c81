"""``COPY`` and large objects, which psycopg2 refuses on every connection once it has a callback.

It refuses because it can do them only by blocking. They blocked before there was a pool, too, so
these wrappers let them past the refusal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakSet

from psycopg2 import extensions, sql  # type: ignore[import-untyped]

from greenpool.makers.dbapi.hooks import wrap_method
from greenpool.makers.dbapi.psycopg2_libpq import set_blocking

_copy_expert = extensions.cursor.copy_expert
#: Connections that may have a large object open, whose writes fail unless libpq blocks.
_blocking: WeakSet[Any] = WeakSet()


class _Statement(sql.Composable):  # type: ignore[misc]
    """Puts the callback back as soon as psycopg2 reads it, which is just after the check.

    A query on another thread that found the callback gone in mid-course would fail.
    """

    def __init__(self, text: Any, callback: object) -> None:
        super().__init__(text)
        self._text, self._callback = text, callback

    def as_string(self, context: Any) -> Any:
        extensions.set_wait_callback(self._callback)
        text = self._text
        return text.as_string(context) if isinstance(text, sql.Composable) else text


def _copy(cursor: Any, /, sql: Any, file: Any, size: int = 8192) -> Any:
    raw, callback = cursor.connection, extensions.get_wait_callback()
    statement = _Statement(sql, callback)
    set_blocking(raw, True)  # or all of the data would pile up in libpq's buffer
    try:
        extensions.set_wait_callback(None)
        return _copy_expert(cursor, statement, file, size)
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
