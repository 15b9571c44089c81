"""Following a PyMySQL connection's queries, because it keeps no track of its transaction."""

from __future__ import annotations

import re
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

# Bits for what has been seen in the open transaction: rows were changed, a table was opened for
# writing, a statement failed, and a statement that may have called a routine succeeded.
_CHANGED_ROWS, _OPENED_TO_WRITE, _FAILED, _CALLED = 1, 2, 4, 8

_DEADLOCK = 1213
#: Under some of the server's settings, these undo the whole transaction, as a deadlock does.
_LOCK_ERRORS = (1020, 1205, 1206)
_READ_ONLY = (1290, 1792, 1836)
_UNDONE = "nothing was committed: an earlier error made the server roll the transaction back"

_SETS_ISOLATION = re.compile(r"\bset\b.*(isolation|read[\s_]+(only|write))", re.I | re.S)
_COMMENT = r"/\*(?:[^*]|\*(?!/))*\*/|(?:--|#).*\n"
_WRITES = re.compile(rf"(?:\s|{_COMMENT})*(?:insert|replace|update|delete)\b", re.I)
_CALLS = re.compile(r"[\w`]\(|\bcall\b", re.I)
#: The server's report on a transaction. Its fifth letter is W once a table is open for writing.
_REPORT = re.compile(rb"\x05\x09\x08[TI_][r_][R_][w_]([W_])")
_LONGEST_SET = 400
_LONGEST_START = 4096


class Queries:
    """Takes the place of some of one connection's methods, and so holds it only weakly."""

    def __init__(self, raw: Any) -> None:
        self.running = 0
        self.isolation_changed = False
        #: The queries are one ``transaction()`` block, of which half must never be committed.
        self.all_or_nothing = False
        #: The server has rolled that block back, and the borrower has not called ``rollback``.
        self.undone = False
        self._guarded = False
        self._recording = True
        self._seen = 0
        self._raw = ref(raw.query.__self__)
        self._query, self._next_result = raw.query.__func__, raw.next_result.__func__
        raw.query, raw.next_result = self._run, partial(self._run, None)

    @staticmethod
    def of(raw: Any) -> Queries:
        """Return what follows ``raw``, which begins now if nothing does yet."""
        follower = raw.query.__self__
        return follower if isinstance(follower, Queries) else Queries(raw)

    def guard(self) -> None:
        """Follow transactions from now on, for ``has_written`` and ``all_or_nothing``."""
        if not self._guarded:
            raw: Any = self._raw()
            self._guarded = True
            self._commit, self._rollback = raw.commit.__func__, raw.rollback.__func__
            self._read_ok = raw._read_ok_packet.__func__
            raw.commit, raw.rollback = self._commit_if_whole, self._roll_back
            raw._read_ok_packet = self._follow_ok

    def has_written(self) -> bool:
        """Say whether a rollback would lose anything, going by the server's last "OK".

        A statement that fails has opened its tables for writing too, though it wrote nothing.
        """
        seen = self._seen
        explained = seen & _FAILED and not seen & _CALLED
        return bool(seen & _CHANGED_ROWS or (seen & _OPENED_TO_WRITE and not explained))

    def forget_transaction(self) -> None:
        self.undone, self._seen = False, 0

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
        if self._guarded and not self.all_or_nothing and raw.server_status & IN_TRANSACTION:
            self._note_words(_start_of(sql), rows)
        if not raw._result.field_count:
            if rows:
                self._seen |= _CHANGED_ROWS
            elif _SETS_ISOLATION.search(_start_of(sql), 0, _LONGEST_SET):
                self.isolation_changed = True
            self._note_ok(raw._result)
        return rows

    def _commit_if_whole(self) -> None:
        if self.undone:
            raise pymysql.OperationalError(_DEADLOCK, _UNDONE)
        self._commit(self._raw())
        self._seen = 0

    def _roll_back(self) -> None:
        self.undone, self._seen = False, 0
        self._rollback(self._raw())

    def _follow_ok(self) -> Any:
        reply = self._read_ok(self._raw())
        if self._seen or reply.server_status & IN_TRANSACTION:
            self._note_ok(reply)
        return reply

    def _record(self, raw: Any, sql: str | bytes) -> None:
        if (set_up := set_up_sql.get(raw)) is None:
            self._recording = False
        else:
            set_up.append(sql if isinstance(sql, str) else sql.decode(raw.encoding, "ignore"))

    def _note_words(self, sql: str, rows: int) -> None:
        if rows and _WRITES.match(sql):  # with RETURNING, it looks like a SELECT
            self._seen |= _CHANGED_ROWS
        elif _CALLS.search(sql):
            self._seen |= _CALLED

    def _note_ok(self, reply: Any) -> None:
        if reply.server_status & _STATE_CHANGED and (message := reply.message):
            # The report follows the text that PyMySQL's users may know, and is cut off from it.
            reply.message = message[: message[0] and message[0] + 1]
            if (report := _REPORT.search(message)) and report[1] == b"W":
                self._seen |= _OPENED_TO_WRITE
            elif report:  # BEGIN has committed the last transaction, or this one has only read
                self._seen &= ~_OPENED_TO_WRITE
        if not reply.server_status & IN_TRANSACTION:
            self._seen = 0

    def _note_error(self, raw: Any, code: object) -> None:
        if code in _READ_ONLY and isinstance(pooled := DBAPIConnection.of(raw), ServerConnection):
            pooled.write_refused = True
        undone = code == _DEADLOCK
        at_risk = self.all_or_nothing and (self._seen & _CHANGED_ROWS or code in _LOCK_ERRORS)
        if at_risk and raw.open and not undone:
            with suppress(pymysql.MySQLError):
                raw.ping(reconnect=False)
                undone = not raw.server_status & IN_TRANSACTION
        if undone:
            self.undone, self._seen = self.all_or_nothing, 0
        self._seen |= _FAILED
        raw.server_status |= IN_TRANSACTION


def _start_of(sql: str | bytes | None) -> str:
    start = (sql or "")[:_LONGEST_START]
    return start if isinstance(start, str) else start.decode("latin1")
