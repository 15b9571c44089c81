"""redis-py's private names, which only ``integrations/redis`` uses."""

from __future__ import annotations

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _connections() -> Iterator[Entry]:
    import hiredis
    import redis

    yield hiredis, "PushNotification"  # from hiredis 3.2
    connection = redis.Connection()  # type: ignore[no-untyped-call]
    yield connection, "_connect _parser"
    yield connection._parser, "on_connect parse_error"
    if redis.VERSION >= (8, 2):
        yield connection, "_resp2_fallback"


CONNECTIONS = PrivateNames("redis-py or hiredis", _connections)
