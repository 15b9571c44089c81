"""Following a PyMySQL connection's queries, because it keeps no track of its transaction."""

import re
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import ref

import pymysql  # type: ignore[import-untyped]

from greenpool.makers.dbapi.connection import DBAPIConnection
from greenpool.makers.dbapi.hooks import set_up_sql
from greenpool.makers.dbapi.mysql_writes import Writes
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
_READ_ONLY = (1290, 1792, 1836)
_UNDONE = "nothing was committed: an earlier error made the server roll the transaction back"

_SETS_ISOLATION = re.compile(r"\bset\b.*(isolation|read[\s_]+(only|write))", re.I | re.S)
#: The server's report on a transaction. Its fifth letter is W once a table is open for writing.
_STATE = re.compile(rb"\x05\x09\x08[TI_][r_][R_][w_]([W_])")
#: In an UPDATE's reply, in any of the server's languages, the first number counts the rows matched.
_MATCHED = re.compile(rb".\D*(\d+)", re.S)
_LONGEST_SET = 400


class Queries:
    """Takes the place of some of one connection's methods, and so holds it only weakly."""

    def __init__(self, raw: Any) -> None:
        self.running = 0
        self.isolation_changed = False
        #: The queries are one ``transaction()`` block, of which half must never be committed.
        self.all_or_nothing = False
        #: The server has rolled that block back, and the borrower has not called ``rollback``.
        self.undone = False
        self.writes = Writes()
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
        """Follow transactions from now on, for ``writes`` and ``all_or_nothing``."""
        if not self._guarded:
            raw: Any = self._raw()
            self._guarded = True
            self._commit, self._rollback = raw.commit.__func__, raw.rollback.__func__
            self._read_ok = raw._read_ok_packet.__func__
            raw.commit, raw.rollback = self._commit_if_whole, self._roll_back
            raw._read_ok_packet = self._follow_ok

    def may_have_written(self) -> bool:
        """Say whether the transaction may have something to commit. It may roll back, and yield."""
        return self.writes.may_exist(self._only_read)

    def forget_transaction(self) -> None:
        self.undone = False
        self.writes.forget()

    def _only_read(self, statements: list[str]) -> bool:
        """A read-only transaction refuses to prepare a statement that would write."""
        if not statements:
            return True
        raw: Any = self._raw()
        raw.rollback()
        self._query(raw, "START TRANSACTION READ ONLY")
        try:
            for sql in statements:
                self._query(raw, f"PREPARE greenpool_suspect FROM {raw.escape(sql)}")
        except pymysql.DatabaseError:
            if not raw.open:
                raise
            return False
        self._query(raw, "DEALLOCATE PREPARE greenpool_suspect")
        return True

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
            self._note_error(raw, error.args[0] if error.args else None, _text(sql or "", raw))
            raise
        except BaseException:
            # Half a query was sent, or half a reply is unread.
            raw._force_close()
            raise
        finally:
            self.running -= 1
        if self._recording and sql:
            self._record(raw, sql)
        result, writes = raw._result, self.writes
        if self._guarded and not writes.certain and raw.server_status & IN_TRANSACTION:
            if self.all_or_nothing:
                writes.certain = bool(rows and not result.field_count)
            elif sql is None:
                writes.note_later_result()
            elif sql is not REPORT:
                found = rows or _rows_matched(result.message)
                writes.note_statement(_text(sql, raw), found, result.field_count)
        if not result.field_count:
            if sql and not rows and _SETS_ISOLATION.search(_text(sql[:_LONGEST_SET], raw)):
                self.isolation_changed = True
            self._note_ok(result)
        return rows

    def _commit_if_whole(self) -> None:
        if self.undone:
            raise pymysql.OperationalError(_DEADLOCK, _UNDONE)
        self._commit(self._raw())
        self.writes.forget()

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

    def _note_ok(self, reply: Any) -> None:
        if reply.server_status & _STATE_CHANGED and (message := reply.message):
            # The report follows the text that PyMySQL's users may know, and is cut off from it.
            reply.message = message[: message[0] and message[0] + 1]
            if report := _STATE.search(message):
                self.writes.note_report(opened=report[1] == b"W")
        if not reply.server_status & IN_TRANSACTION:
            self.writes.forget()

    def _note_error(self, raw: Any, code: object, sql: str) -> None:
        if code in _READ_ONLY and isinstance(pooled := DBAPIConnection.of(raw), ServerConnection):
            pooled.write_refused = True
        undone = code == _DEADLOCK
        at_risk = self.all_or_nothing and (self.writes.certain or code in _LOCK_ERRORS)
        if at_risk and raw.open and not undone:
            with suppress(pymysql.MySQLError):
                raw.ping(reconnect=False)
                undone = not raw.server_status & IN_TRANSACTION
        if undone:
            self.undone = self.all_or_nothing
        self.writes.note_failure(sql, undone=undone)
        raw.server_status |= IN_TRANSACTION


def _rows_matched(message: bytes | None) -> int:
    found = message and _MATCHED.match(message[: message[0] + 1])
    return int(found[1]) if found else 0


def _text(sql: str | bytes, raw: Any) -> str:
    return sql if isinstance(sql, str) else sql.decode(raw.encoding, "ignore")
