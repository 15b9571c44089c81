"""Following a PyMySQL connection's queries, because it keeps no track of its transaction."""

import re
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import ref

import pymysql  # type: ignore[import-untyped]

from greenpool.makers.dbapi.connection import DBAPIConnection
from greenpool.makers.dbapi.hooks import set_up_sql
from greenpool.makers.dbapi.server import ServerConnection

# Bits of the status that the server sends.
IN_TRANSACTION = 1
AUTOCOMMIT = 2
_STATE_CHANGED = 1 << 14

#: The server then tells of writes that no count of rows shows, such as a function's in a SELECT.
#: A reply with rows has no room for the news, and saying this again fetches it.
REPORT = "SET session_track_transaction_info = STATE"

_DEADLOCK = 1213
#: Under some of the server's settings, these undo the whole transaction, as a deadlock does.
_LOCK_ERRORS = (1020, 1205, 1206)
_WOULD_WRITE = 1792
_READ_ONLY = (1290, _WOULD_WRITE, 1836)
_UNDONE = "nothing was committed: an earlier error made the server roll the transaction back"

_SETS_ISOLATION = re.compile(r"\bset\b.*(isolation|read[\s_]+(only|write))", re.I | re.S)
_COMMENT = r"/\*(?:[^*]|\*(?!/))*\*/|(?:--|#).*\n"
_VERB = re.compile(rf"(?:[\s(]|{_COMMENT})*(\w*)")
_WRITING_VERBS = frozenset({"insert", "replace", "update", "delete", "load"})
_HIDING_VERBS = frozenset({"select", "with", "do", "set"})
# These open a table for writing, and leave nothing to commit.
_OPENING_VERBS = frozenset({"lock", "explain", "describe", "desc"})
_OPENS = re.compile(r"for\s+update\b|nextval\s*\(|next\s+value\s+for\b", re.I)
#: The server's report on a transaction. Its fifth letter is W once a table is open for writing.
_STATE = re.compile(rb"\x05\x09\x08[TI_][r_][R_][w_]([W_])")
_LONGEST_SET = 400
_MOST_SUSPECTS = 100


class Queries:
    """Takes the place of some of one connection's methods, and so holds it only weakly.

    No count of rows shows a write inside a function. The server does report that a table has been
    opened for writing, but it says the same after a statement that failed, found no rows or only
    took locks. So the report counts unless such a statement explains it.
    """

    def __init__(self, raw: Any) -> None:
        self.running = 0
        self.isolation_changed = False
        #: The queries are one ``transaction()`` block, of which half must never be committed.
        self.all_or_nothing = False
        #: The server has rolled that block back, and the borrower has not called ``rollback``.
        self.undone = False
        #: The open transaction has something to commit.
        self.wrote = False
        #: One of its statements may have opened a table for writing, and written nothing.
        self.explained = False
        self._opened = False
        #: Its latest statements that may hide a write.
        self._suspects: deque[str] = deque(maxlen=_MOST_SUSPECTS)
        self._guarded = False
        self._recording = True
        self._raw = ref(raw.query.__self__)
        self._query, self._next_result = raw.query.__func__, raw.next_result.__func__
        raw.query, raw.next_result = self._run, partial(self._run, None)

    @staticmethod
    def of(raw: Any) -> Queries:
        """Return what follows ``raw``, which begins now if nothing does yet."""
        follower = raw.query.__self__
        return follower if isinstance(follower, Queries) else Queries(raw)

    def guard(self) -> None:
        """Follow transactions from now on, for ``wrote`` and ``all_or_nothing``."""
        if not self._guarded:
            raw: Any = self._raw()
            self._guarded = True
            self._commit, self._rollback = raw.commit.__func__, raw.rollback.__func__
            self._read_ok = raw._read_ok_packet.__func__
            raw.commit, raw.rollback = self._commit_if_whole, self._roll_back
            raw._read_ok_packet = self._follow_ok

    def roll_back_hidden_write(self) -> bool:
        """Say whether a write hides behind an explained report. It may roll back. Yields.

        A read-only transaction refuses to prepare a statement that would write.
        """
        if not (self._opened and self._suspects):
            return False
        raw: Any = self._raw()
        suspects = set(self._suspects)
        raw.rollback()
        self._query(raw, "START TRANSACTION READ ONLY")
        for sql in suspects:
            try:
                self._query(raw, f"PREPARE greenpool_suspect FROM {raw.escape(sql)}")
                self._query(raw, "DEALLOCATE PREPARE greenpool_suspect")
            except pymysql.DatabaseError as error:
                if error.args[0] == _WOULD_WRITE:
                    return True
                if not raw.open:
                    raise
        return False

    def forget_transaction(self) -> None:
        self.undone = False
        self._forget_writes()

    def _forget_writes(self) -> None:
        self.wrote = self.explained = self._opened = False
        self._suspects.clear()

    def _run(self, sql: Any, unbuffered: bool = False) -> int:
        """Run a query or, given ``None``, read the last one's next result."""
        if self.undone and sql is not None:
            raise pymysql.OperationalError(_DEADLOCK, _UNDONE)
        raw: Any = self._raw()
        # PyMySQL takes the status from "OK" replies, but not from rows or errors, though a SELECT
        # opens a transaction too. So the worst is assumed until the next "OK" says otherwise.
        if not raw.server_status & AUTOCOMMIT:
            raw.server_status |= IN_TRANSACTION
        self.running += 1
        try:
            if sql is None:
                rows: int = self._next_result(raw, unbuffered)
            else:
                rows = self._query(raw, sql, unbuffered)
        except (pymysql.MySQLError, UnicodeEncodeError) as error:
            self._note_error(raw, error.args[0] if error.args else None)
            raise
        except BaseException:
            # Half a query was sent, or half a reply is unread.
            raw._force_close()
            raise
        finally:
            self.running -= 1
        if self._recording and sql:
            self._record(raw, sql)
        result = raw._result
        if self._guarded and not self.wrote and raw.server_status & IN_TRANSACTION:
            if self.all_or_nothing:
                self.wrote = bool(rows and not result.field_count)
            elif sql:
                self._note_words(_text(sql, raw), rows, result.field_count)
            elif rows and not result.field_count:  # a later one of several statements
                self.explained = False
        if not result.field_count:
            if sql and not rows and _SETS_ISOLATION.search(_text(sql[:_LONGEST_SET], raw)):
                self.isolation_changed = True
            self._note_ok(result)
        return rows

    def _commit_if_whole(self) -> None:
        if self.undone:
            raise pymysql.OperationalError(_DEADLOCK, _UNDONE)
        self._commit(self._raw())
        self._forget_writes()

    def _roll_back(self) -> None:
        self.forget_transaction()
        self._rollback(self._raw())

    def _follow_ok(self) -> Any:
        reply = self._read_ok(self._raw())
        self._note_ok(reply)
        return reply

    def _record(self, raw: Any, sql: str | bytes) -> None:
        if (set_up := set_up_sql.get(raw)) is None:
            self._recording = False
        else:
            set_up.append(_text(sql, raw))

    def _note_words(self, sql: str, rows: int, columns: int) -> None:
        verb = found[1].lower() if (found := _VERB.match(sql)) else ""
        if verb in _WRITING_VERBS or (verb == "with" and not columns):
            self.wrote, self.explained = bool(rows), True
        elif verb == "call":  # the server cannot be asked what a procedure would do
            self.explained = False
        elif verb in _OPENING_VERBS or _OPENS.search(sql):
            self.explained = True
        elif rows and not columns and verb != "select":  # SELECT ... INTO counts its row too
            self.wrote = True
        elif verb in _HIDING_VERBS and sql is not REPORT:
            self._suspects.append(sql)

    def _note_ok(self, reply: Any) -> None:
        if reply.server_status & _STATE_CHANGED and (message := reply.message):
            # The report follows the text that PyMySQL's users may know, and is cut off from it.
            reply.message = message[: message[0] and message[0] + 1]
            if (report := _STATE.search(message)) and report[1] == b"W":
                self._opened = True
            elif report:  # BEGIN has committed the last transaction, or this one has only read
                self._forget_writes()
        if not reply.server_status & IN_TRANSACTION:
            self._forget_writes()
        elif self._opened and not self.explained:
            self.wrote = True

    def _note_error(self, raw: Any, code: object) -> None:
        if code in _READ_ONLY and isinstance(pooled := DBAPIConnection.of(raw), ServerConnection):
            pooled.write_refused = True
        undone = code == _DEADLOCK
        at_risk = self.all_or_nothing and (self.wrote or code in _LOCK_ERRORS)
        if at_risk and raw.open and not undone:
            with suppress(pymysql.MySQLError):
                raw.ping(reconnect=False)
                undone = not raw.server_status & IN_TRANSACTION
        if undone:
            self._forget_writes()
            self.undone = self.all_or_nothing
        self.explained = True
        raw.server_status |= IN_TRANSACTION


def _text(sql: str | bytes, raw: Any) -> str:
    return sql if isinstance(sql, str) else sql.decode(raw.encoding, "ignore")
