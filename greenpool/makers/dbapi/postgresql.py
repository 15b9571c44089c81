"""What to say to PostgreSQL, whichever driver says it: how to reset a session, and to find one."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from greenpool.hubs import wait_until
from greenpool.makers.dbapi.server import CannotReset

#: Runs SQL, and gives the last statement's rows, as text. Yields.
type Query = Callable[[str], list[Any]]

HAS_WRITTEN = "SELECT pg_catalog.txid_current_if_assigned()::text"
READ_ONLY = """SELECT (pg_catalog.pg_is_in_recovery() OR reset_val = 'on')::int::text
    FROM pg_catalog.pg_settings WHERE name = 'default_transaction_read_only'"""

# ``DISCARD ALL`` cannot follow a commit in one message, and would drop the driver's own prepared
# statements. Settings go first, in case the borrower left a short ``statement_timeout``.
_UNDO = (
    "RESET ALL;SET SESSION AUTHORIZATION DEFAULT;CLOSE ALL;UNLISTEN *;"
    "DISCARD TEMP;DISCARD SEQUENCES;"
)
_PREPARED = """(SELECT pg_catalog.string_agg(name || extract(epoch FROM prepare_time), ',')
    FROM pg_catalog.pg_prepared_statement() WHERE from_sql)"""
_STATE = f"""
    SELECT 'set', name, pg_catalog.current_setting(name) FROM pg_catalog.pg_settings
        WHERE source = 'session' AND name !~ '^transaction_'
    UNION ALL SELECT 'user', name, pg_catalog.current_setting(name)
        FROM pg_catalog.unnest(ARRAY['session_authorization', 'role']) name
    UNION ALL SELECT 'listen', pg_catalog.quote_ident(c), ''
        FROM pg_catalog.pg_listening_channels() c
    UNION ALL SELECT 'prepared', '', {_PREPARED}
"""
# Asked only if connecting ran some SQL. The server does not list settings that an application has
# made up, such as ``app.tenant``. Their names are sought in that SQL and the functions it calls.
_MORE_STATE = r"""
    WITH RECURSIVE code(source) AS (
        SELECT {words}::text COLLATE "C" UNION SELECT prosrc COLLATE "C"
        FROM code, regexp_matches(source, E'(\\w+)"?\\s*\\(', 'g') called, pg_catalog.pg_proc
        WHERE proname IN (called[1]::name, lower(called[1])::name)
    ), found(name) AS (
        SELECT DISTINCT lower(word[1])
        FROM code, regexp_matches(replace(source, '"', ''), E'\\w+(?:\\.\\w+)+', 'g') word
    )
    SELECT 'set', name, current_setting(name, true) FROM found
        WHERE name NOT IN (SELECT lower(name) FROM pg_catalog.pg_settings)
    UNION ALL SELECT 'code', source, '' FROM code WHERE source <> {words}
    UNION ALL SELECT 'lost', 'a temporary object', '' WHERE EXISTS (SELECT FROM pg_catalog.pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema())
    UNION ALL SELECT 'lost', 'an advisory lock', '' FROM pg_catalog.pg_locks
        WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT 'lost', 'a cursor', '' FROM pg_catalog.pg_cursors WHERE is_holdable
"""
_NAME_OR_CALL = re.compile(r"\b\w+(?:(?:\.\w+)+(?:\s*\()?|\s*\()")
# A name that is neither written out nor a query's parameter, or a ``SET`` that is pieced together.
_COMPUTES_A_NAME = re.compile(
    r"""\bset_config"?\s*\( (?! \s*(?:E?'[^']*'|%(?:\(\w+\))?[sbt])(?:::\w+)?\s*, | \) )
    | '\s*SET\s+(?:SESSION\s+)?[\w."]*(?:%[\d$]*[Is]|'\s*\|\|)""",
    re.I | re.X,
)
_PLAIN_SET = re.compile(r"(?:\s*SET\s(?!\s*(?:LOCAL|TRANSACTION)\b)[^;]*(?:;|\Z))+\s*", re.I)

_STARTED = "extract(epoch FROM pg_catalog.pg_postmaster_start_time())::text"
IDENTITY = f"""SELECT pg_catalog.pg_backend_pid()::text, {_STARTED},
    extract(epoch FROM pg_catalog.clock_timestamp())::text"""


class Reset:
    """The SQL that makes a session as it is now again. Making one yields."""

    def __init__(self, query: Query, set_up: str) -> None:
        state = query(_STATE)
        if set_up:
            words = " ".join(set(_NAME_OR_CALL.findall(set_up.replace('"', ""))))
            state += query(_MORE_STATE.format(words=_literal(words)))
        found: dict[str, dict[str, Any]] = {"set": {}, "listen": {}, "lost": {}, "code": {}}
        for kind, name, value in state:
            found.setdefault(kind, {})[name] = value
        if any(map(_COMPUTES_A_NAME.search, [set_up, *found["code"]])):
            found["lost"]["a setting whose name it computed"] = ""
        if found["lost"]:
            raise CannotReset(f"connecting left {' and '.join(found['lost'])}")
        # The user and the role go last, since they may not be allowed to make the other settings.
        settings = {**found["set"], **found["user"]}
        calls = "pg_catalog.pg_advisory_unlock_all()" + "".join(
            f",pg_catalog.set_config({_literal(name)},{_literal(value)},false)"
            for name, value in settings.items()
            if value is not None
        )
        undo = _UNDO + "".join(f"LISTEN {channel};" for channel in found["listen"])
        #: What the first column of a reset's last result must be.
        self.expected: str | None = found["prepared"][""]
        #: It spares the driver's prepared statements, and lists those that were made in SQL.
        self.sparing_prepared = f"{undo}SELECT {_PREPARED},{calls}"
        self.whole = (
            self.sparing_prepared if self.expected else f"{undo}DEALLOCATE ALL;SELECT NULL,{calls}"
        )


@dataclass(frozen=True)
class PostgresSession:
    """A server is known by the microsecond at which it started, and a session by its process."""

    address: Hashable
    proxied: bool
    connect: Callable[[], Any] = field(repr=False)
    query: Callable[[Any, str], list[Any]]
    process: int = 0
    server_started: str = ""
    #: The server's time while the session lived. A later session may get the same process id.
    seen_at: str = "0"

    def is_stalled(self, extra: Any) -> bool:
        # A session that is idle, or whose output goes nowhere, is waiting for its client.
        waits_for = self._select(extra, "wait_event")
        return waits_for in ([], ["ClientRead"], ["ClientWrite"])

    def end(self, extra: Any) -> bool:
        if self._select(extra, "pg_catalog.pg_terminate_backend(pid)") is None:
            return False
        wait_until(lambda: not self._select(extra, "pid"), 0.1)
        return self._select(extra, "pid") == []

    def _select(self, extra: Any, column: str) -> list[Any] | None:
        """Return ``column`` of the session's row, if any. ``None``: this is another server."""
        if self.query(extra, f"SELECT {_STARTED}")[0][0] != self.server_started:
            return None
        # A role that the user takes on at login may not be allowed to see the user's sessions.
        sql = f"""SET ROLE NONE; SELECT ({column})::text FROM pg_catalog.pg_stat_activity
            WHERE pid = {self.process} AND extract(epoch FROM backend_start) <= {self.seen_at}"""
        return [value for (value,) in self.query(extra, sql)]


def last_sets(statements: list[str]) -> str:
    """Return the plain ``SET`` statements that come last. To run them again changes nothing."""
    last = list(takewhile(_PLAIN_SET.fullmatch, reversed(statements)))
    return "".join(f"{statement}\n;" for statement in reversed(last))


def _literal(text: str) -> str:
    """Quote in ASCII, so that no encoding or quoting rule that a borrower has set can alter it."""
    return "E'" + re.sub(r"[^ -~]|['\\]", lambda found: rf"\U{ord(found[0]):08x}", text) + "'"
