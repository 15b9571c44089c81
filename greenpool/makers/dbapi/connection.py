"""What a database connection does between loans, whatever its driver."""

from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

from greenpool.core.connection import Connection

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
