"""What to say to PostgreSQL, whichever driver says it: how to reset a session, and to find one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from greenpool.hubs import wait_until
from greenpool.makers.dbapi.server import CannotReset

#: Runs SQL, and gives the last statement's rows, as text. Yields.
Query = Callable[[str], list[Any]]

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
    UNION ALL SELECT 'temporary', relname::text, relkind::text FROM pg_catalog.pg_class
        WHERE relnamespace = pg_my_temp_schema()
    UNION ALL SELECT 'objects', '', {objects}
    UNION ALL SELECT 'lock', CASE mode WHEN 'ShareLock' THEN '_shared(' ELSE '(' END
            || CASE objsubid WHEN 1 THEN (classid::int8 << 32 | objid::int8)::text
            ELSE classid::int4 || ',' || objid::int4 END || ')', ''
        FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT 'lost', 'a cursor', '' FROM pg_catalog.pg_cursors WHERE is_holdable
"""
# Names each temporary object, and each index, constraint, default or trigger that is part of one.
_OBJECTS = """(SELECT string_agg(concat(name, ' ', relnatts), ',' ORDER BY name)
    FROM pg_catalog.pg_depend LEFT JOIN pg_catalog.pg_class ON objid = pg_class.oid,
        pg_describe_object(classid, objid, objsubid) name
    WHERE deptype <> 'i' AND (refobjid = pg_my_temp_schema() OR refobjid IN
        (SELECT oid FROM pg_catalog.pg_class WHERE relnamespace = pg_my_temp_schema())))"""
_NOT_REMADE = "connecting left a temporary object that its SQL does not show"
_COMMENT = r"--[^\n]*|/\*.*?\*/"
_STATEMENT = re.compile(
    rf"""(?:\s|{_COMMENT})* ( (?:'[^']*'|"[^"]*"|(\$\w*\$).*?\2|{_COMMENT}|[^;])+ )""", re.S | re.X
)
# Makes or alters a temporary object. One that is put in ``pg_temp`` outright matches with no name.
_DEFINES = re.compile(
    r"""(?: CREATE\s+(?:OR\s+REPLACE\s+)?\w+\s+(?:IF\s+NOT\s+EXISTS\s+)?pg_temp\.
    | (?: CREATE\s+(?:OR\s+REPLACE\s+|LOCAL\s+|GLOBAL\s+)?(?P<creates>TEMP\w*)\s+\w+
            (?:\s+IF\s+NOT\s+EXISTS)?
        | CREATE\s+(?:UNIQUE\s+)?INDEX\b.*?\sON | ALTER\s+TABLE
    ) \s+(?:pg_temp\.)?(?:"(?P<quoted>[^"]+)"|(?P<plain>\w+)\b(?!\.)) )""",
    re.I | re.S | re.X,
)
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

    def __init__(self, query: Query, statements: list[str]) -> None:
        state, set_up = query(_STATE), "\n".join(statements)
        if set_up:
            words = " ".join(set(_NAME_OR_CALL.findall(set_up.replace('"', ""))))
            state += query(_MORE_STATE.format(words=_literal(words), objects=_OBJECTS))
        found: dict[str, dict[str, Any]] = defaultdict(dict)
        for kind, name, value in state:
            found[kind][name] = value
        if any(map(_COMPUTES_A_NAME.search, [set_up, *found["code"]])):
            found["lost"]["a setting whose name it computed"] = ""
        if found["lost"]:
            raise CannotReset(f"connecting left {' and '.join(found['lost'])}")
        # The user and the role go last, since they may not be allowed to make the other settings.
        settings = {**found["set"], **found["user"]}
        calls = [
            # The transaction holds the session's own locks meanwhile, so nobody else can get them.
            *(f"1/pg_catalog.pg_try_advisory_xact_lock{lock}::int" for lock in found["lock"]),
            "pg_catalog.pg_advisory_unlock_all()",
            *(f"pg_catalog.pg_advisory_lock{lock}" for lock in found["lock"]),
            *(
                f"pg_catalog.set_config({_literal(name)},{_literal(value)},false)"
                for name, value in settings.items()
                if value is not None
            ),
        ]
        undo = _UNDO + "".join(f"LISTEN {channel};" for channel in found["listen"])
        last = "," + ",".join(calls)
        if objects := found["objects"].get(""):
            remake = _remake_temporary(query, statements, found["temporary"], objects)
            undo, last = f"{undo}SELECT NULL{last};{remake}", ""
        #: What the first column of a reset's last result must be.
        self.expected: str | None = found["prepared"][""]
        #: It spares the driver's prepared statements, and lists those that were made in SQL.
        self.sparing_prepared = f"{undo}SELECT {_PREPARED}{last}"
        self.whole = (
            self.sparing_prepared if self.expected else f"{undo}DEALLOCATE ALL;SELECT NULL{last}"
        )


def _remake_temporary(query: Query, set_up: list[str], kinds: dict[str, str], objects: str) -> str:
    """Return SQL that makes the temporary objects again, after a trial of it. Yields.

    Their definitions come from ``set_up``, and their rows from the server. A trial that fails is
    rolled back, and so leaves the first ones as they were.
    """
    steps, made = [], {""}
    for statement in (found[1] for sql in set_up for found in _STATEMENT.finditer(sql)):
        if defines := _DEFINES.match(statement):
            name = defines["quoted"] or (defines["plain"] or "").lower()
            if defines["creates"] and name in kinds:
                made.add(name)
            if name in made:  # until then, the name was some ordinary table's
                steps.append(statement)
    for name, kind in kinds.items():
        table = 'pg_temp."' + name.replace('"', '""') + '"'
        if kind == "r":
            ((rows,),) = query(f"SELECT array_agg(t.*)::text FROM ONLY {table} t")
            filling = f"SELECT * FROM unnest({_literal(rows or '{}')}::{table}[])"
            steps.append(f"DELETE FROM ONLY {table}")
            steps += [f"INSERT INTO {table} OVERRIDING SYSTEM VALUE {filling}"] if rows else []
        elif kind == "S":
            ((state,),) = query(f"SELECT last_value || ',' || is_called FROM {table}")
            steps.append(f"SELECT setval({_literal(table)},{state})")
    remake = _block("".join(f"EXECUTE {_literal(step)};" for step in steps))
    check = f"IF {_OBJECTS} IS DISTINCT FROM {_literal(objects)} THEN RAISE '{_NOT_REMADE}';END IF;"
    query(f"DISCARD TEMP;{remake}{_block(check)}")
    return remake


def _block(code: str) -> str:
    return f"DO {_literal(f'BEGIN {code} END')};"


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
