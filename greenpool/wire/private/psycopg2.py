"""psycopg2's private names, which only the modules named after it in ``makers/dbapi`` use."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _connections() -> Iterator[Entry]:
    import psycopg2  # type: ignore[import-untyped]

    yield psycopg2, "_connect _psycopg"
    yield psycopg2.extensions.connection, "pgconn_ptr string_types"


CONNECTIONS = PrivateNames("psycopg2", _connections)
