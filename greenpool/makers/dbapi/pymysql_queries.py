"""Following a PyMySQL connection's queries, because it keeps no track of its transaction."""

from __future__ import annotations

import re
from collections.abc import Callable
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
        # What is known of the open transaction: rows were changed, a table was opened for
        # writing, a statement failed, and one that may have called a routine succeeded.
        self._changed_rows = self._opened_to_write = self._failed = self._called = False
        self._raw = ref(raw.query.__self__)
        self._set_up = set_up_sql.get(raw)
        self._query, self._read_ok = raw.query.__func__, raw._read_ok_packet.__func__
        self._commit, self._rollback = raw.commit.__func__, raw.rollback.__func__
        raw.query, raw.commit, raw.rollback = self.query, self.commit, self.rollback
        raw.next_result = partial(self._run, raw.next_result.__func__)
        raw._read_ok_packet = self._follow_ok

    @staticmethod
    def of(raw: Any) -> Queries:
        """Return what follows ``raw``, which begins now if nothing does yet."""
        follower = raw.query.__self__
        return follower if isinstance(follower, Queries) else Queries(raw)

    def stop_recording(self) -> None:
        self._set_up = None

    def has_written(self) -> bool:
        """Say whether a rollback would lose anything, going by the server's last "OK".

        A statement that fails has opened its tables for writing too, though it wrote nothing.
        """
        return self._changed_rows or (self._opened_to_write and (self._called or not self._failed))

    def query(self, sql: Any, unbuffered: bool = False) -> int:
        if self.undone:
            raise pymysql.OperationalError(_DEADLOCK, _UNDONE)
        rows = self._run(self._query, sql, unbuffered)
        raw: Any = self._raw()
        if self._set_up is not None:
            self._set_up.append(sql if isinstance(sql, str) else sql.decode(raw.encoding, "ignore"))
        start = sql if isinstance(sql, str) else sql[:_LONGEST_START].decode("latin1")
        if not rows and _SETS_ISOLATION.search(start, 0, _LONGEST_SET):
            self.isolation_changed = True
        if raw.server_status & IN_TRANSACTION and not self._changed_rows:
            self._changed_rows = bool(rows and _WRITES.match(start))  # RETURNING gives no "OK"
            if not (self._called or self.all_or_nothing):
                self._called = bool(_CALLS.search(start, 0, _LONGEST_START))
        return rows

    def commit(self) -> None:
        if self.undone:
            raise pymysql.OperationalError(_DEADLOCK, _UNDONE)
        self._commit(self._raw())
        self.forget_transaction()

    def rollback(self) -> None:
        self.undone = False
        self._rollback(self._raw())
        self.forget_transaction()

    def forget_transaction(self) -> None:
        self._changed_rows = self._opened_to_write = self._failed = self._called = False

    def _run(self, method: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        raw: Any = self._raw()
        # PyMySQL takes the status from "OK" replies, but not from rows or errors, though a SELECT
        # opens a transaction too. So the worst is assumed until the next "OK" says otherwise.
        if not raw.server_status & AUTOCOMMIT:
            raw.server_status |= IN_TRANSACTION
        self.running += 1
        try:
            rows = method(raw, *args, **kwargs)
        except (pymysql.MySQLError, UnicodeEncodeError) as error:
            self._note_error(raw, error.args[0] if error.args else None)
            raise
        except BaseException:
            # Half a query was sent, or half a reply is unread.
            raw._force_close()
            raise
        finally:
            self.running -= 1
        if not (result := raw._result).field_count:
            self._changed_rows |= rows > 0
            self._note_ok(result)
        return rows

    def _follow_ok(self) -> Any:
        self._note_ok(reply := self._read_ok(self._raw()))
        return reply

    def _note_ok(self, reply: Any) -> None:
        if reply.server_status & _STATE_CHANGED and (message := reply.message):
            # The report follows the text that PyMySQL's users may know, and is cut off from it.
            reply.message = message[: message[0] and message[0] + 1]
            if report := _REPORT.search(message):
                self._opened_to_write = report[1] == b"W"
        if not reply.server_status & IN_TRANSACTION:
            self.forget_transaction()

    def _note_error(self, raw: Any, code: object) -> None:
        if code in _READ_ONLY and isinstance(pooled := DBAPIConnection.of(raw), ServerConnection):
            pooled.write_refused = True
        undone = code == _DEADLOCK
        at_risk = self.all_or_nothing and (self._changed_rows or code in _LOCK_ERRORS)
        if at_risk and raw.open and not undone:
            with suppress(pymysql.MySQLError):
                raw.ping(reconnect=False)
                undone = not raw.server_status & IN_TRANSACTION
        if undone:
            self.undone = self.all_or_nothing
            self.forget_transaction()
        self._failed = True
        raw.server_status |= IN_TRANSACTION
