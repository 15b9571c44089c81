"""What a database connection does between loans, whatever its driver."""

import ctypes
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

from greenpool.core.connection import Connection
from greenpool.core.errors import UncommittedWrites
from greenpool.forking import on_fork

NOT_COMMITTED = (
    "the connection was restored with uncommitted writes, which were rolled back: use"
    " `with transaction(pool)`, or call commit() or rollback() before the block ends"
)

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

    def finish_set_up(self) -> None:
        """Take the connection as it is now for what each loan starts with. May yield."""
        if self.in_transaction():
            self.raw.commit()  # or the first rollback would undo what ``connect`` set up
        self._defaults = {name: getattr(self.raw, name) for name in self.settings}
        self._expected = self._read_settings(self.raw)

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        # A kill or timeout must not wait for a rollback. The server rolls back when we hang up.
        if not (error is None or isinstance(error, Exception)):
            return False
        raw.rollback()
        self.put_settings_back()
        return True

    def in_transaction(self) -> bool:
        """Say whether a transaction may be open, without asking the server."""
        return True

    def begin(self) -> None:
        """Make what follows one transaction, until the loan ends. May yield."""
        if getattr(self.raw, "autocommit", None) is True:
            self.raw.autocommit = False

    def commit(self) -> None:
        """Commit, as the last thing in the loan. May yield."""
        self.raw.commit()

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

    def __init__(self, raw: Any, *, guard_writes: bool) -> None:
        modes = [n for n in ("autocommit", "isolation_level") if not callable(getattr(raw, n, len))]
        self.settings = (*modes, *(n for n in ("row_factory", "text_factory") if hasattr(raw, n)))
        super().__init__(raw)
        #: It counts the rows that it changes, as sqlite3 does.
        self._guards_writes = guard_writes and hasattr(raw, "total_changes")
        self._changes = 0
        on_fork(self, OtherConnection._never_finalize)

    def is_open(self) -> bool:
        return True

    def lend(self) -> Any:
        self._changes = self._guards_writes and self.raw.total_changes
        return self.raw

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        # With ``autocommit=False`` a transaction is always open, even just after a commit.
        lost_writes = (
            self._guards_writes
            and error is None
            and raw.in_transaction
            and raw.total_changes != self._changes
            and getattr(raw, "autocommit", None) is not False
        )
        reusable = super().reset(raw, error)
        if lost_writes:
            raise UncommittedWrites(NOT_COMMITTED)
        return reusable

    def begin(self) -> None:
        super().begin()
        # sqlite3's way of saying autocommit.
        if getattr(self.raw, "in_transaction", None) is False and self.raw.isolation_level is None:
            self.execute("BEGIN")

    def _never_finalize(self) -> None:
        """In a child, its finalizer could say goodbye or roll back on the parent's behalf."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.raw))
