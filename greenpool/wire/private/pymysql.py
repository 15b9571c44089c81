"""PyMySQL's private names, which only the modules named after it in ``makers/dbapi`` use."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _connections() -> Iterator[Entry]:
    from pymysql import connections  # type: ignore[import-untyped]

    connection = connections.Connection(defer_connect=True, ssl_disabled=True)
    yield connection, "_sock _result _read_timeout _auth_plugin_map _force_close _read_ok_packet"
    yield connection, "ssl client_flag encoders decoders use_unicode autocommit_mode"
    yield connections, "socket"
    yield connections.MySQLResult(connection), "unbuffered_active has_next field_count rows message"
    # These are set only by connecting.
    used = connections.Connection.connect.__code__.co_names
    used += connections.Connection._request_authentication.__code__.co_names
    for name in ("_rfile", "ctx", "wrap_socket"):
        if name not in used:
            yield f"Connection no longer uses {name}"


CONNECTIONS = PrivateNames("PyMySQL", _connections)
