"""psycopg's private names, which only ``makers/dbapi/psycopg.py`` uses."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _connections() -> Iterator[Entry]:
    import psycopg
    from psycopg import _conninfo_attempts, errors, generators, waiting

    # A PGconn that was given nonsense touches no network, and counts as closed.
    connection = psycopg.Connection(psycopg.pq.PGconn.connect_start(b"nonsense"))
    yield connection, "wait lock _autocommit _isolation_level _read_only _deferrable _adapters"
    yield connection, "_tpc _num_transactions _pipeline _notice_handlers _notify_handlers"
    yield connection._prepared, "_names _to_flush clear prepare_threshold"
    yield connection, "_notifies_backlog"
    yield errors, "_WaitTimeout"
    yield generators, "execute"
    yield waiting, "wait_conn wait_connect wait_connect_gen"
    yield _conninfo_attempts, "socket"


CONNECTIONS = PrivateNames("psycopg", _connections)
