"""Connections from drivers whose sockets cannot be reached, and whose sessions cannot be reset."""

import ctypes
from contextlib import closing, suppress
from typing import Any

from greenpool.core.errors import UncommittedWrites
from greenpool.forking import on_fork
from greenpool.makers.dbapi.connection import NOT_COMMITTED, DBAPIConnection
from greenpool.makers.dbapi.server import ConnectionGroup


class OtherConnection(DBAPIConnection):
    """From a driver of which nothing is known but PEP 249 and its common extensions."""

    def __init__(self, raw: Any, group: ConnectionGroup) -> None:
        names = ("autocommit", "isolation_level")
        self.settings += tuple(name for name in names if not callable(getattr(raw, name, len)))
        super().__init__(raw)
        self._group = group
        self._retired = False
        on_fork(self, OtherConnection._never_finalize)

    def finish_set_up(self) -> None:
        super().finish_set_up()
        self._serves_one_loan = self._group.reset_session and not self.holds_its_data()

    def is_open(self) -> bool:
        return not self._retired

    def begin(self) -> None:
        super().begin()
        # How sqlite3, and the drivers that follow it, say autocommit.
        if getattr(self.raw, "in_transaction", None) is False and self.raw.isolation_level is None:
            self.execute("BEGIN")

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        # A kill or timeout must not wait for a rollback. The server rolls back when we hang up.
        if not (error is None or isinstance(error, Exception)):
            return False
        lost_writes = self.roll_back(check_writes=error is None and self._group.guard_writes)
        self.put_settings_back()
        if self._serves_one_loan:
            self._group.warn_of_reset(f"{type(raw).__module__} has no known means for that")
            self._retired = True
        if lost_writes:
            raise UncommittedWrites(NOT_COMMITTED)
        return not self._retired

    def roll_back(self, *, check_writes: bool) -> bool:
        """Roll back. If asked, say whether that is known to have undone a write."""
        self.raw.rollback()
        return False

    def holds_its_data(self) -> bool:
        """Say whether closing it might lose what has been committed."""
        return False

    def _never_finalize(self) -> None:
        """In a child, its finalizer could say goodbye or roll back on the parent's behalf."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.raw))


class SQLiteConnection(OtherConnection):
    """From sqlite3, or from what acts like it."""

    settings = ("row_factory", "text_factory")
    _changes = 0

    def lend(self) -> Any:
        self._changes = self.raw.total_changes
        return self.raw

    def roll_back(self, *, check_writes: bool) -> bool:
        raw, autocommit = self.raw, getattr(self.raw, "autocommit", None)
        # With ``autocommit=False`` a transaction is always open, even just after a commit.
        is_open = raw.in_transaction and autocommit is not False
        wrote = check_writes and is_open and raw.total_changes != self._changes
        wrote = wrote and bool(self._rows("SELECT 1 WHERE changes()"))
        if is_open and autocommit is True:  # ``rollback()`` then does nothing
            self.execute("ROLLBACK")
        raw.rollback()
        return wrote

    def holds_its_data(self) -> bool:
        with suppress(self.raw.Error, LookupError, TypeError):  # refused, or rows of another kind
            files = [row[2] for row in self._rows("PRAGMA database_list") if row[1] != "temp"]
            return not (files and all(files))
        return True

    def _rows(self, sql: str) -> list[Any]:
        with closing(self.raw.cursor()) as cursor:
            cursor.row_factory = None
            cursor.execute(sql)
            return list(cursor.fetchall())
