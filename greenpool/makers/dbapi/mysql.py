"""What to say to MySQL and MariaDB: how to reset a session, and to find one."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from greenpool.hubs import wait_until
from greenpool.makers.dbapi.server import CannotReset

#: Runs SQL, and gives its rows, or ``None`` if the server refuses it. Yields.
type Attempt = Callable[[str], list[Any] | None]

READ_ONLY = "SELECT @@global.read_only OR @@global.innodb_read_only"

# The high bits of a short UUID are the time at which the server started. After a restart, it
# gives the same ids to other sessions.
_SERVER = "CONCAT_WS(' ', @@hostname, @@port, @@server_id, @@datadir, UUID_SHORT() >> 24)"
IDENTITY = f"SELECT CONNECTION_ID(), {_SERVER}"

_QUERY, _RESET_CONNECTION = b"\x03", b"\x1f"
#: A reset returns these to what the greeting said, and not to the global values.
_ALWAYS_SET = ("character_set_client", "character_set_results", "collation_connection")
#: These follow the current database, and must not be set.
_NEVER_SET = ("character_set_database", "collation_database", "autocommit")
_CANNOT_BE_REDONE = re.compile(
    r"\b(create\s+(or\s+replace\s+)?temporary|get_lock|lock\s+tables?|prepare)\b", re.I
)
_CALL = re.compile(r"\bcall\s+((?:`[^`]+`|[\w$.])+)", re.I)
_USER_VARIABLE = re.compile(r"(?<![@\w])@[`'\"]?([\w$.]+)")
_USER_VARIABLES = (
    "SELECT variable_name FROM information_schema.user_variables",  # MariaDB
    """SELECT variable_name FROM performance_schema.user_variables_by_thread
        WHERE thread_id = PS_CURRENT_THREAD_ID()""",  # MySQL
)
_WAITING_FOR_CLIENT = {
    *("Reading from net", "Writing to net"),
    *("Receiving from client", "Sending to client"),
}


class Reset:
    """The commands that make a session as it is now again. Making one yields.

    They are sent together, and each is answered by one packet. The server's own reset leaves the
    role and the current database as they are. Few programs change those, so they are only checked
    until the check first fails.
    """

    #: The last answer that was all OKs. The next is nearly always the same.
    good_answer: bytes | None

    def __init__(self, attempt: Attempt, set_up: str, encoding: str) -> None:
        set_up = _with_procedures(attempt, set_up)
        if found := _CANNOT_BE_REDONE.search(set_up):
            raise CannotReset(f"connecting used {found[0].upper()}")
        names = _changed_variables(attempt) + _user_variables(attempt, set_up)
        statements = _set_role(attempt)
        role = "CURRENT_ROLE()" if statements else "NULL"
        place = f"HEX(CONCAT_WS('/', DATABASE(), @@collation_database, {role}))"
        rows = attempt(f"SELECT {place}, DATABASE(), @@autocommit, {', '.join(names)}")
        if not rows:
            raise CannotReset("the server would not show the session's variables")
        here, database, autocommit, *values = rows[0]
        pairs = "".join(f", {n} = {_literal(v)}" for n, v in zip(names, values, strict=True))

        def set_if(condition: str) -> str:  # 2 is no value for it, so the statement then fails
            return f"SET autocommit = IF({condition}, {autocommit}, 2){pairs}"

        if database is None:  # there is no way back to having none
            statements.append(set_if("DATABASE() IS NULL"))
        else:
            statements += [f"USE {_identifier(database)}", set_if("TRUE")]
        self._encoding = encoding
        self._thorough = statements
        self._use([set_if(f"{place} = '{here}'")])

    def be_thorough(self) -> bool:
        """Put the role and database back from now on. False: that is being done already."""
        statements, self._thorough = self._thorough, []
        if statements:
            self._use(statements)
        return bool(statements)

    def judge(self, answer: bytes) -> bool | None:
        """Say whether ``answer`` is just an OK for each command, or ``None`` if more is to come."""
        if answer == self.good_answer:
            return True
        start = failed = 0
        for _ in range(self._count):
            if len(answer) < start + 5:
                return None
            failed |= answer[start + 4]
            start += 4 + int.from_bytes(answer[start : start + 3], "little")
        if len(answer) == start and not failed:
            self.good_answer = answer
        return None if len(answer) < start else answer == self.good_answer

    def _use(self, statements: list[str]) -> None:
        commands = [_RESET_CONNECTION, *(_QUERY + s.encode(self._encoding) for s in statements)]
        self.packets = b"".join(len(c).to_bytes(3, "little") + b"\0" + c for c in commands)
        self._count = len(commands)
        self.good_answer = None


@dataclass(frozen=True)
class MySQLSession:
    address: Hashable
    proxied: bool
    connect: Callable[[], Any] = field(repr=False)
    attempt: Callable[[Any, str], list[Any] | None]
    number: int = 0
    server: str = ""

    def is_stalled(self, extra: Any) -> bool:
        rows = self._look(extra)
        return rows is not None and all(
            command == "Sleep" or state in _WAITING_FOR_CLIENT for command, state in rows
        )

    def end(self, extra: Any) -> bool:
        if self._look(extra):
            self.attempt(extra, f"KILL {self.number}")
            wait_until(lambda: not self._look(extra), 0.1)
        return self._look(extra) == []

    def _look(self, extra: Any) -> list[Any] | None:
        """Return the session's row, if it has one. ``None``: this is another server."""
        if self.attempt(extra, f"SELECT {_SERVER}") != [(self.server,)]:
            return None
        sql = f"SELECT command, state FROM information_schema.processlist WHERE id = {self.number}"
        return self.attempt(extra, sql)


def _with_procedures(attempt: Attempt, sql: str) -> str:
    """Add the text of each procedure that ``sql`` calls, directly or through another."""
    seen: set[str] = set()
    while names := set(_CALL.findall(sql)) - seen:
        seen |= names
        for name in names:
            sql += "".join(f"\n{row[2]}" for row in attempt(f"SHOW CREATE PROCEDURE {name}") or ())
    return sql


def _changed_variables(attempt: Attempt) -> list[str]:
    """Name the system variables that a reset, which takes the global values, would change."""
    session, overall = (dict(attempt(f"SHOW {s} VARIABLES") or ()) for s in ("SESSION", "GLOBAL"))
    changed = {name for name, value in overall.items() if session.get(name, value) != value}
    names = [f"@@session.{name}" for name in sorted({*changed, *_ALWAYS_SET} - {*_NEVER_SET})]
    # Some are read-only, or are the server's own and have changed between the two lists.
    return [name for name in names if attempt(f"SET {name} = {name}") is not None]


def _user_variables(attempt: Attempt, set_up: str) -> list[str]:
    """The server's list also has those that a procedure has set, but it may not be allowed."""
    listed = next((rows for sql in _USER_VARIABLES if (rows := attempt(sql)) is not None), [])
    names = {*_USER_VARIABLE.findall(set_up), *(name for (name,) in listed)}
    return [f"@{_identifier(name)}" for name in sorted(names)]


def _set_role(attempt: Attempt) -> list[str]:
    rows = attempt("SELECT CURRENT_ROLE(), VERSION() LIKE '%MariaDB%'")
    if not rows:  # too old to have roles
        return []
    ((role, is_mariadb),) = rows
    return [f"SET ROLE {_identifier(role) if role and is_mariadb else role or 'NONE'}"]


def _identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _literal(value: object) -> str:
    """Write text in hexadecimal, which means the same in every SQL mode and character set."""
    if isinstance(value, str):
        return f"_utf8mb4 X'{value.encode().hex()}'"
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    return "NULL" if value is None else str(value)
