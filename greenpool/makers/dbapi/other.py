"""Connections from drivers whose sockets and sessions cannot be reached."""

import ctypes
from contextlib import closing
from typing import Any

from greenpool.core.errors import UncommittedWrites
from greenpool.forking import on_fork
from greenpool.makers.dbapi.connection import NOT_COMMITTED, DBAPIConnection
from greenpool.makers.dbapi.server import ConnectionGroup

_PRAGMAS = """
    database_list collation_list automatic_index busy_timeout cache_size foreign_keys
    ignore_check_constraints journal_mode legacy_alter_table locking_mode query_only
    read_uncommitted recursive_triggers reverse_unordered_selects secure_delete synchronous
    temp_store trusted_schema writable_schema
"""
#: What a SQLite connection keeps apart from its database. The first also names its files.
_SQLITE_SESSION = [
    *(f"PRAGMA {name}" for name in _PRAGMAS.split()),
    "SELECT name, narg FROM pragma_function_list WHERE NOT builtin",
    "SELECT name FROM temp.sqlite_master",
]


class OtherConnection(DBAPIConnection):
    """From a driver of which nothing is known but PEP 249 and its common extensions."""

    def __init__(self, raw: Any, group: ConnectionGroup) -> None:
        names = ("autocommit", "isolation_level")
        self.settings += tuple(name for name in names if not callable(getattr(raw, name, len)))
        super().__init__(raw)
        self.group = group
        #: ``reset`` cannot say so itself when it raises for uncommitted writes.
        self._retired = False
        on_fork(self, OtherConnection._never_finalize)

    def is_open(self) -> bool:
        return not self._retired

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        # A kill or timeout must not wait for a rollback. The server rolls back when we hang up.
        if not (error is None or isinstance(error, Exception)):
            return False
        raw.rollback()
        self.put_settings_back()
        self._retired = self.group.reset_session and not self.has_clean_session()
        return not self._retired

    def has_clean_session(self) -> bool:
        """Say whether the session is sure to be as ``connect`` left it."""
        self.group.warn_of_reset(f"greenpool does not know {type(self.raw).__module__}")
        return False

    def _never_finalize(self) -> None:
        """In a child, its finalizer could say goodbye or roll back on the parent's behalf."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.raw))


class SQLiteConnection(OtherConnection):
    """sqlite3 cannot reset a session, but it can show whether one has changed."""

    settings = ("row_factory", "text_factory")

    def finish_set_up(self) -> None:
        super().finish_set_up()
        self._session = self._read_session() if self.group.reset_session else []

    def lend(self) -> Any:
        self._changes = self.raw.total_changes
        return self.raw

    def begin(self) -> None:
        super().begin()
        if self.raw.isolation_level is None and not self.raw.in_transaction:  # it autocommits
            self.execute("BEGIN")

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        # With ``autocommit=False`` a transaction is always open, even just after a commit.
        watched = self.group.guard_writes and error is None and raw.autocommit is not False
        lost_writes = watched and raw.in_transaction and raw.total_changes != self._changes
        reusable = super().reset(raw, error)
        if lost_writes:
            raise UncommittedWrites(NOT_COMMITTED)
        return reusable

    def has_clean_session(self) -> bool:
        # A database with no file is its session, and closing would lose it.
        _, _, file = self._session[0][0]
        return not file or self._read_session() == self._session

    def _read_session(self) -> list[list[Any]]:
        with closing(self.raw.cursor()) as cursor:
            cursor.row_factory = None
            cursor.execute(_SQLITE_SESSION[-1])  # which adds "temp" to the list of databases
            session = [cursor.execute(sql).fetchall() for sql in _SQLITE_SESSION]
        self.raw.rollback()
        return session
