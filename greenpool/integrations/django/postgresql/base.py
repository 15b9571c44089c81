"""What Django loads for ``ENGINE = "greenpool.integrations.django.postgresql"``."""

from importlib.util import find_spec
from typing import Any

from greenpool.integrations import needs
from greenpool.integrations.django.release import ReleasingWrapper, SessionChanges

if find_spec("psycopg2") is None:
    with needs("psycopg", extra="psycopg"):
        import psycopg  # noqa: F401

from django.db.backends.postgresql import base  # type: ignore[import-untyped]


class PooledPostgreSQL(ReleasingWrapper):
    """Goes before the wrapper of any backend that is built on Django's for PostgreSQL."""

    shared_facts = ("isolation_level", "pg_version")
    session_changes = SessionChanges(
        r"set(?!\s+(?:local|transaction|constraints)\b)|reset|listen|prepare|declare|begin|start"
        r"|load|call|do",
        *("advisory_lock", "set_config", "nextval", "setseed"),
        *("temp ", "temp\n", "temporary", "pg_temp"),
    )
    pool = None  # Django's own

    _server_cursors: tuple[Any, ...] = ()

    def create_cursor(self, name: str | None = None) -> Any:
        cursor = super().create_cursor(name)
        if name:
            self.pin()
            self._server_cursors = (*(c for c in self._server_cursors if not c.closed), cursor)
        return cursor

    def _has_open_cursor(self) -> bool:
        cursors, self._server_cursors = self._server_cursors, ()
        return bool(cursors) and not all(cursor.closed for cursor in cursors)


class DatabaseWrapper(PooledPostgreSQL, base.DatabaseWrapper):  # type: ignore[misc]
    pass
