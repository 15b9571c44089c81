"""Telling whether a MySQL transaction has something to commit.

No count of rows shows a write inside a function, a view or a trigger. The server does report that a
table has been opened for writing, but it says the same after a statement that failed, found no rows
or only took locks. So the report counts unless such a statement explains it, and then every
statement must be shown to be harmless.
"""

from collections.abc import Callable

from greenpool.makers.dbapi.mysql_statements import as_a_read, takes_locks, verb_of

_INSERTING = frozenset({"insert", "replace", "load"})
_SEARCHING = frozenset({"update", "delete"})
_READING = frozenset({"select", "with", "values", "table", "do", "set", "show", "describe", "desc"})
_HARMLESS = frozenset(
    {"begin", "start", "commit", "rollback", "savepoint", "release", "lock", "unlock", "use"}
)
#: If one of these fails, the server undoes all of it.
_ATOMIC = _INSERTING | _SEARCHING | _READING | _HARMLESS | {"explain"}

_MOST_SUSPECTS = 1000


class Writes:
    """What is known of one connection's open transaction."""

    __slots__ = ("_opaque", "_opened", "_suspects", "certain", "explained")

    def __init__(self) -> None:
        #: The statements that may hide a write.
        self._suspects: set[str] = set()
        self.forget()

    def forget(self) -> None:
        #: It has something to commit.
        self.certain = False
        #: One of its statements may have opened a table for writing, and written nothing.
        self.explained = False
        #: The server has reported a table that is open for writing.
        self._opened = False
        #: Something ran that the server cannot be asked about, such as a procedure.
        self._opaque = False
        self._suspects.clear()

    def note_statement(self, sql: str, rows: int, columns: int) -> None:
        """``rows`` are those that it gave or matched. A trigger runs even for an unchanged one."""
        verb = verb_of(sql)
        if verb == "explain" or (verb in _SEARCHING and not rows):
            self.explained = True
            self._suspect(sql)
        elif verb in _INSERTING or verb in _SEARCHING or (verb == "with" and not columns):
            self.certain = True
        elif verb in _READING:
            self.explained = self.explained or bool(takes_locks(sql))
            self._suspect(sql)
        elif verb == "lock":
            self.explained = True
        elif verb not in _HARMLESS:
            self._opaque = True
            self.certain = bool(rows and not columns and verb != "call")

    def note_later_result(self) -> None:
        """A procedure, or one of several statements in a query, has given another result."""
        self._opaque = True

    def note_failure(self, sql: str, *, undone: bool) -> None:
        """``undone``: the server has rolled the whole transaction back."""
        if undone:
            # An error carries no report, and a second try may leave the server nothing new to say.
            self.certain = self._opaque = False
            self._suspects.clear()
        elif verb_of(sql) not in _ATOMIC:
            self._opaque = True
        self.explained = True

    def note_report(self, *, opened: bool) -> None:
        if opened:
            self._opened = True
            self.certain |= not self.explained
        else:  # BEGIN has committed the last transaction, or this one has only read
            self.forget()

    def may_exist(self, only_read: Callable[[list[str]], bool]) -> bool:
        """``only_read`` asks the server whether none of some statements can write. May yield."""
        if self.certain or not self._opened:
            return self.certain
        return self._opaque or not only_read([as_a_read(sql) for sql in self._suspects])

    def _suspect(self, sql: str) -> None:
        if len(self._suspects) < _MOST_SUSPECTS:
            self._suspects.add(sql)
        elif sql not in self._suspects:
            self._opaque = True
